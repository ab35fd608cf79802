"""Delivering one agent's feeds. Each sink follows each session from its own cursor, so none holds up another."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from turnpike_core.errors import StoreUnavailable
from turnpike_core.store import Store
from turnpike_core.store.effects import FEEDS, FeedName, Growth
from turnpike_core.store.feeds import Cursor, Page, Source
from turnpike_core.store.keys import SessionKey, agent_of
from turnpike_core.tasks import Background, race, within
from turnpike_relay.engine import Disconnected, Link

CATCH_UP_SECONDS = 0.25
_SAVE_SECONDS = 0.25
_SCAN_SECONDS = 2
_LINGER_SECONDS = 2
_PAST_THE_END = 2**45  # still a whole number after a trip through Lua


class Sink(Protocol):
    name: str

    def wants(self, session: SessionKey, feed: FeedName) -> bool:
        """If not, its cursor moves on without the events being read."""

    async def deliver(self, source: Source, page: Page) -> None:
        """Offer the page's events, in order. Only a lost connection is an error."""


class Delivery:
    def __init__(self, store: Store, link: Link, agent: str, sinks: Sequence[Sink]) -> None:
        self.running = False
        self._store, self._link, self._agent, self._sinks = store, link, agent, sinks
        self._followers: dict[tuple[SessionKey, str], _Follower] = {}
        self._unsaved: dict[SessionKey, dict[tuple[str, FeedName], Cursor]] = {}
        self._tasks = Background()
        self._scan_now = asyncio.Event()

    async def run(self) -> Any:
        self.running = True
        try:
            await race(self._keep_saving(), self._keep_scanning())
        finally:
            self.running = False
            await self._tasks.cancel()

    def hear(self, growth: Growth) -> None:
        for sink in self._sinks if self.running else ():
            if sink.wants(growth.session, growth.feed):
                self._follower(growth.session, sink).hear(growth)
            else:
                self.advance(growth.session, Cursor(sink.name, growth.feed, growth.epoch, growth.first + growth.count))

    def scan_now(self) -> None:
        self._scan_now.set()

    async def catch_up(self, session: SessionKey) -> None:
        """Give the sinks a moment, so that a caller mostly has its turn's events before its reply."""
        if not self.running:
            await asyncio.sleep(CATCH_UP_SECONDS)  # another relay is delivering them
            return
        give_up = time.monotonic() + CATCH_UP_SECONDS
        for sink in self._sinks:
            if (follower := self._followers.get((session, sink.name))) and not follower.caught_up.is_set():
                await within(give_up - time.monotonic(), follower.caught_up)

    def advance(self, session: SessionKey, cursor: Cursor) -> None:
        cursors = self._unsaved.setdefault(session, {})
        last = cursors.get((cursor.sink, cursor.feed))
        if last is None or last.epoch != cursor.epoch or last.next < cursor.next:
            cursors[cursor.sink, cursor.feed] = cursor

    def unsaved(self, session: SessionKey, sink: str, feed: FeedName) -> Cursor | None:
        return self._unsaved.get(session, {}).get((sink, feed))

    async def save(self) -> None:
        moved = {session: list(cursors.values()) for session, cursors in self._unsaved.items()}
        if not moved:
            return
        await self._link.barrier()  # a void call counts as offered only once the engine has read it
        sessions = list(moved)
        for at in range(0, len(sessions), 200):
            batch = {session: moved[session] for session in sessions[at : at + 200]}
            await self._store.feeds.save_cursors(batch, [sink.name for sink in self._sinks])
        for session, saved in moved.items():
            if list(self._unsaved.get(session, {}).values()) == saved:
                self._unsaved.pop(session, None)

    async def _keep_saving(self) -> Any:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(StoreUnavailable):
                await self.save()

    async def _keep_scanning(self) -> Any:
        """Finds the events whose news was lost, or came while no relay was delivering."""
        while True:
            self._scan_now.clear()
            with suppress(StoreUnavailable):
                for session in await self._store.feeds.undelivered():
                    if agent_of(session) == self._agent and session not in self._unsaved:
                        self._unsaved[session] = {}  # so that it leaves the set even if it has nothing left
                        for sink in self._sinks:
                            self._follower(session, sink).look_again()
            await within(_SCAN_SECONDS, self._scan_now)

    def _follower(self, session: SessionKey, sink: Sink) -> "_Follower":
        if (follower := self._followers.get((session, sink.name))) is None:
            follower = self._followers[session, sink.name] = _Follower(self, self._store, session, sink)
            self._tasks.start(
                f"delivering the feeds of {session} to {sink.name}", self._follow(follower, (session, sink.name))
            )
        return follower

    async def _follow(self, follower: "_Follower", key: tuple[SessionKey, str]) -> None:
        try:
            await follower.run()
        except (StoreUnavailable, Disconnected):
            return  # the scan finds the session again
        finally:
            del self._followers[key]
            follower.caught_up.set()


class _Follower:
    """One sink in one session's feeds. It takes events from the news while they follow on, and else from Redis."""

    def __init__(self, delivery: Delivery, store: Store, session: SessionKey, sink: Sink) -> None:
        self.caught_up = asyncio.Event()
        self._delivery, self._store, self._session, self._sink = delivery, store, session, sink
        self._source: Source | None = None
        self._cursors = {feed: cursor for feed in FEEDS if (cursor := delivery.unsaved(session, sink.name, feed))}
        self._heard: deque[Growth] = deque(maxlen=64)  # what falls out leaves a gap, which is read from Redis
        self._behind = True
        self._woken = asyncio.Event()

    def hear(self, growth: Growth) -> None:
        self._behind |= len(self._heard) == self._heard.maxlen
        self._heard.append(growth)
        self._wake()

    def look_again(self) -> None:
        self._behind = True
        self._wake()

    def _wake(self) -> None:
        self.caught_up.clear()
        self._woken.set()

    async def run(self) -> None:
        while True:
            self._woken.clear()
            if self._behind:
                await self._read()
            elif self._heard:
                await self._take(self._heard.popleft())
            else:
                self.caught_up.set()
                if not await within(_LINGER_SECONDS, self._woken):
                    return

    async def _take(self, growth: Growth) -> None:
        cursor = self._cursors.get(growth.feed)
        at = cursor.next if cursor and cursor.epoch == growth.epoch else -1
        if at == growth.first and growth.events is not None and self._source:
            await self._deliver(self._source, Page(growth.feed, growth.epoch, at, growth.events, at + growth.count))
        elif at < growth.first + growth.count:
            self._behind = True

    async def _read(self) -> None:
        self._behind = False
        wanted = [feed for feed in FEEDS if self._sink.wants(self._session, feed)]
        for feed in FEEDS:  # while nobody wants a feed, its cursor moves on without us
            ours, latest = self._cursors.get(feed), self._delivery.unsaved(self._session, self._sink.name, feed)
            if latest and (ours is None or (ours.epoch == latest.epoch and ours.next < latest.next)):
                self._cursors[feed] = latest
        known = dict(self._cursors)
        starts = {
            feed: _PAST_THE_END if feed not in wanted else known[feed].next if feed in known else 0 for feed in FEEDS
        }
        reading = await self._store.feeds.read(self._session, starts, sink=self._sink.name)
        self._source = reading.source
        for page in reading.pages if reading.source else ():
            cursor = known.get(page.feed)
            if page.feed not in wanted:
                self._move(page, page.length)
            elif cursor and (cursor.epoch != page.epoch or cursor.next > page.length):
                if cursor.epoch == page.epoch:  # Redis has lost events that we delivered
                    await self._store.feeds.rotate_epochs([self._session])
                self._move(page, 0)
                self._behind = True
            elif reading.source:
                await self._deliver(reading.source, page)
                self._behind |= page.next < page.length
                if page.closings:
                    self._source = None  # the next turn has its own trace

    async def _deliver(self, source: Source, page: Page) -> None:
        if page.events:
            await self._sink.deliver(source, page)
        self._move(page, page.next)

    def _move(self, page: Page, position: int) -> None:
        self._cursors[page.feed] = cursor = Cursor(self._sink.name, page.feed, page.epoch, position)
        self._delivery.advance(self._session, cursor)
