"""From a caller's request to a turn that can be admitted. These functions have no side effects."""

import hashlib
import json
from dataclasses import dataclass
from typing import TypeVar

from turnpike_core.config.settings import Settings
from turnpike_core.contract.accounts import NO_ACCOUNT, is_limited
from turnpike_core.contract.agent import AgentConfig, AnyContract
from turnpike_core.contract.base import Payload
from turnpike_core.contract.files import NOT_WITH_CWD, NOT_WITH_GATE, is_configuration
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.turns import Record, TurnSpec
from turnpike_core.contract.workspace import check_source
from turnpike_core.engine import Call
from turnpike_core.errors import CannotSteer, InvalidRequest, RequestTooLarge
from turnpike_core.store.sessions import SessionView
from turnpike_core.store.turns import NewTurn
from turnpike_core.telemetry.tracing import NO_TRACE, Trace
from turnpike_core.values import jsonio
from turnpike_core.values.shapes import as_object, as_text
from turnpike_core.values.text import printable, quoted
from turnpike_relay.iii_context import agents_engine_url

P = TypeVar("P", bound=Payload)
R = TypeVar("R", bound=RunRequest)

_SESSION_FIELDS = {"session_id", "new_session_id", "parent_session_id", "prefix"}
_ONLY_FORMAT_1 = "that needs storage format 2, and this relay has max_format=1"


def parse(model: type[P], call: Call, settings: Settings) -> P:
    """Parse a call's request, and refuse it if it breaks a limit that holds for every function."""
    check_size(model, call.data, settings)
    return model.parse(call.data)


def check_size(model: type[Payload], data: object, settings: Settings) -> None:
    # An event names its session twice, and a session id is never cut down to fit on the bus.
    for field in _SESSION_FIELDS & model.model_fields.keys():
        if len(jsonio.dumps(as_text(as_object(data).get(field)))) > settings.max_bus_bytes // 4:
            raise RequestTooLarge(
                f"{field} is longer than a quarter of max_bus_bytes ({settings.max_bus_bytes}), "
                "so such a session's events would not fit on the bus; choose a shorter one"
            )
    if jsonio.nests_deeper_than(data, settings.max_nesting):
        field = next(iter(_too_deep(data, settings.max_nesting)), "the request")
        raise InvalidRequest(f"{printable(field[:100])} nests deeper than max_nesting ({settings.max_nesting} levels)")


def _too_deep(data: object, limit: int) -> list[str]:
    fields = data.items() if isinstance(data, dict) else ()
    return [name for name, value in fields if jsonio.nests_deeper_than(value, limit - 1)]


def fingerprint(request: RunRequest, prompt: str) -> str:
    """A hash of what a retry must repeat. The timeout, and all of the messages but the prompt's text, may differ."""
    asked = request.values("prompt", "messages", "turn_id", "timeout_ms", exclude_defaults=True)
    return hashlib.sha256(json.dumps([prompt, asked], sort_keys=True).encode()).hexdigest()


def routed(request: R, live: LiveSettings) -> tuple[R, str]:
    """The request after the operator's routes, and the directory within the workspace that its `cwd` stands for."""
    matches = [
        (route, below) for route in live.routes if request.cwd and (below := route.below(request.cwd)) is not None
    ]
    if not matches:
        return request, ""
    route, below = max(matches, key=lambda match: len(match[0].cwd_prefix))
    request = request.model_copy(update={"pool": request.pool or route.pool})
    if route.workspace is None:
        return request, ""
    return request.model_copy(update={"cwd": None, "workspace": route.workspace}), below


@dataclass(frozen=True)
class AdmissionConfig:
    """The configuration that a turn is admitted under, and keeps."""

    settings: Settings
    contract: AnyContract
    config: AgentConfig
    live: LiveSettings

    def check(self, request: RunRequest) -> None:
        if request.workspace:
            check_source(request.workspace, self.settings)
        self.contract.check(request, self.config, self.live)
        if request.on_busy == "steer":
            self._check_message(request)
        if request.on_input == "wait" and not self.contract.waits_for_input(request, self.live):
            raise InvalidRequest(f"invalid request: on_input: {self.contract.title} cannot hold a call for a person")
        if self.settings.max_format < 2 and (fields := self.format_2_fields(request)):
            raise InvalidRequest(f"invalid request: {', '.join(fields)}: {_ONLY_FORMAT_1}")

    def format_2_fields(self, request: RunRequest) -> list[str]:
        configured = {
            "on_input": self.contract.waits_for_input(request, self.live),
            "accounts": is_limited(self.live.accounts, NO_ACCOUNT),
        }
        return request.format_2_fields + [name for name, applies in configured.items() if applies]

    def _check_message(self, request: RunRequest) -> None:
        if not self.contract.can_steer:
            raise CannotSteer(f'{self.contract.title} cannot be steered; send on_busy: "enqueue" or "interrupt"')
        for field in ("files", "new_conversation", "check"):
            if getattr(request, field):
                raise CannotSteer(f'a message cannot bring {field} to a live turn; send on_busy: "enqueue"')

    def check_files(self, request: RunRequest, session: SessionView) -> None:
        """What depends on the workspace's contents, or on a turn that is yet to run, is left to the handler."""
        if cwd := self._certain_cwd(request, session):
            raise InvalidRequest(f"invalid request: files: the turn would run in {quoted(cwd)}, and {NOT_WITH_CWD}")
        for index, file in enumerate(request.files if self.contract.is_gated(self.config, self.live) else ()):
            if is_configuration(file.path):
                raise InvalidRequest(f"invalid request: files.{index}.path: {quoted(file.path)}: {NOT_WITH_GATE}")
        if sum(file.size for file in request.files) > (limit := self.settings.max_workspace_bytes):
            raise RequestTooLarge(f"files: they are larger than max_workspace_bytes ({limit})")

    def _certain_cwd(self, request: RunRequest, session: SessionView) -> str | None:
        if named := self.contract.overrides(request, self.live)[1] or request.cwd:
            return named
        waits = session.live and request.on_busy != "interrupt"
        if waits or (session.record and session.record.cwd is None):
            return None  # Another turn may give the session a workspace, or has asked for one.
        return self.contract.sticky(request, session.record or Record(session_id=""), self.config)[1]

    def wants_context(self, request: RunRequest) -> bool:
        return self.config.iii_context if request.iii_context is None else request.iii_context

    def new_turn(
        self,
        asked: RunRequest,
        session_id: str,
        turn_id: str,
        prompt: str,
        iii_context: str | None,
        task: str | None = None,
        trace: Trace = NO_TRACE,
    ) -> NewTurn:
        request, subdir = routed(asked, self.live)
        if task:
            request = request.model_copy(update={"messages": None})  # Their blocks belong to another prompt.
        spec = self.spec(request, prompt, subdir, iii_context)
        needed = 2 if self.format_2_fields(request) or spec.attachments else 1
        agent, asks = self.contract.name, fingerprint(asked, prompt)
        mode = getattr(request, self.contract.permission_field)
        permission = mode if mode in self.contract.permission_modes else None
        return NewTurn(agent, session_id, turn_id, asks, request, spec, task, trace, needed, permission)

    def spec(self, request: RunRequest, prompt: str, subdir: str, iii_context: str | None) -> TurnSpec:
        obstacle = _ONLY_FORMAT_1 if self.settings.max_format < 2 else ""
        attachments, left_out = self.contract.attachments(request, obstacle)
        return TurnSpec(
            prompt=prompt,
            request=request.values(*request.stored_apart, exclude_unset=True),
            files=request.files,
            attachments=attachments,
            config=self.config.model_dump(mode="json", exclude_defaults=True),
            live=self.live.model_copy(update={"accounts": {}}),  # Their present limits apply, which Redis has.
            iii_context=iii_context,
            engine_url=agents_engine_url(self.settings),
            namespace=self.settings.namespace,
            subdir=subdir,
            warnings=left_out + self.contract.warnings(request),
        )
