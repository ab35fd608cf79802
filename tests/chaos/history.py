"""All that was seen from outside during a run. Times are `time.time()` on the one machine."""

from typing import Any, Literal

from pydantic import BaseModel

from tests.chaos.plan import Turn


class Call(BaseModel):
    """One try of a caller's. It has a `reply` or an `error`."""

    verb: str
    session: str
    turn: str | None = None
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
    answers: list[str] = []
    """The turns whose answers are in it."""
    steps: list[str] = []
    """The commands whose output is in it."""
    latest: Literal["prompt", "carry on", "work"]
    """What it ends with: a turn's prompt, the request to carry on after a move, or the turn's own work."""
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
    seconds: float = 0
    turns: list[Turn] = []
    """Those that a caller sent."""
    calls: list[Call] = []
    received: list[Event] = []
    stored: list[Event] = []
    """The feeds, replayed after the last fault was mended."""
    requests: list[Request] = []
    commands: list[Command] = []
    faults: list[Fault] = []
    exits: list[Exit] = []
    errors: list[Logged] = []
    relay_peak_bytes: int = 0
    incidents: list[str] = []
    """Services that did not come back, callers that gave up, and whatever was left behind."""
