"""What the relays hear of a change in Redis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import orjson

from turnpike_core import jsonio
from turnpike_core.store.effects import Effects, FeedName, Growth
from turnpike_core.store.keys import TurnKey

# Fits the smallest `max_payload` worth running with. Larger events travel as their position alone.
INLINE_BYTES = 48_000
_ITEMS_AT_ONCE = 100


@dataclass(frozen=True, slots=True)
class News:
    feeds: list[Growth]
    settled: list[TurnKey]

    @classmethod
    def decode(cls, data: bytes) -> Self:
        feeds, settled = jsonio.loads(data)
        return cls([Growth(*growth) for growth in feeds], settled)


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
