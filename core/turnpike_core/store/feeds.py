"""Reading feeds, and the sinks' cursors in them."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast
from weakref import WeakValueDictionary

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.events import Envelope, Stamp, envelope
from turnpike_core.contract.frames import Frame
from turnpike_core.contract.turns import Closing, Outcome, Record
from turnpike_core.errors import StoredDataDamaged
from turnpike_core.runtime.boundaries import report
from turnpike_core.store.blocks import BlockHead, Entry, EntryHead
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Changed, FeedName
from turnpike_core.store.encoding import Traced, new_attempt_id, parse_closing, reading
from turnpike_core.store.keys import SessionKey, agent_of
from turnpike_core.store.scripts import LuaList, script
from turnpike_core.telemetry.tracing import Trace
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import MiB

PAGE_EVENTS = 500
_PAGE_BYTES = 4 * MiB
_DELTA = '{"type":"message_update"'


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
    stamps: dict[int, Stamp] = field(default_factory=dict)
    """By `seq`."""
    closings: dict[int, Closing] = field(default_factory=dict)
    """The closing behind each `turn_end`, by its `seq`."""
    earlier: _EarlierFrames | None = field(default=None, compare=False, repr=False)
    """The page keeps these alive, so that the sinks which reach the same closing share one read."""

    @property
    def next(self) -> int:
        return self.first + len(self.events)

    def envelope(self, agent: str, session_id: str, seq: int) -> Envelope:
        return envelope(agent, session_id, self.epoch, seq, self.events[seq - self.first], self.stamps.get(seq))


@dataclass(frozen=True, slots=True)
class Source:
    """The session that events come from."""

    key: SessionKey
    session_id: str
    parent_session_id: str | None
    trace: Trace
    """The trace of the session's latest turn."""


@dataclass(frozen=True, slots=True)
class Reading:
    source: Source | None
    """None if the session is gone."""
    expired_at_ms: int | None
    pages: list[Page]
    size: int = 0
    """For a read with `room`, the most bytes that it can have brought."""


class NeedsRoom(Exception):
    def __init__(self, size: int) -> None:
        self.size = size


@dataclass(frozen=True, slots=True)
class Cursor:
    sink: str
    feed: FeedName
    epoch: str
    next: int


@dataclass(frozen=True, slots=True)
class _PageHead:
    feed: FeedName
    epoch: str
    first: int
    length: int
    blocks: LuaList[BlockHead]
    entries: LuaList[EntryHead]

    def read(self, attached: Iterator[bytes], count: int) -> list[Entry]:
        """Take the page's bytes from a reply."""
        entries = []
        for block in self.blocks:
            entries += block.entries(next(attached), self.feed, self.first, self.first + count)
        return entries + [head.entry(next(attached)) for head in self.entries]


@dataclass(frozen=True, kw_only=True)
class _FeedsReply(Traced):
    session_id: str | None = None
    parent_session_id: str | None = None
    expired_at: int | None = None
    size: int = 0
    too_large: bool = False
    pages: LuaList[_PageHead]
    attached: list[bytes]
    """The blocks and entries of all pages, in order."""


@dataclass(frozen=True, slots=True)
class _FramesReply:
    reached: int
    attached: list[bytes]
    block: BlockHead | None = None

    def frames(self, before: int) -> list[bytes]:
        """Newest first."""
        if self.block is None:
            return self.attached
        entries = self.block.entries(self.attached[0], "agent", self.reached, before)
        return [data for _, _, data in reversed(entries) if data and not data.startswith(_DELTA.encode())]


@script("read_feeds.lua")
def _read_feeds(
    *,
    session: SessionKey,
    feeds: Mapping[FeedName, int],
    sink: str | None,
    count: int,
    max_bytes: int,
    room: int | None,
) -> _FeedsReply: ...


@script("read_frames.lua")
def _read_frames(
    *, session: SessionKey, first: int, before: int, count: int, max_bytes: int, delta: str
) -> _FramesReply: ...


@script("save_cursors.lua")
def _save_cursors(*, sessions: Mapping[SessionKey, Sequence[Cursor]], sinks: Sequence[str]) -> Changed: ...


@script("rotate_epochs.lua")
def _rotate_epochs(*, sessions: Sequence[SessionKey], attempt_id: str) -> Changed: ...


class Feeds:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db = database
        self._closing_bytes = max(settings.max_bus_bytes, 16 * MiB)
        self._earlier = WeakValueDictionary[tuple[SessionKey, str, int, int], _EarlierFrames]()

    async def read(
        self,
        session: SessionKey,
        starts: Mapping[FeedName, int],
        *,
        sink: str | None = None,
        count: int = PAGE_EVENTS,
        bare_closings: bool = False,
        room: int | None = None,
    ) -> Reading:
        """A page of each feed in `starts`, from there or from the sink's cursor, whichever is further.

        With `bare_closings` the closing frames have only their `type`, which saves reading their whole turn again.
        Raises `NeedsRoom` if the pages could take more than `room` bytes.
        """
        call = _read_feeds(session=session, feeds=starts, sink=sink, count=count, max_bytes=_PAGE_BYTES, room=room)
        if (reply := await self._db.run(call)).too_large:
            raise NeedsRoom(reply.size)
        pages, attached = [], iter(reply.attached)
        for head in reply.pages:
            pages.append(page := Page(head.feed, head.epoch, head.first, [], head.length))
            await self._expand(session, page, head.read(attached, count), bare_closings)
        source = None
        if reply.session_id is not None:
            source = Source(session, reply.session_id, reply.parent_session_id, reply.trace)
        return Reading(source, reply.expired_at, pages, reply.size)

    async def _expand(self, session: SessionKey, page: Page, entries: list[Entry], bare_closings: bool) -> None:
        """Fill the page. A turn's closing frames are stored as its outcome, and are made here."""
        agent_end = None
        for seq, (kind, stamp, data) in enumerate(entries, page.first):
            if stamp:
                page.stamps[seq] = stamp
            if bare_closings and (isinstance(kind, int) or kind == "agent_end"):
                page.events.append({"type": "turn_end" if isinstance(kind, int) else kind})
            elif isinstance(kind, int):
                turn_end, agent_end = await self._closing_frames(session, page, kind, data)
                page.events.append(turn_end)
            elif kind != "agent_end":
                page.events.append(_event(session, data))
            elif agent_end:
                page.events.append(agent_end)
            elif seq == page.first > 0 and page.feed == "agent":  # The page begins between the closing frames.
                page.events.append(await self._second_closing_frame(session, page))
            else:
                page.events.append(_event(session, data))

    async def _second_closing_frame(self, session: SessionKey, page: Page) -> JsonObject:
        starts: dict[FeedName, int] = {"agent": page.first - 1}
        call = _read_feeds(session=session, feeds=starts, sink=None, count=1, max_bytes=_PAGE_BYTES, room=None)
        reply = await self._db.run(call)
        for first, _, data in reply.pages[0].read(iter(reply.attached), 1):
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
            stand_in = Closing(outcome=Outcome().failed(error), record=Record(session_id=""), at_ms=0)
            turn_end, agent_end, whole = *contract.closing_frames(stand_in, []), True
        mark = {} if whole else {"truncated": True}
        return {**turn_end, **mark}, {**agent_end, **mark}

    async def _read_once(self, earlier: _EarlierFrames, session: SessionKey, first: int, before: int) -> None:
        """Read only as many of the newest frames as a closing could carry on the bus. A turn may have many more."""
        async with earlier.lock:
            if earlier.is_read:
                return
            newest_first, size = [], 0
            while before > first and size <= self._closing_bytes:
                call = _read_frames(
                    session=session, first=first, before=before, count=PAGE_EVENTS, max_bytes=_PAGE_BYTES, delta=_DELTA
                )
                reply = await self._db.run(call)
                frames = reply.frames(before)
                before, size = reply.reached, size + sum(map(len, frames))
                newest_first += [_event(session, data) for data in frames]
            earlier.frames, earlier.whole, earlier.is_read = newest_first[::-1], before <= first, True

    async def save_cursors(self, cursors: Mapping[SessionKey, Sequence[Cursor]], sinks: Sequence[str]) -> None:
        await self._db.run(_save_cursors(sessions=cursors, sinks=sinks))

    async def undelivered(self, count: int = 10_000) -> list[SessionKey]:
        """The sessions with events that some sink has not had, beginning with those that have waited longest."""
        found = await self._db.command(lambda redis: redis.zrange(self._db.key("undelivered"), 0, count - 1))
        return [SessionKey(session.decode(errors="replace")) for session in found if isinstance(session, bytes)]

    async def rotate_epochs(self, sessions: Sequence[SessionKey]) -> None:
        await self._db.run(_rotate_epochs(sessions=sessions, attempt_id=new_attempt_id()))


def _event(session: SessionKey, data: bytes) -> JsonObject:
    """An event that cannot be read keeps its place, so that the feed has no gap."""
    with suppress(ValueError, RecursionError):
        if isinstance(event := jsonio.loads(data), dict):
            return event
    report(f"reading the feed of session {session}", StoredDataDamaged("an event in Redis cannot be read"))
    return {"type": "unreadable"}
