"""A plain model of a turn's life in its session, with no Redis."""

from dataclasses import dataclass, field

from turnpike_core.store.claims import Preview
from turnpike_core.store.keys import turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.store.turns import NewTurn


@dataclass(eq=False)
class Turn:
    new: NewTurn
    session: "Session"
    state: str = "waiting"
    preview: Preview | None = None
    lease: Lease | None = None
    prompted: bool = False
    resumable: bool = False
    stopped: bool = False
    dropped_message: bool = False
    stop_reason: str | None = None
    joined: "Turn | None" = None
    input_id: str | None = None
    """That of its open input."""

    @property
    def key(self):
        return turn_key("claude", self.new.turn_id)

    @property
    def shown(self):
        turn = self.joined or self
        return "needs_input" if turn.input_id else turn.state, turn.stop_reason

    def leave_handler(self):
        self.state, self.lease = "parked" if self.input_id else "queued", None


@dataclass
class Session:
    live: Turn | None = None
    waiting: list[Turn] = field(default_factory=list)
    feed: list[str] = field(default_factory=list)
    owed: int = 0
    cost: int = 0

    @property
    def messages(self):
        return [turn for turn in self.waiting if turn.new.request.on_busy == "steer"]

    def join(self, message):
        self.waiting.remove(message)
        message.state, message.joined = "joined", self.live

    def resolve_input(self, turn):
        self.feed += ["input_resolved"] * bool(turn.input_id)
        turn.input_id = None

    def admit(self, turn, on_busy):
        if self.live is None:
            self.live, turn.state = turn, "queued"
        elif on_busy == "enqueue":
            self.waiting.append(turn)
        elif on_busy == "steer":
            self.waiting.insert(sum(other.new.request.on_busy != "enqueue" for other in self.waiting), turn)
        else:
            if self.waiting and self.waiting[0].new.request.on_busy == "interrupt":
                self.stop(self.waiting[0])
            self.waiting.insert(0, turn)
            self.stop(self.live)

    def stop(self, turn):
        if turn is self.live:
            self.resolve_input(turn)
            for message in self.messages:
                self.join(message)
                turn.dropped_message = True
        if turn.state == "running":
            turn.stopped = True
        else:
            self.settle(turn, "aborted")

    def settle(self, turn, stop_reason):
        turn.state, turn.stop_reason, turn.lease = "settled", stop_reason, None
        self.owed += 1
        self.resolve_input(turn)
        if turn is not self.live:
            self.waiting.remove(turn)
            return
        self.feed += ["turn_end", "agent_end"] * self.owed
        self.live, self.owed = None, 0
        if self.waiting:
            self.admit(self.waiting.pop(0), "enqueue")
