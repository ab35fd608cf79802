"""All that was seen from outside during a run. Times are `time.time()` on the one machine."""

from typing import Any, Literal

from pydantic import BaseModel

from tests.chaos.plan import Turn


class Answer(BaseModel):
    """What a person says to an input about a command. Each answer has a reason of its own, whatever its decision."""

    input_id: str
    step: str
    decision: Literal["allow", "deny"]
    reason: str
    parked: bool = False
    """The turn was seen to have no handler just before."""


class Call(BaseModel):
    """One try of a caller's. It has a `reply` or an `error`."""

    verb: str
    session: str
    turn: str | None = None
    answer: Answer | None = None
    """What a `respond` sent."""
    began: float
    ended: float
    reply: dict[str, Any] | None = None
    error: str | None = None
    message: str = ""

    @property
    def outcome(self):
        if self.reply and self.verb == "result":
            return self.reply["outcome"]
        return self.reply if self.verb == "run" and self.reply and not self.busy else None

    @property
    def busy(self):
        return bool(self.reply and self.reply.get("busy"))

    @property
    def admitted(self):
        return self.verb in ("run", "start") and self.reply is not None and not self.busy

    @property
    def accepted(self):
        return bool(self.reply and self.reply.get("accepted"))

    @property
    def may_be_accepted(self):
        """A try that got no reply may have acted all the same."""
        return self.accepted or self.error not in (None, "input_expired", "unknown_input")


class InputFrame(BaseModel):
    """An `input_requested` has the `step`, and an `input_resolved` the rest."""

    input_id: str
    step: str | None = None
    decision: str | None = None
    by: str | None = None
    reason: str | None = None

    @property
    def how(self):
        return f"{self.decision} by {self.reason or self.by}"


class Event(BaseModel):
    session: str
    feed: Literal["agent", "raw"]
    epoch: str
    seq: int
    event_id: str
    type: str
    digest: str
    turns: list[str] = []
    """The turns whose commands or answers it mentions."""
    stop_reason: str | None = None
    input: InputFrame | None = None
    time: float = 0

    @property
    def place(self):
        return self.session, self.feed, self.seq


class Request(BaseModel):
    """What an agent sent to the model."""

    time: float
    handler: str
    prompts: list[str]
    """The turns whose prompts are in the conversation. The last is the one that it works on."""
    messages: list[str] = []
    """The steering messages in it that are not turns. Until the history is folded, they are among `prompts`."""
    arrivals: list[str] = []
    """The messages that it ends with."""
    answers: list[str] = []
    """The turns whose answers are in it."""
    steps: list[str] = []
    """The commands whose output is in it."""
    unreachable: list[str] = []
    """The commands that it says were denied because the gate could not be reached."""
    reasons: list[str] = []
    """The reasons of people's answers that are in it."""
    latest: Literal["prompt", "carry on", "answer", "work"]
    """What it ends with, messages aside: a prompt, the word to carry on after a move or an answer, or work."""
    file: list[str] | None = None
    """The workspace's file, if the conversation ends with a command that printed it."""

    @property
    def turn(self):
        return self.prompts[-1]


class Command(BaseModel):
    """A command that got as far as its write, by its own note outside the workspace."""

    step: str
    time: float

    @property
    def turn(self):
        return self.step.partition(".")[0]


class Restore(BaseModel):
    """A fork or a rewind that was answered, from its first try to its last."""

    session: str
    source: str
    """The fork's parent, or the rewound session itself."""
    point: str
    newest: bool = False
    """The call named no turn, so `point` is the last in the fork's list."""
    began: float
    ended: float

    @property
    def is_fork(self):
        return self.session != self.source


class Listed(BaseModel):
    turn_id: str
    prompt: str
    """Its digest."""
    outcome: dict[str, Any] | None
    restorable: bool
    rewound: bool = False


class Listing(BaseModel):
    """All pages of `turns::list`, at a time when the session had no live turn."""

    session: str
    time: float
    turns: list[Listed] = []

    @property
    def ids(self):
        return [turn.turn_id for turn in self.turns]


class Stock(BaseModel):
    """What was stored when the services had nothing left to do."""

    emptied: bool
    """Every session had been deleted."""
    miscounted: dict[str, str] = {}
    used: set[str] = set()
    """The blobs that Redis holds."""
    whole: set[str] = set()
    """Those that were downloaded with the right digest."""
    stored: set[str] = set()
    first_packs: dict[str, str] = {}
    """The pack that each session's snapshot is built on."""
    stray_chunks: list[str] = []
    keys: list[str] = []
    """Redis keys that should be gone: pins, garbage, and once emptied any of a part, a session or a turn."""
    traces: list[str] = []
    """Once emptied, the keys and files that have a prompt, an answer or a line that a command wrote."""


class Fault(BaseModel):
    kind: str
    target: str
    began: float
    ended: float
    effects: dict[str, int] = {}
    """What it came to, where that can be counted: replies dropped, messages sent, or a flood's answers by code."""


class Exit(BaseModel):
    """A relay or handler was found to have ended."""

    service: str
    time: float
    status: int


class Logged(BaseModel):
    service: str
    time: float
    text: str


class History(BaseModel):
    seed: int = 0
    lease: float
    slack: float
    """How much later than its cause the observers may record something."""
    hold: float = 1
    """The handlers' `hold_seconds`."""
    kept_points: int = 100
    seconds: float = 0
    turns: list[Turn] = []
    """Those that a caller sent, steering messages too."""
    prompts: dict[str, str] = {}
    """The digest of each turn's prompt."""
    calls: list[Call] = []
    restores: list[Restore] = []
    listings: list[Listing] = []
    received: list[Event] = []
    stored: list[Event] = []
    """Each session's last replay: after the last fault was mended, or else before it was deleted or lost."""
    replayed: list[Event] = []
    """The earlier replays, most of them from before the session was archived."""
    cut_short: list[str] = []
    """The sessions whose archive was lost before their last turns had been read back."""
    requests: list[Request] = []
    other_requests: int = 0
    """How many requests held no prompt of ours."""
    ledger: dict[str, dict[str, int]] | None = None
    """Each agent's tokens by `turnpike::spend`, once every session had been deleted."""
    sandboxed: set[str] = set()
    """The handlers that run their agents in a sandbox."""
    commands: list[Command] = []
    faults: list[Fault] = []
    exits: list[Exit] = []
    errors: list[Logged] = []
    wiped: set[str] = set()
    """The blobs that were in use when a fault destroyed the blob store."""
    stocks: list[Stock] = []
    archive_moves: dict[str, int] = {}
    """How often a session was `archived` and `woken`, by the relay's metrics."""
    ready_processes: dict[str, int] = {}
    """How many turns began on a `warm` process, and how many on a `spare`."""
    relay_peak_bytes: int = 0
    incidents: list[str] = []
    """Services that did not come back, callers that gave up, and whatever was left behind."""

    @property
    def deleted_early(self):
        """The sessions that were deleted before the last turn was sent."""
        last = max((call.began for call in self.calls if call.verb in ("run", "start")), default=0)
        deletes = (call for call in self.calls if call.verb == "sessions::delete" and call.reply)
        return {call.session for call in deletes if call.began < last}
