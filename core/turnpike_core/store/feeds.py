"""Reading feeds, and the sinks' cursors in them."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import cast
from weakref import WeakValueDictionary

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.frames import Frame
from turnpike_core.contract.turns import Closing, Outcome, Record
from turnpike_core.errors import StoredDataDamaged
from turnpike_core.runtime.boundaries import report
from turnpike_core.store.database import Database
from turnpike_core.store.effects import FeedName
from turnpike_core.store.encoding import new_attempt_id, parse_closing, reading
from turnpike_core.store.keys import SessionKey, agent_of
from turnpike_core.telemetry.tracing import Trace
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import MiB

_PAGE_EVENTS = 500
_PAGE_BYTES = 4 * MiB


@dataclass
class _EarlierFrames:
    """The frames that a turn had before a page begins."""

    frames: list[JsonObject] = field(default_factory=list)
    whole: bool = True
    is_read: bool = False
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass(slots=True)
class Page:
    feed: FeedName
    epoch: str
    first: int
    events: list[JsonObject]
    length: int
    """How many events the feed had when this was read."""
    closings: dict[int, Closing] = field(default_factory=dict)
    """By the `seq` of each `turn_end`."""
    earlier: _EarlierFrames | None = field(default=None, compare=False, repr=False)
    """Kept for as long as the page is, so that the sinks which reach the same closing share one reading."""

    @property
    def next(self) -> int:
        return self.first + len(self.events)


@dataclass(frozen=True, slots=True)
class Source:
    """The session that events come from."""

    key: SessionKey
    session_id: str
    parent_session_id: str | None
    trace: Trace
    """Of its latest turn."""


@dataclass(frozen=True, slots=True)
class Reading:
    source: Source | None
    """None if the session is gone."""
    expired_at_ms: int | None
    pages: list[Page]


@dataclass(frozen=True, slots=True)
class Cursor:
    sink: str
    feed: FeedName
    epoch: str
    next: int


# A stored entry: an event, the marker of an `agent_end`, or a closing with the first `seq` of its turn.
_Entry = tuple[str | int, bytes]


class Feeds:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db = database
        self._closing_bytes = max(settings.max_bus_bytes, 16 * MiB)
        self._earlier = WeakValueDictionary[tuple[SessionKey, str, int, int], _EarlierFrames]()

    async def read(
        self, session: SessionKey, starts: Mapping[FeedName, int], *, sink: str | None = None, count: int = _PAGE_EVENTS
    ) -> Reading:
        """A page of each feed in `starts`, from there or from the sink's cursor, whichever is further."""
        reply, stored = await self._entries(session, starts, sink, count)
        pages = []
        for found, entries in zip(reply["pages"], stored, strict=True):
            page = Page(found["feed"], found["epoch"], found["first"], [], found["length"])
            await self._expand(session, page, entries)
            pages.append(page)
        source = None
        if "session_id" in reply:
            source = Source(session, reply["session_id"], reply.get("parent_session_id"), Trace.within(reply))
        return Reading(source, reply.get("expired_at"), pages)

    async def _expand(self, session: SessionKey, page: Page, entries: list[_Entry]) -> None:
        """Fill the page. A turn's closing frames are stored as its outcome, and are made here."""
        agent_end = None
        for seq, (kind, data) in enumerate(entries, page.first):
            if isinstance(kind, int):
                turn_end, agent_end = await self._closing_frames(session, page, kind, data)
                page.events.append(turn_end)
            elif kind != "agent_end":
                page.events.append(_event(session, data))
            elif agent_end:
                page.events.append(agent_end)
            elif seq == page.first > 0 and page.feed == "agent":  # the page begins between the two closing frames
                page.events.append(await self._second_closing_frame(session, page))
            else:
                page.events.append(_event(session, data))

    async def _second_closing_frame(self, session: SessionKey, page: Page) -> JsonObject:
        _, (entries,) = await self._entries(session, {"agent": page.first - 1}, None, 1)
        for first, data in entries:
            if isinstance(first, int):
                before = Page("agent", page.epoch, page.first - 1, [], page.length)
                return (await self._closing_frames(session, before, first, data))[1]
        return _event(session, b"")

    async def _closing_frames(
        self, session: SessionKey, page: Page, first: int, data: bytes
    ) -> tuple[JsonObject, JsonObject]:
        """The two frames that follow the page's events so far, for a turn that began at the `seq` of `first`."""
        contract, frames, whole = AGENTS[agent_of(session)].contract, page.events[max(0, first - page.first) :], True
        if first < page.first and contract.closing_repeats_frames:
            page.earlier = self._earlier.setdefault((session, page.epoch, first, page.first), _EarlierFrames())
            await self._read_once(page.earlier, session, first, page.first)
            frames, whole = page.earlier.frames + frames, page.earlier.whole
        try:
            closing = page.closings[page.next] = parse_closing(data)
            with reading("a turn's frames"):
                turn_end, agent_end = contract.closing_frames(closing, cast("list[Frame]", frames))
        except StoredDataDamaged as error:
            report(f"reading the feed of session {session}", error)
            damaged = Closing(outcome=Outcome().failed(error), record=Record(session_id=""), at_ms=0)
            turn_end, agent_end, whole = *contract.closing_frames(damaged, []), True
        mark = {} if whole else {"truncated": True}
        return {**turn_end, **mark}, {**agent_end, **mark}

    async def _read_once(self, earlier: _EarlierFrames, session: SessionKey, first: int, before: int) -> None:
        """The newest frames that a closing could carry on the bus. A turn may have many times more."""
        async with earlier.lock:
            if earlier.is_read:
                return
            newest_first, size = [], 0
            while before > first and size <= self._closing_bytes:
                args = {"session": session, "first": first, "before": before, "count": _PAGE_EVENTS}
                reply, found = await self._db.run("read_frames", args | {"max_bytes": _PAGE_BYTES})
                before, size = reply["reached"], size + sum(map(len, found))
                newest_first += [_event(session, data) for data in found]
            earlier.frames, earlier.whole, earlier.is_read = newest_first[::-1], before <= first, True

    async def _entries(
        self, session: SessionKey, starts: Mapping[FeedName, int], sink: str | None, count: int
    ) -> tuple[JsonObject, list[list[_Entry]]]:
        args = {"session": session, "feeds": starts, "sink": sink, "count": count, "max_bytes": _PAGE_BYTES}
        reply, values = await self._db.run("read_feeds", args)
        data = iter(values)
        return reply, [[(kind, next(data)) for kind in page["kinds"]] for page in reply["pages"]]

    async def save_cursors(self, cursors: Mapping[SessionKey, Iterable[Cursor]], sinks: Sequence[str]) -> None:
        sessions = {session: [asdict(cursor) for cursor in moved] for session, moved in cursors.items()}
        await self._db.run("save_cursors", {"sessions": sessions, "sinks": sinks})

    async def undelivered(self, count: int = 10_000) -> list[SessionKey]:
        """Sessions with events that some sink has not had, longest first."""
        found = await self._db.command(lambda redis: redis.zrange(self._db.key("undelivered"), 0, count - 1))
        return [SessionKey(session.decode(errors="replace")) for session in found if isinstance(session, bytes)]

    async def rotate_epochs(self, sessions: Sequence[SessionKey]) -> None:
        await self._db.run("rotate_epochs", {"sessions": sessions, "attempt_id": new_attempt_id()})


def _event(session: SessionKey, data: bytes) -> JsonObject:
    """One that cannot be read keeps its place, so that the feed has no gap."""
    with suppress(ValueError, RecursionError):
        if isinstance(event := jsonio.loads(data), dict):
            return event
    report(f"reading the feed of session {session}", StoredDataDamaged("an event in Redis cannot be read"))
    return {"type": "unreadable"}
