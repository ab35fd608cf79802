"""A turn as it is stored: what was asked, and how it ended."""

from collections.abc import Iterable
from typing import Literal, NewType, NotRequired, Self, Unpack

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from turnpike_core.contract.attachments import Attachment
from turnpike_core.contract.files import SentFile
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.spending import Usage as Usage
from turnpike_core.errors import TurnpikeError
from turnpike_core.values.jsonio import JsonObject

TurnState = Literal["waiting", "queued", "running", "needs_input", "settled"]
HeldBy = Literal["account", "pool"]
"""Whose limit keeps a queued turn from the handlers."""
AgentStopReason = NewType("AgentStopReason", str)
"""An agent's own name for why it stopped, which reaches callers as it is."""
StopReason = Literal["end", "aborted", "error"] | AgentStopReason

_MAX_WARNINGS = 100
_WARNING_CHARACTERS = 2000


class Phases(TypedDict):
    """The milliseconds that a turn has spent in each phase."""

    waiting: int
    queued: int
    starting: int
    running: int
    needs_input: NotRequired[int]


class TurnWarning(BaseModel, frozen=True):
    """Something that a turn ran without, and that its caller would expect."""

    code: str
    message: str


def input_not_delivered(what: str, why: str) -> TurnWarning:
    return TurnWarning(code="input_not_delivered", message=f"{what} did not reach the model: {why}")


def unread_images(agent: str, sent: int, stored: int) -> list[TurnWarning]:
    """For a CLI that leaves out of its prompt an image that it cannot decode, and does not say which."""
    what = f"{sent - stored} of the {sent} images"
    return [input_not_delivered(what, f"{agent} could not read them; send whole images")] if stored < sent else []


class TurnSpec(BaseModel, frozen=True, hide_input_in_errors=True):
    """A request with a snapshot of the configuration. It may hold secrets, and is erased when the turn settles."""

    prompt: str
    request: JsonObject
    """The agent's request model as a dictionary, without the fields that are `stored_apart`."""
    files: list[SentFile] = []
    attachments: list[Attachment] = []
    config: JsonObject = {}
    """The agent's configuration model as a dictionary."""
    live: LiveSettings = Field(default_factory=LiveSettings)
    iii_context: str | None = None
    """The text that teaches the agent the bus, or None if that is switched off for this turn."""
    engine_url: str = ""
    namespace: str | None = None
    subdir: str = ""
    """Where in the workspace to work, when a route mapped the caller's `cwd` onto it."""
    warnings: list[TurnWarning] = []
    """What the relay had to leave out of the request."""


class OutcomeChanges(TypedDict, total=False):
    result: str
    stop_reason: StopReason
    is_error: bool
    error_code: str | None
    num_turns: int
    cost_usd: float
    usage: Usage | None
    tokens: Usage | None
    ended_commands: list[str]
    warnings: list[TurnWarning]
    extra: JsonObject


class Outcome(BaseModel, frozen=True):
    """How a turn ended, and what it spent."""

    result: str = ""
    stop_reason: StopReason = "end"
    is_error: bool = False
    error_code: str | None = None
    num_turns: int = 0
    """What this turn adds to the record's `turns`."""
    cost_usd: float = 0
    """What this turn adds to the session's cost."""
    usage: Usage | None = None
    """Replaces the record's `usage`, unless None."""
    tokens: Usage | None = None
    """The tokens of this turn alone, where `usage` is something else."""
    ended_commands: list[str] = []
    """Commands that were still running when the turn ended."""
    warnings: list[TurnWarning] = []
    extra: JsonObject = {}
    """Further fields of the reply, such as `structured_output`."""

    @property
    def is_success(self) -> bool:
        return not self.is_error and self.stop_reason != "aborted"

    @property
    def own_tokens(self) -> Usage:
        """The tokens of this turn alone."""
        return self.tokens if self.tokens is not None else self.usage or {}

    def replace(self, **changes: Unpack[OutcomeChanges]) -> Self:
        """A copy with these fields changed. Unlike `model_copy`, this lets mypy check their names and types."""
        return self.model_copy(update=changes)

    def warned(self, warnings: Iterable[TurnWarning]) -> Self:
        """The same outcome with these warnings too. Each is given once, and their number and length are bounded."""
        cut = (TurnWarning(code=w.code, message=w.message[:_WARNING_CHARACTERS]) for w in (*self.warnings, *warnings))
        return self.replace(warnings=list(dict.fromkeys(cut))[:_MAX_WARNINGS])

    def aborted(self) -> Self:
        """The same spending, for a turn that was stopped."""
        return self.replace(result="", stop_reason="aborted", is_error=False, error_code=None)

    def failed(self, error: TurnpikeError) -> Self:
        """The same spending, for a turn that failed."""
        return self.replace(result=str(error), stop_reason="error", is_error=True, error_code=error.code)


class Record(BaseModel, frozen=True):
    """A session, in words that fit every agent."""

    session_id: str
    native_id: str | None = None
    """The agent's own id for the conversation, once its transcript is stored."""
    cwd: str | None = None
    """Empty for a workspace; None until a turn has got as far as its prompt."""
    model: str | None = None
    """Empty for the agent's default; None until a request or a turn has set it."""
    pool: str = "default"
    status: Literal["working", "done", "error"] = "working"
    turns: int = 0
    cost_usd: float = 0
    usage: Usage | None = None
    parent_session_id: str | None = None
    account: str | None = None
    """Empty for none; None until a turn has fixed it."""
    updated_at_ms: int = 0


class Closing(BaseModel, frozen=True):
    """What a turn's closing frames are made from, besides the frames that came before them."""

    outcome: Outcome
    record: Record
    """The session as the turn left it."""
    at_ms: int
    turn_id: str = ""
    task: str | None = None
    """Set if the turn was started as a task."""
