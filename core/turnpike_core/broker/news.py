"""What the relays hear of a change in Redis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import orjson

from turnpike_core.broker import messages
from turnpike_core.store.effects import FEEDS, Effects, FeedName, Growth
from turnpike_core.store.keys import SessionKey, TurnKey
from turnpike_core.values import jsonio

# This fits the smallest `max_payload` worth running with. Larger events travel as their position alone.
INLINE_BYTES = 48_000
_ITEMS_AT_ONCE = 100


@dataclass(frozen=True, slots=True)
class News:
    feeds: list[Growth]
    settled: list[TurnKey]

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises `JunkMessage`."""
        with messages.reading():
            feeds, settled = jsonio.loads(data)
            return cls([_growth(*growth) for growth in feeds], [TurnKey(messages.key(turn)) for turn in settled])


def _growth(session: str, feed: FeedName, epoch: str, first: int, count: int, events: Any = None) -> Growth:
    is_position = all(type(number) is int and 0 <= number < 2**40 for number in (first, count))
    are_events = events is None or (len(events) == count and all(isinstance(event, dict) for event in events))
    if not (feed in FEEDS and isinstance(epoch, str) and is_position and are_events):
        raise ValueError("not the growth of a feed")
    return Growth(SessionKey(messages.key(session)), feed, epoch, first, count, events)


def encode(effects: Effects, events: Mapping[FeedName, Sequence[bytes]], room: int) -> list[bytes]:
    """The messages that carry `effects`. `events` are those that its feeds gained, if the sender has them."""
    inline = sum(len(event) + 1 for batch in events.values() for event in batch) <= room
    feeds = [
        [g.session, g.feed, g.epoch, g.first, g.count]
        + ([[orjson.Fragment(event) for event in events[g.feed]]] if inline and g.feed in events else [])
        for g in effects.feeds
    ]
    return [
        orjson.dumps([feeds[at : at + _ITEMS_AT_ONCE], effects.settled[at : at + _ITEMS_AT_ONCE]])
        for at in range(0, max(len(feeds), len(effects.settled)), _ITEMS_AT_ONCE)
    ]
