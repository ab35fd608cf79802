"""The requests of the functions that do not start a turn."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt

from turnpike_core.contract.base import Payload
from turnpike_core.contract.inputs import Decision
from turnpike_core.contract.requests import TurnId, Word
from turnpike_core.values.units import MiB

MAX_PAGE = 10_000
MAX_FILE_PAGE = 8 * MiB
_MAX_PATH = 16_384  # Each byte of a path within PATH_MAX may be spelled with four characters.
_MAX_ANSWER = 20_000
# `iii trigger ... cursor=42` sends a number.
PageCursor = Annotated[Word, BeforeValidator(lambda value: str(value) if type(value) is int else value)]


class SessionQuery(Payload):
    session_id: str
    """The session."""


class StopRequest(SessionQuery):
    turn_id: TurnId | None = None
    """Stop only this turn. Without it, the live turn and all that wait behind it are stopped."""


class ResultQuery(Payload):
    turn_id: TurnId
    """The turn."""
    wait_ms: NonNegativeInt = Field(0, le=2**40)
    """How long to wait for it to settle."""


class SessionsQuery(Payload):
    limit: int = Field(MAX_PAGE, ge=1, le=MAX_PAGE)
    """The most sessions to return."""
    cursor: PageCursor | None = None
    """The `next_cursor` of the page before."""
    status: Literal["working", "done", "error"] | None = None
    """Only sessions with this status: `working`, `done` or `error`."""
    pool: Word | None = None
    """Only sessions of this pool."""
    account: Word | None = None
    """Only sessions of this account, or if it is empty, of none."""
    prefix: str | None = None
    """Only sessions whose id starts with this."""
    parent_session_id: str | None = None
    """Only children of this session."""
    updated_since_ms: NonNegativeInt | None = None
    """Only sessions that have changed since this time, in milliseconds since 1970."""


class TurnsQuery(SessionQuery):
    limit: int = Field(1000, ge=1, le=1000)
    """The most turns to return."""
    cursor: PageCursor | None = None
    """The `next_cursor` of the page before."""


class ForkRequest(SessionQuery):
    new_session_id: str | None = None
    """The fork's id, which makes a retry safe. Without it one is made up."""
    after_turn_id: TurnId | None = None
    """The last turn that the fork has. By default, the one that left the session as it is."""


class RewindRequest(SessionQuery):
    after_turn_id: TurnId
    """The last turn that the session keeps."""


class EventsQuery(SessionQuery):
    feed: Literal["agent", "raw"] = "agent"
    """`agent` for AgentEvent frames, or `raw` for the agent's own lines."""
    from_seq: NonNegativeInt = Field(0, le=2**40)
    """The first `seq` to return."""
    epoch: Word | None = None
    """The epoch that `from_seq` belongs to. If the feed has another by now, the call is refused."""
    limit: int = Field(500, ge=1, le=500)
    """The most events to return."""


class WorkspaceQuery(SessionQuery):
    turn_id: TurnId | None = None
    """A turn of the session. Without it, the workspace as last saved."""


class DirectoryQuery(WorkspaceQuery):
    path: str = Field("", max_length=_MAX_PATH)
    """The directory, relative to the workspace; by default the workspace itself."""
    limit: int = Field(MAX_PAGE, ge=1, le=MAX_PAGE)
    """The most entries to return."""
    cursor: PageCursor | None = None
    """The `next_cursor` of the page before."""


class FileQuery(WorkspaceQuery):
    path: str = Field(max_length=_MAX_PATH)
    """The file, relative to the workspace."""
    offset: NonNegativeInt = Field(0, le=2**53)
    """The first byte to return: the `next_offset` of the page before."""
    limit: int = Field(MAX_FILE_PAGE, ge=1, le=MAX_FILE_PAGE)
    """The most bytes to return."""
    version: Word | None = None
    """The `version` of the page before. If the file has changed since, the call is refused."""


class InputsQuery(Payload):
    session_id: str | None = None
    """Only this session's input."""
    limit: int = Field(1000, ge=1, le=1000)
    """The most inputs to return."""
    cursor: PageCursor | None = None
    """The `next_cursor` of the page before."""


class RespondRequest(Payload):
    input_id: Word
    """From `inputs::list`, or the frame `input_requested`."""
    decision: Decision
    """`allow` or `deny`."""
    reason: str | None = Field(None, max_length=_MAX_ANSWER)
    """Why. The model reads the reason for a denial."""
    answers: dict[str, Annotated[str, Field(max_length=_MAX_ANSWER)]] | None = Field(None, max_length=100)
    """To allow a question: the text of each of its `questions`, and the answer to that."""


SpendKey = Literal["day", "account", "pool", "agent", "model"]


class SpendQuery(Payload):
    since_ms: NonNegativeInt = Field(0, le=2**53)
    """From the UTC day that has this time, in milliseconds since 1970."""
    until_ms: NonNegativeInt | None = Field(None, le=2**53)
    """Through the last UTC day that begins before this time."""
    account: Word | None = None
    """Only this account; empty for the sessions that name none."""
    group_by: list[SpendKey] = Field([], max_length=100)
    """Give a row for each combination of these: `day`, `account`, `pool`, `agent`, `model`."""


class DrainRequest(Payload):
    handler: Word
    """The handler's `id` or `name`, from `turnpike::fleet`."""


class SteerRequest(SessionQuery):
    prompt: str
    """What to tell the agent."""


class TaskFields(Payload):
    task: str = Field(min_length=1)
    """What the agent should do."""
