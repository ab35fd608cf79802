"""What the relays hear of a change in Redis."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import orjson
from pydantic import TypeAdapter

from turnpike_core.broker import messages
from turnpike_core.contract.events import Stamp
from turnpike_core.store.effects import FEEDS, Effects, FeedName, Growth
from turnpike_core.store.keys import SessionKey, TurnKey
from turnpike_core.values import jsonio

# This fits the smallest `max_payload` worth running with. Larger events travel as their position alone.
INLINE_BYTES = 48_000
_ITEMS_AT_ONCE = 100
# These travel as headers, since a relay of an earlier release drops a message whose body has more in it.
_STAMP_HEADER = "Stamp"
_NO_PARENT_HEADER = "No-Parent"
_STAMP = TypeAdapter(Stamp)


@dataclass(frozen=True, slots=True)
class News:
    feeds: list[Growth]
    settled: list[TurnKey]

    @classmethod
    def decode(cls, data: bytes, headers: Mapping[str, str]) -> Self:
        """Raises `JunkMessage`."""
        with messages.reading():
            feeds, settled = jsonio.loads(data)
            stamp = _STAMP.validate_json(headers[_STAMP_HEADER]) if _STAMP_HEADER in headers else None
            turns = [TurnKey(messages.key(turn)) for turn in settled]
            return cls([_growth(stamp, _NO_PARENT_HEADER not in headers, *growth) for growth in feeds], turns)


def _growth(
    stamp: Stamp | None,
    may_be_child: bool,
    session: str,
    feed: FeedName,
    epoch: str,
    first: int,
    count: int,
    events: Any = None,
) -> Growth:
    is_position = all(type(number) is int and 0 <= number < 2**40 for number in (first, count))
    are_events = events is None or (len(events) == count and all(isinstance(event, dict) for event in events))
    if not (feed in FEEDS and isinstance(epoch, str) and is_position and are_events):
        raise ValueError("not the growth of a feed")
    return Growth(SessionKey(messages.key(session)), feed, epoch, first, count, events, stamp, may_be_child)


def encode(
    effects: Effects, events: Mapping[FeedName, Sequence[bytes]], room: int
) -> list[tuple[bytes, dict[str, str] | None]]:
    """The messages that carry `effects`, with their headers. `events` are one batch that its feeds gained, or none."""
    stamp = json.dumps(effects.feeds[0].stamp) if events and effects.feeds and effects.feeds[0].stamp else ""
    inline = len(stamp) + sum(len(event) + 1 for batch in events.values() for event in batch) <= room
    feeds = [
        [g.session, g.feed, g.epoch, g.first, g.count]
        + ([[orjson.Fragment(event) for event in events[g.feed]]] if inline and g.feed in events else [])
        for g in effects.feeds
    ]
    headers = {_STAMP_HEADER: stamp} if inline and stamp else {}
    if feeds and not any(growth.may_be_child for growth in effects.feeds):
        headers[_NO_PARENT_HEADER] = "1"
    return [
        (orjson.dumps([feeds[at : at + _ITEMS_AT_ONCE], effects.settled[at : at + _ITEMS_AT_ONCE]]), headers or None)
        for at in range(0, max(len(feeds), len(effects.settled)), _ITEMS_AT_ONCE)
    ]
