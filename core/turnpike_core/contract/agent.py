"""What one agent adds to the contract. Queueing, locking, delivery and recovery see agents only through this."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import ClassVar, Generic, Literal, TypeVar, cast, get_args, get_origin

from pydantic import ValidationError

from turnpike_core.agents import AGENTS
from turnpike_core.contract.attachments import BLOCK_TYPES, IMAGE_TYPES, TEXT, Attachment, Attachments
from turnpike_core.contract.base import Section, problems
from turnpike_core.contract.frames import AgentEnd, Frame, TurnEnd
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.replies import PromptlessReply, RunReply, SessionRecord
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.spending import Counting, Price
from turnpike_core.contract.turns import Closing, Outcome, Record, TurnWarning, input_not_delivered
from turnpike_core.errors import InvalidRequest
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, as_text
from turnpike_core.values.text import quoted

_BLOCKS_NAMED = 10


class AgentConfig(Section):
    """The keys that every stock worker's configuration has."""

    iii_context: bool = True
    """Teach the agent to use the iii bus."""
    events_stream: str = "agent::events"
    """The stream for AgentEvent frames."""
    raw_events_stream: str = ""
    """The stream for the agent's own lines."""

    @property
    def executable(self) -> str:
        """The configured CLI, or empty."""
        return ""


RequestT = TypeVar("RequestT", bound=RunRequest)
ConfigT = TypeVar("ConfigT", bound=AgentConfig)


class Contract(ABC, Generic[RequestT, ConfigT]):
    name: ClassVar[str]
    """The noun of the agent's function ids: `claude`."""
    title: ClassVar[str]
    """The agent's name for people: `Claude Code`."""
    worker: ClassVar[str]
    """The stock worker's name, which is also its configuration id: `claude-code`."""
    native_id_field: ClassVar[str]
    """What records and replies call the agent's own conversation id."""
    permission_field: ClassVar[str]
    """The request field that limits what the agent may do unasked."""
    permission_caveat: ClassVar[str] = ""
    """A sentence for the command line's help, if that field limits less than it seems to."""
    history_message_types: ClassVar[tuple[str, ...]]
    """The `type` of each line in a history file that the model reads. The other lines are the CLI's bookkeeping."""
    reports_cost: ClassVar[bool] = False
    counting: ClassVar[Counting] = Counting()
    has_tasks: ClassVar[bool] = False
    """Whether the agent offers `<name>::task`."""
    can_steer: ClassVar[bool] = False
    """Whether a live turn can be given a further message."""
    has_steer_functions: ClassVar[bool] = False
    """Whether the agent offers `<name>::steer` and `<name>::follow_up`."""
    closing_repeats_frames: ClassVar[bool] = False
    """Whether `closing_frames` needs the turn's earlier frames, which may take many reads."""
    run_alias: ClassVar[str | None] = None
    """A second id for `<name>::run`."""
    stopped_reply: ClassVar[JsonObject] = {}
    """Further fields of a successful stop's reply."""
    config_change_reply: ClassVar[JsonObject | None] = None
    """What `<name>::on-config-change` replies."""
    attachment_types: ClassVar[tuple[str, ...]] = (*IMAGE_TYPES, TEXT)
    """The media types that its driver passes on with a prompt."""

    request_model: type[RequestT]
    config_model: type[ConfigT]

    @cached_property
    def permission_modes(self) -> tuple[str, ...]:
        """The values of `permission_field`, if it takes one of a few words."""
        kinds = get_args(self.request_model.model_fields[self.permission_field].annotation)
        return tuple(value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind))

    def prompt(self, request: RequestT) -> str:
        """The prompt that the request holds. Raises `InvalidRequest` if it has none."""
        if request.prompt is not None:
            return request.prompt
        for index, message in reversed(list(enumerate(request.messages or []))):
            if message.role == "user":
                return _text_of(message.content, f"messages.{index}.content")
        raise InvalidRequest(f"{self.name}::run requires `prompt` or a user message in `messages`")

    def attachments(self, request: RequestT, obstacle: str = "") -> tuple[list[Attachment], list[TurnWarning]]:
        """What goes to the model beside `prompt`, and what cannot. Raises `InvalidRequest` for one of `images`.

        The stock workers accept any block, so none is refused. `obstacle` is a reason to leave them all out.
        """
        attachments = Attachments(self.title, self.attachment_types)
        for index, url in enumerate(request.image_urls):
            try:
                attachments.add(Attachment.of_image_url(url, f"images.{index}"))
            except ValueError as error:
                raise InvalidRequest(f"invalid request: images.{index}: {error}") from None
        left_out, unnamed = list[TurnWarning](), 0
        for origin, block in _blocks_beside_text(request):
            try:
                attachment = Attachment.of_block(block, origin)
                if obstacle:
                    raise ValueError(obstacle)
                attachments.add(attachment)
            except ValueError as error:
                if len(left_out) < _BLOCKS_NAMED:
                    left_out.append(input_not_delivered(f"the {quoted(block['type'])} block {origin}", str(error)))
                else:
                    unnamed += 1
        more = [input_not_delivered(f"{unnamed} more of the blocks", "too many to name")] if unnamed else []
        return attachments.taken, left_out + more

    def warnings(self, request: RequestT) -> list[TurnWarning]:
        """The fields of the request that are accepted and have no effect."""
        return []

    def promptless_reply(self, session_id: str, error: InvalidRequest) -> PromptlessReply | None:
        """The reply to a request without a prompt, or None where that is a bus error."""
        return None

    def check(self, request: RequestT, config: ConfigT, live: LiveSettings) -> None:
        """Raise `InvalidRequest`, naming the field, for anything that a handler could not honour."""
        if not self.is_gated(config, live):
            return
        refused = "is refused: it runs a command without the approval gate"
        setup = request.workspace.setup if request.workspace else None
        if setup and all(route.workspace != request.workspace for route in live.routes):
            raise InvalidRequest(f"invalid request: workspace.setup {refused}; a route can set it")
        if request.check:
            raise InvalidRequest(f"invalid request: check {refused}; ask the agent to run it")

    def is_gated(self, config: ConfigT, live: LiveSettings) -> bool:
        """Whether the agent's tool calls go to the approval gate, which nothing in a request may then get round."""
        return self.name in live.gate

    def waits_for_input(self, request: RequestT, live: LiveSettings) -> bool:
        return (request.on_input or live.on_input) == "wait" and AGENTS[self.name].can_be_gated

    def prices(self, live: LiveSettings) -> dict[str, Price]:
        return live.prices

    def live_caveat(self, live: LiveSettings) -> str:
        """A warning about a live setting that is valid but has no effect on this agent, or empty."""
        return ""

    @abstractmethod
    def sticky(self, request: RequestT, record: Record, config: ConfigT) -> tuple[str, str]:
        """The session's model and cwd from this turn on; empty for the agent's default and for a workspace."""

    def overrides(self, request: RequestT, live: LiveSettings) -> tuple[str | None, str | None]:
        """A model and a cwd for this turn alone, which do not stick to the session."""
        return None, None

    def may_bring_login(self, request: RequestT) -> bool:
        """Whether the request could put a key or an endpoint of its own in place of the handler's."""
        return False

    @abstractmethod
    def closing_frames(self, closing: Closing, frames: Sequence[Frame]) -> tuple[TurnEnd, AgentEnd]:
        """`turn_end` and `agent_end`, from the turn's earlier frames. The same input gives the same frames."""

    def history_cwd(self, line: JsonObject) -> str:
        """The working directory that a line of a history file names, or empty."""
        return as_text(line.get("cwd"))

    def with_drafts(self, request: JsonObject) -> JsonObject:
        """The request, changed so that the agent's raw lines show each message while the model writes it."""
        return request

    def draft_text(self, line: JsonObject) -> str:
        """The text that a raw line adds to the message that the model is writing."""
        return ""

    def ends_draft(self, line: JsonObject) -> bool:
        """Whether a raw line says that the model has finished the message."""
        return False

    @property
    def record_scope(self) -> str:
        """The `state` scope in which the stock worker keeps its records."""
        return f"{self.name}_sessions"

    def record(self, record: Record) -> SessionRecord:
        """The record as callers read it."""
        shown = SessionRecord(
            session_id=record.session_id,
            cwd=record.cwd or "",
            model=record.model or "",
            status=record.status,
            turns=record.turns,
            usage=record.usage,
            updated_at_ms=record.updated_at_ms,
            pool=record.pool,
        )
        if self._shows_cost(record):
            shown["total_cost_usd"] = record.cost_usd
        if record.parent_session_id:
            shown["parent_session_id"] = record.parent_session_id
        if record.account:
            shown["account"] = record.account
        return cast("SessionRecord", {**self._ids(record), **shown})

    def read_record(self, value: object) -> Record:
        """A record as `record` or the stock worker writes it. Raises `InvalidRequest`."""
        if isinstance(value, dict):
            renamed = {"native_id": value.get(self.native_id_field) or None, "cost_usd": value.get("total_cost_usd")}
            value = {key: item for key, item in (value | renamed).items() if item is not None}
        try:
            return Record.model_validate(value)
        except ValidationError as error:
            raise InvalidRequest(f"its record cannot be read: {'; '.join(problems(error))}") from None

    def reply(self, turn_id: str, outcome: Outcome, record: Record) -> RunReply:
        reply = RunReply(
            session_id=record.session_id,
            result=outcome.result,
            stop_reason=outcome.stop_reason,
            is_error=outcome.is_error,
            num_turns=record.turns,
            usage=record.usage,
            turn_id=turn_id,
        )
        if self._shows_cost(record):
            reply["total_cost_usd"] = record.cost_usd
        if outcome.error_code:
            reply["error_code"] = outcome.error_code
        if outcome.ended_commands:
            reply["ended_commands"] = outcome.ended_commands
        if outcome.warnings:
            reply["warnings"] = [{"code": warning.code, "message": warning.message} for warning in outcome.warnings]
        return cast("RunReply", {**outcome.extra, **self._ids(record), **reply})

    def _ids(self, record: Record) -> JsonObject:
        """No type can declare the conversation's id, since each agent has its own name for that field."""
        return {"session_id": record.session_id, self.native_id_field: record.native_id}

    def _shows_cost(self, record: Record) -> bool:
        return self.reports_cost or bool(record.cost_usd)


AnyContract = Contract[RunRequest, AgentConfig]
"""A contract as shared code sees it. Pass it only requests and configurations that its own models have parsed."""


def sticky_values(request: RunRequest, record: Record, default_model: str, default_cwd: str) -> tuple[str, str]:
    """A `Contract.sticky` in which the configured defaults apply to a new session only."""
    model = _sticky_value(request.model, record.model, default_model)
    return model, "" if request.workspace else _sticky_value(request.cwd, record.cwd, default_cwd)


def _sticky_value(requested: str | None, recorded: str | None, configured: str) -> str:
    if requested:
        return requested
    if recorded is not None:
        return recorded
    return configured if requested is None else ""


def _blocks_beside_text(request: RunRequest) -> Iterator[tuple[str, JsonObject]]:
    """The blocks of the prompt's message that `prompt` does not cover, each after its place in the request."""
    if request.prompt is not None or not (message := request.last_user_message):
        return
    at = max(index for index, other in enumerate(request.messages or []) if other is message)
    for index, block in enumerate(map(as_object, as_list(message.content))):
        kind = as_text(block.get("type"))
        if kind in BLOCK_TYPES or (kind not in ("", "text") and not isinstance(block.get("text"), str)):
            yield f"messages.{at}.content.{index}", block


def _text_of(content: object, path: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"invalid request: {path}: Input should be a string or a list of blocks")
    for index, block in enumerate(content):
        if not (isinstance(block, dict) and isinstance(block.get("type"), str)):
            raise InvalidRequest(f"invalid request: {path}.{index}: Input should be an object with a string `type`")
    return "\n".join(text for block in content if (text := as_text(block.get("text"))))
