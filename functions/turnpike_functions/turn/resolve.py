"""What a claimed turn is to do, from its request and the session's record as it is now. Nothing here does I/O."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

from pydantic import ValidationError

from turnpike_core.config.settings import Settings
from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.attachments import Attachment
from turnpike_core.contract.files import NOT_WITH_CWD
from turnpike_core.contract.inputs import Answered
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.turns import Record, TurnSpec, Usage
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import CostExceeded, FilesRefused, InvalidRequest
from turnpike_core.store.claims import Claim, Preview
from turnpike_core.values.text import quoted
from turnpike_functions.turn import notices, prompts
from turnpike_functions.turn.bus import as_reachable

N = TypeVar("N", int, float)


@dataclass(frozen=True)
class ResolvedTurn:
    spec: TurnSpec
    cwd: Path = Path()
    """The directory that the agent works in. It is set by `working_in`, before any driver sees the turn."""
    workspace: Path | None = None
    """The session's workspace, if `cwd` lies in it."""
    model: str = ""
    """Empty for the agent's default."""
    native_id: str | None = None
    """The conversation to resume. A driver finds its transcript in place under the agent's home."""
    continuing: bool = False
    """Another handler began this turn, and its prompt is in the transcript already."""
    answered: Answered | None = None
    """The call that the turn left off at, with its answer. The transcript may lack the call, or a result for it."""
    waits_for_input: bool = False
    """Whether a person can be asked. If not, every `AskGate.for_person` is denied."""
    turns_used: int = 0
    """What earlier handlers of this turn have used of its `max_turns`."""
    budget_usd: float | None = None
    """What the turn may still spend, if the session's cost is capped."""
    usage: Usage | None = None
    """The record's usage before this turn."""
    moved: bool = False
    """The conversation comes from another session, and the model has yet to be told."""

    named_cwd: str = ""
    """The directory that the caller named, or empty for the session's workspace."""
    source: WorkspaceSource | None = None
    subdir: str = ""
    sticky_model: str = ""
    sticky_cwd: str = ""
    """With `sticky_model`, what the session keeps for its later turns."""
    new_conversation: bool = False
    check: str | None = None
    max_duration_ms: int | None = None
    input_timeout_ms: int = 0
    uses_handlers_login: bool = False
    is_gated: bool = False

    @property
    def prompt(self) -> str:
        """What to say to the agent. A turn's own prompt is never sent twice."""
        if self.answered:
            return prompts.after_waiting(self.answered.input, self.answered.answer)
        return prompts.CARRY_ON if self.continuing else prompts.words_of(self.spec)

    @property
    def approval(self) -> Answered | None:
        """The call that a person has allowed, and that the turn is continued to make. A denial is in `prompt` alone."""
        return self.answered if self.answered and self.answered.answer.decision == "allow" else None

    @property
    def attachments(self) -> list[Attachment]:
        """What goes with `prompt`, and so only once."""
        return [] if self.continuing else self.spec.attachments

    @property
    def prompt_with_texts(self) -> str:
        """`prompt` and then the attachments that are text, for a CLI that has no other way to take those."""
        return prompts.with_texts(self.prompt, self.attachments)

    @property
    def bus_variables(self) -> dict[str, str]:
        """The variables that lead the agent's `iii` command to the engine."""
        variables = {"III_URL": self.spec.engine_url, "III_NAMESPACE": self.spec.namespace}
        return {name: value for name, value in variables.items() if value and self.spec.iii_context is not None}

    @property
    def notice(self) -> str:
        """What the model is to read ahead of the prompt, or empty. It is no part of the prompt, and is in no feed."""
        return notices.moved_to(self.workspace) if self.moved and self.workspace else ""

    def working_in(self, cwd: Path, workspace: Path | None) -> Self:
        return replace(self, cwd=cwd, workspace=workspace)


def resolve(claim: Claim, contract: AnyContract, settings: Settings) -> ResolvedTurn:
    """Raises `CostExceeded` if the session has nothing left to spend, `FilesRefused` if it has no workspace for the
    turn's files, and `InvalidRequest` past a newer limit."""
    spec, record = claim.spec, claim.record
    request: RunRequest = contract.request_model.parse(spec.request)
    model, cwd = _sticky(contract, spec, request, record, has_workspace=bool(claim.workspace))
    own_model, own_cwd = contract.overrides(request, spec.live)
    if spec.files and (own_cwd or cwd):
        raise FilesRefused(f"files: the turn would run in {quoted(own_cwd or cwd)}, and {NOT_WITH_CWD}")
    new_conversation = request.new_conversation and not claim.continuing
    caps = (None, None) if claim.success else (request.max_session_cost_usd, spec.live.max_session_cost_usd)
    return ResolvedTurn(
        spec=as_reachable(spec, settings),
        model=own_model or model,
        native_id=None if new_conversation else record.native_id,
        continuing=claim.continuing,
        answered=claim.answered,
        input_timeout_ms=request.input_timeout_ms or spec.live.input_timeout_ms,
        waits_for_input=contract.waits_for_input(request, spec.live),
        turns_used=claim.turns_used,
        budget_usd=_budget(*caps, record.cost_usd),
        usage=None if new_conversation else record.usage,
        moved=claim.moved and not new_conversation,
        named_cwd=own_cwd or cwd,
        source=request.workspace if claim.snapshot else claim.workspace,
        subdir=spec.subdir if request.workspace else claim.subdir,
        sticky_model=model,
        sticky_cwd=cwd,
        new_conversation=new_conversation,
        check=request.check,
        max_duration_ms=_lowest(request.max_duration_ms, spec.live.max_duration_ms),
        uses_handlers_login=settings.require_login and not contract.may_bring_login(request),
        is_gated=contract.is_gated(contract.config_model.parse(spec.config), spec.live),
    )


def needs_workspace(turn: Preview, contract: AnyContract) -> bool:
    """Whether a queued turn would work in its session's workspace. One that cannot be read would not run at all."""
    try:
        spec = TurnSpec.model_validate(turn.spec)
        request: RunRequest = contract.request_model.parse(spec.request)
        record = Record(session_id="", cwd=turn.cwd)
        _, cwd = _sticky(contract, spec, request, record, has_workspace=bool(turn.workspace))
    except (ValidationError, InvalidRequest):
        return False
    return not (contract.overrides(request, spec.live)[1] or cwd)


def _sticky(
    contract: AnyContract, spec: TurnSpec, request: RunRequest, record: Record, *, has_workspace: bool
) -> tuple[str, str]:
    if record.cwd is None and has_workspace:  # The turn that asked for the workspace ended before its prompt.
        record = record.model_copy(update={"cwd": ""})
    return contract.sticky(request, record, contract.config_model.parse(spec.config))


def _budget(callers_cap: float | None, operators_cap: float | None, spent: float) -> float | None:
    if (cap := _lowest(callers_cap, operators_cap)) is None:
        return None
    if spent < cap:
        return cap - spent
    advice = (
        "it is the operator's live setting, which no request can raise; start another session"
        if cap == operators_cap
        else "a request's cap holds for that request alone, so send a higher one, or none, to go on"
    )
    raise CostExceeded(f"the session has cost ${spent:.4f}, and max_session_cost_usd is ${cap:g}; {advice}")


def _lowest(*caps: N | None) -> N | None:
    return min((cap for cap in caps if cap is not None), default=None)
