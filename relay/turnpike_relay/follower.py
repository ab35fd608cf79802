"""Delivering one session's feeds to one sink."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from turnpike_core.engine import Disconnected
from turnpike_core.engine.budget import Budget, parsed_bytes, reading_bytes
from turnpike_core.errors import StoreUnavailable
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.room import Room
from turnpike_core.runtime.tasks import within
from turnpike_core.store import Store
from turnpike_core.store.effects import FEEDS, FeedName, Growth
from turnpike_core.store.feeds import PAGE_EVENTS, Cursor, NeedsRoom, Page, Reading, Source
from turnpike_core.store.keys import SessionKey
from turnpike_core.values import jsonio
from turnpike_core.values.units import KiB, MiB

_LINGER_SECONDS = 2
_PAST_THE_END = 2**45  # This is still a whole number after a trip through Lua.
_PAGES_BYTES = 16 * MiB
_SMALL_PAGES_BYTES = 256 * KiB  # Pages below this size are not worth measuring.
_SMALL_READ_BYTES = 40 * KiB  # A read of this size makes such pages.
_READS_AT_ONCE = 16
_MAX_HEARD = 256  # Each piece of news holds at most one NATS message's events.
_MAX_LINGERING = 2000
_MAX_KEPT_IDS = 2000
_EVENTS_AFTER_PAUSE = 32  # A sink that has just paused is likely to take only a few.


class Pause(NamedTuple):
    """A sink has had the events before `position`, and takes no more of this session's until `wait` returns."""

    position: int
    wait: Callable[[], Awaitable[object]]


class Sink(Protocol):
    name: str

    def wants(self, session: SessionKey, feed: FeedName, may_be_child: bool = True) -> bool:
        """If the sink does not want a feed, its cursor moves on without the events being read."""

    async def deliver(self, source: Source, page: Page) -> Pause | None:
        """Offer the page's events, in order. Only a lost connection is an error.

        The page takes up room that all sessions share, so a sink never waits here for one session's consumer.
        """


class Cursors(Protocol):
    def advance(self, session: SessionKey, cursor: Cursor) -> None: ...

    def unsaved(self, session: SessionKey, sink: str, feed: FeedName) -> Cursor | None: ...


@dataclass
class Outlet:
    """A sink with its followers and the memory that they may fill, so that a slow sink takes none from another."""

    sink: Sink
    followers: "dict[SessionKey, Follower]" = field(default_factory=dict)
    pages: Room = field(default_factory=lambda: Room(_PAGES_BYTES))
    reads: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_READS_AT_ONCE))
    heard: int = 0
    """How many pieces of news the followers hold."""
    paused: int = 0
    """How many followers wait for a consumer. They hold no events, and `max_bindings` bounds their number."""


class Follower:
    """A follower takes events from NATS's news while they have no gap, and otherwise reads them from Redis."""

    def __init__(self, cursors: Cursors, store: Store, budget: Budget, session: SessionKey, outlet: Outlet) -> None:
        self.caught_up = asyncio.Event()
        self._positions, self._store, self._budget, self._session = cursors, store, budget, session
        self._outlet, self._sink = outlet, outlet.sink
        self._source: Source | None = None
        self._cursors = {feed: cursor for feed in FEEDS if (cursor := cursors.unsaved(session, self._sink.name, feed))}
        self._heard: deque[Growth] = deque()
        self._behind = True
        self._pause: Pause | None = None
        self._page_events = PAGE_EVENTS
        self._woken = asyncio.Event()

    def hear(self, growth: Growth) -> None:
        if not self._pause and self._outlet.heard < _MAX_HEARD and len(self._heard) < _MAX_HEARD // 4:
            self._outlet.heard += 1
            self._heard.append(growth)
            self._wake()
        else:
            self.look_again()

    def look_again(self) -> None:
        self._behind = True
        self._wake()

    def _wake(self) -> None:
        self.caught_up.clear()
        self._woken.set()

    async def run(self) -> None:
        try:
            while await self._step():
                pass
        finally:
            self._outlet.heard -= len(self._heard)

    async def _step(self) -> bool:
        self._woken.clear()
        if self._pause:
            await self._sit_out(self._pause)
        elif self._behind:
            await self._catch_up()
        elif self._heard:
            await self._take(self._heard[0])
            self._heard.popleft()
            self._outlet.heard -= 1
        else:
            self.caught_up.set()
            return len(self._outlet.followers) <= _MAX_LINGERING and await within(_LINGER_SECONDS, self._woken)
        return True

    async def _sit_out(self, pause: Pause) -> None:
        self._outlet.heard -= len(self._heard)
        self._heard.clear()
        self._outlet.paused += 1
        try:
            await pause.wait()
        finally:
            self._outlet.paused -= 1
        self._pause, self._behind, self._page_events = None, True, _EVENTS_AFTER_PAUSE

    async def _take(self, growth: Growth) -> None:
        cursor = self._cursors.get(growth.feed)
        at = cursor.next if cursor and cursor.epoch == growth.epoch else -1
        if at == growth.first and growth.events is not None and self._source:
            end = at + growth.count
            stamps = dict.fromkeys(range(at, end), growth.stamp) if growth.stamp else {}
            await self._deliver(self._source, Page(growth.feed, growth.epoch, at, growth.events, end, stamps))
        elif at < growth.first + growth.count:
            self._behind = True

    async def _catch_up(self) -> None:
        try:
            await self._read_and_deliver(_SMALL_READ_BYTES, is_guess=True)
        except NeedsRoom as feeds:
            await self._read_and_deliver(feeds.size, is_guess=False)

    async def _read_and_deliver(self, stored: int, *, is_guess: bool) -> None:
        """Room for a page is taken before it is read, and is held until the sink has had the page."""
        needed = reading_bytes(stored)
        with await self._outlet.pages.take(min(needed, _PAGES_BYTES // 2)) as share:
            async with self._outlet.reads:
                with await self._budget.work(needed):
                    self._behind = False
                    wanted = [feed for feed in FEEDS if self._sink.wants(self._session, feed)]
                    starts, room = self._starts(wanted), stored if is_guess else None
                    reading = await self._store.feeds.read(
                        self._session, starts, sink=self._sink.name, count=self._page_events, room=room
                    )
                    self._page_events = PAGE_EVENTS
                    if is_guess:
                        share.resize(reading_bytes(reading.size))
                    elif needed > _SMALL_PAGES_BYTES:
                        share.resize(_size(reading))
            await self._deliver_reading(reading, wanted)

    def _starts(self, wanted: list[FeedName]) -> dict[FeedName, int]:
        for feed in FEEDS:  # While nobody wants a feed, `Delivery` moves its cursor without the follower.
            ours, latest = self._cursors.get(feed), self._positions.unsaved(self._session, self._sink.name, feed)
            if latest and (ours is None or (ours.epoch == latest.epoch and ours.next < latest.next)):
                self._cursors[feed] = latest
        known = self._cursors
        return {
            feed: _PAST_THE_END if feed not in wanted else known[feed].next if feed in known else 0 for feed in FEEDS
        }

    async def _deliver_reading(self, reading: Reading, wanted: list[FeedName]) -> None:
        self._source = reading.source if _ids_length(reading) <= _MAX_KEPT_IDS else None
        for page in reading.pages if reading.source else ():
            cursor = self._cursors.get(page.feed)
            if page.feed not in wanted:
                self._move(page, page.length)
            elif cursor and (cursor.epoch != page.epoch or cursor.next > page.length):
                if cursor.epoch == page.epoch:  # Redis has lost events that were delivered.
                    await self._store.feeds.rotate_epochs([self._session])
                self._move(page, 0)
                self._behind = True
            elif reading.source:
                await self._deliver(reading.source, page)
                self._behind |= page.next < page.length
                if page.closings:
                    self._source = None  # The next turn has its own trace.

    async def _deliver(self, source: Source, page: Page) -> None:
        pause = await self._offer(source, page) if page.events else None
        self._move(page, pause.position if pause else page.next)
        self._pause = pause or self._pause

    async def _offer(self, source: Source, page: Page) -> Pause | None:
        """If the sink fails on a page, its events are offered singly, so that only the faulty event is lost."""
        try:
            return await self._sink.deliver(source, page)
        except (Disconnected, StoreUnavailable):
            raise
        except Exception as error:
            if len(page.events) == 1:
                report(f"delivering an event of {self._session} to {self._sink.name}", error)
                return None
            for seq, event in enumerate(page.events, page.first):
                if pause := await self._offer(source, replace(page, first=seq, events=[event])):
                    return pause
            return None

    def _move(self, page: Page, position: int) -> None:
        self._cursors[page.feed] = cursor = Cursor(self._sink.name, page.feed, page.epoch, position)
        self._positions.advance(self._session, cursor)


def _ids_length(reading: Reading) -> int:
    return len(source.session_id) + len(source.parent_session_id or "") if (source := reading.source) else 0


def _size(reading: Reading) -> int:
    events = sum(parsed_bytes(jsonio.dumps(event)) for page in reading.pages for event in page.events)
    tasks = sum(len(closing.task or "") for page in reading.pages for closing in page.closings.values())
    return events + tasks + _ids_length(reading)
