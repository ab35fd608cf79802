"""What a change in Redis means for others. Whoever ran the script announces it through the broker."""

from dataclasses import dataclass, field
from typing import Literal, Self

from turnpike_core.store.keys import SessionKey, TurnKey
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
class Stop:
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
    """The events themselves, if they are small; else they are read from Redis."""


@dataclass(slots=True)
class Effects:
    invocations: list[Invocation] = field(default_factory=list)
    stops: list[Stop] = field(default_factory=list)
    settled: list[TurnKey] = field(default_factory=list)
    feeds: list[Growth] = field(default_factory=list)

    @classmethod
    def of(cls, reply: JsonObject) -> Self:
        found = reply["effects"]
        return cls(
            [Invocation(**item) for item in found["invocations"]],
            [Stop(**item) for item in found["stops"]],
            list(found["settled"]),
            [Growth(**item) for item in found["feeds"]],
        )
