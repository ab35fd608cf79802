"""What a change in Redis means for others. Whoever ran the script announces it through the broker."""

from dataclasses import dataclass, field
from typing import Literal

from turnpike_core.contract.events import Stamp
from turnpike_core.store.keys import SessionKey, TurnKey
from turnpike_core.store.scripts import LuaList
from turnpike_core.values.jsonio import JsonObject

FeedName = Literal["raw", "agent"]
FEEDS: tuple[FeedName, ...] = ("raw", "agent")


@dataclass(frozen=True, slots=True)
class Invocation:
    """A queued turn that a handler should claim."""

    turn: TurnKey
    agent: str
    pool: str
    handler: str | None = None
    """The handler that ran the session last, and is offered the turn first."""
    traceparent: str | None = None


@dataclass(frozen=True, slots=True)
class StopNotice:
    turn: TurnKey
    handler: str = ""


@dataclass(slots=True)
class Growth:
    """Events that a feed has gained."""

    session: SessionKey
    feed: FeedName
    epoch: str
    first: int
    count: int
    events: list[JsonObject] | None = None
    """None if the events were too large for NATS, and must be read from Redis."""
    stamp: Stamp | None = None
    """That of each of the events."""
    may_be_child: bool = True
    """False if the session is known to have no parent."""


@dataclass(slots=True)
class Effects:
    invocations: LuaList[Invocation] = field(default_factory=list)
    stops: LuaList[StopNotice] = field(default_factory=list)
    nudges: LuaList[str] = field(default_factory=list)
    """The handlers that are to drain, or have a turn with mail or one whose account has spent its budget."""
    settled: LuaList[TurnKey] = field(default_factory=list)
    feeds: LuaList[Growth] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Changed:
    """The reply of a script that has nothing to tell but its effects."""

    effects: Effects
