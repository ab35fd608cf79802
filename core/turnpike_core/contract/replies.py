"""The replies of an agent's functions. A field's docstring is its description in the published schema.

They are typed dictionaries, since callers tell an absent field from a null, and since an agent adds fields of its own.
"""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

from turnpike_core.contract.events import Envelope
from turnpike_core.contract.inputs import Decision, InputKind
from turnpike_core.contract.turns import HeldBy, Phases, TurnState, Usage
from turnpike_core.values.jsonio import JsonObject


class SessionRecord(TypedDict):
    """`Contract.record` adds the conversation's id, under the agent's own name for it."""

    session_id: str
    cwd: str
    model: str
    status: Literal["working", "done", "error"]
    turns: int
    total_cost_usd: NotRequired[float]
    usage: Usage | None
    updated_at_ms: int
    pool: str
    parent_session_id: NotRequired[str]
    account: NotRequired[str]


class WarningFields(TypedDict):
    code: str
    message: str


class CheckResult(TypedDict):
    exit_code: int
    """As a shell gives it, so 128 and the number of a signal that killed the command."""
    output: str
    """The end of its standard output and error."""


class RunReply(TypedDict):
    """`Contract.reply` adds the conversation's id, under the agent's own name for it, and the outcome's `extra`."""

    session_id: str
    """Send it again to continue the conversation."""
    result: str
    """The agent's last message, or the cause of the failure."""
    stop_reason: str
    """`end`, `aborted`, `error`, or the agent's own reason."""
    is_error: bool
    """Whether the turn failed."""
    error_code: NotRequired[str]
    """A stable name for the failure, where it has one."""
    num_turns: int
    """The session's total."""
    total_cost_usd: NotRequired[float]
    """The session's total, where cost is known."""
    usage: Usage | None
    """Tokens, as last reported."""
    turn_id: str
    """Names this turn for `result`, `stop` and safe retries."""
    handler: NotRequired[str]
    """The handler that finished the turn."""
    ended_commands: NotRequired[list[str]]
    """Commands that were still running, and were ended with the turn."""
    check: NotRequired[CheckResult]
    """The `exit_code` and the end of the `output` of the request's `check`, if the agent succeeded."""
    warnings: NotRequired[list[WarningFields]]
    """Present if the turn ran without something: each has a `code` and a `message`."""


class BusyReply(TypedDict):
    session_id: str
    busy: bool
    """Present if the session has a live turn, and this one was not admitted."""
    reason: str
    """Why not."""


class PromptlessReply(TypedDict):
    """Some stock workers answer a request that has no prompt with this, instead of a bus error."""

    session_id: str
    is_error: bool
    result: str


class StartReply(TypedDict):
    """If no turn was admitted, the fields of a `BusyReply` or a `PromptlessReply` say why."""

    session_id: str
    """The session."""
    started: bool
    """Whether the turn was admitted."""
    turn_id: NotRequired[str]
    """Ask `result` for it."""


class FrameRange(TypedDict):
    from_seq: int
    next_seq: int


class ResultReply(TypedDict):
    turn_id: str
    """The turn."""
    session_id: str
    """The session."""
    state: TurnState
    """`waiting`, `queued`, `running`, `needs_input` or `settled`."""
    held_by: NotRequired[HeldBy]
    """Present while the limit of its `account` or its `pool` keeps it queued."""
    pool: str
    """Its pool."""
    handler: str | None
    """The handler that has it, or finished it."""
    admitted_at_ms: int
    """When it was admitted."""
    phases_ms: Phases
    """The time that it has spent waiting, queued, starting and running, and parked as `needs_input`."""
    cost_usd: float | None
    """What this turn alone has spent so far; null if the agent's cost is unknown."""
    frames: FrameRange | None
    """Its `from_seq` and `next_seq` in the agent feed, once it has settled."""
    outcome: RunReply | None
    """What `run` replies, once it has settled."""


class StopReply(TypedDict):
    session_id: str
    """The session."""
    stopped: bool
    """Whether there was a turn to stop. A running one settles shortly after."""
    reason: NotRequired[str | None]
    """Why not."""


class TurnStatus(TypedDict):
    turn_id: str
    state: TurnState
    pool: str
    handler: str | None
    since_ms: int
    held_by: NotRequired[HeldBy]


class LastTurnStatus(TypedDict):
    turn_id: str
    settled_at_ms: int
    stop_reason: str | None
    is_error: bool
    error_code: NotRequired[str]
    error: NotRequired[str]


class WaitingTurnStatus(TypedDict):
    turn_id: str
    admitted_at_ms: int


class StatusReply(TypedDict):
    session_id: str
    """The session."""
    live: bool
    """Whether it has a turn that is queued, is running or needs input."""
    record: SessionRecord | None
    """Its record."""
    turn: NotRequired[TurnStatus]
    """The live turn's `turn_id`, `state`, `pool`, `handler` and `since_ms`."""
    waiting: NotRequired[int]
    """The number of turns that wait behind the live one."""
    waiting_turns: NotRequired[list[WaitingTurnStatus]]
    """The `turn_id` and `admitted_at_ms` of the first 100 of them, in the order in which they will run."""
    last_turn: NotRequired[LastTurnStatus]
    """The last settled turn's `turn_id`, `settled_at_ms`, `stop_reason` and `is_error`, and why it failed."""
    archived: NotRequired[bool]
    """True while the session is in the archive, from which it wakes by itself."""
    expired: NotRequired[bool]
    """Present if the session has expired."""
    expired_at_ms: NotRequired[int]
    """When it expired."""


class SessionsReply(TypedDict):
    sessions: list[SessionRecord]
    """Records, oldest session first."""
    next_cursor: str | None
    """The `cursor` of the next page, if there is one."""


class ListedTurn(TypedDict):
    turn_id: str
    state: TurnState
    prompt: str | None
    outcome: RunReply | None
    admitted_at_ms: int
    phases_ms: Phases
    cost_usd: float | None
    usage: Usage | None
    restorable: bool
    rewound: NotRequired[bool]


class TurnsReply(TypedDict):
    turns: list[ListedTurn]
    """Turns, oldest first, each with its `prompt`, `outcome`, times, and its own `cost_usd` and `usage`."""
    next_cursor: str | None
    """The `cursor` of the next page, if there is one."""


class ListedInput(TypedDict):
    input_id: str
    session_id: str
    turn_id: str
    kind: InputKind
    function_id: str
    args: JsonObject
    questions: list[str]
    since_ms: int
    expires_at_ms: int


class InputsReply(TypedDict):
    inputs: list[ListedInput]
    """Open inputs, oldest first, each with its `input_id`, its `kind`, and the call's `function_id` and `args`."""
    next_cursor: str | None
    """The `cursor` of the next page, if there is one."""


class RespondReply(TypedDict):
    input_id: str
    """The input."""
    turn_id: str
    """Its turn."""
    accepted: bool
    """Whether this was the first answer, which is the one that stands."""
    decision: Decision
    """The decision that stands."""


class SteerReply(TypedDict):
    session_id: str
    """The session."""
    steered: bool
    """Whether there was a live turn to take the message."""
    reason: NotRequired[str]
    """Why not."""


class FollowUpReply(TypedDict):
    session_id: str
    """The session."""
    queued: bool
    """Whether there was a live turn to take the message."""
    reason: NotRequired[str]
    """Why not."""


class RestoredReply(TypedDict):
    session_id: str
    """The session that now stands at the restore point."""
    files: bool
    """Whether its files are those of the restore point too. False for a `cwd`, which is left as it is."""


class DeleteReply(TypedDict):
    session_id: str
    """The session."""
    deleted: bool
    """Whether there was such a session."""


class EventsReply(TypedDict):
    events: list[Envelope]
    """The events, each as a bound function receives it."""
    epoch: str | None
    """The feed's epoch."""
    next_seq: int
    """The `from_seq` of the next page."""
    has_more: bool
    """Whether the feed already has more."""
    length: int
    """The events in the feed now, which is the `seq` of its next one."""


class DirectoryEntry(TypedDict):
    path: str
    type: Literal["file", "directory", "symlink"]
    size: int | None


class DirectoryReply(TypedDict):
    session_id: str
    """The session."""
    entries: list[DirectoryEntry]
    """Each entry's `path` in the workspace, `type` (`file`, `directory` or `symlink`) and `size`, by name."""
    next_cursor: str | None
    """The `cursor` of the next page, if there is one."""


class FileReply(TypedDict):
    session_id: str
    """The session."""
    size: int
    """The bytes of the whole file."""
    text: NotRequired[str]
    """The page, if it is UTF-8 with no NUL."""
    base64: NotRequired[str]
    """The page, if it is anything else."""
    next_offset: int | None
    """The `offset` of the next page, if there is one."""
    version: str
    """Changes whenever the file's contents do."""


class DiffReply(TypedDict):
    session_id: str
    """The session."""
    base: str | None
    """The commit that the workspace started from; null if it started empty."""
    files: list[JsonObject]
    """Each changed file's `path`, `status`, `additions` and `deletions`."""
    patch: str
    """For `git apply`."""
    truncated: bool
    """Whether files were left out of the patch or the list. What is there still applies."""


class DrainReply(TypedDict):
    id: str
    """The handler's id, which is new at each start."""
    name: str
    """Its name."""
    pool: str
    """Its pool."""
    draining: bool
    """Always true: it takes no more turns."""
    running: int
    """The turns that it has yet to finish or hand over, as of its last heartbeat."""
    left: bool
    """Whether it has left the fleet since an earlier call."""


class SpendRow(TypedDict):
    day: NotRequired[str]
    account: NotRequired[str]
    pool: NotRequired[str]
    agent: NotRequired[str]
    model: NotRequired[str]
    cost_usd: float
    usage: Usage
    estimated: bool


class SpendReply(TypedDict):
    total_cost_usd: float
    """The sum of the rows."""
    rows: list[SpendRow]
    """Each has the `group_by` keys, `cost_usd`, `usage`, and whether some of its cost is `estimated`."""
