"""Delivering one agent's feeds, at-least-once. Each sink has its own cursor in each feed, and holds up no other."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from turnpike_core.engine import Disconnected, Link
from turnpike_core.engine.budget import Budget
from turnpike_core.errors import StoreUnavailable
from turnpike_core.runtime.tasks import Background, restarting, supervise, within
from turnpike_core.store import Store
from turnpike_core.store.effects import FeedName, Growth
from turnpike_core.store.feeds import Cursor
from turnpike_core.store.keys import SessionKey, agent_of
from turnpike_relay.follower import Follower, Outlet, Sink

CATCH_UP_SECONDS = 0.25
MAX_FOLLOWERS = 2500  # This is per sink, without the paused. Further sessions wait in Redis, where the scan finds them.
_SAVE_SECONDS = 0.25
_SCAN_SECONDS = 2


class Delivery:
    def __init__(
        self, store: Store, link: Link, agent: str, sinks: Sequence[Sink], budget: Budget | None = None
    ) -> None:
        self.running = False
        self._store, self._link, self._agent, self._budget = store, link, agent, budget or Budget()
        self._outlets = [Outlet(sink) for sink in sinks]
        self._unsaved: dict[SessionKey, dict[tuple[str, FeedName], Cursor]] = {}
        self._tasks = Background()
        self._scan_now = asyncio.Event()

    async def run(self) -> None:
        self.running = True
        try:
            await supervise(saving_cursors=restarting(self._save_often), scanning=restarting(self._scan_often))
        finally:
            self.running = False
            await self._tasks.cancel()

    def hear(self, growth: Growth) -> None:
        for outlet in self._outlets if self.running else ():
            if not outlet.sink.wants(growth.session, growth.feed, growth.may_be_child):
                end = growth.first + growth.count
                self.advance(growth.session, Cursor(outlet.sink.name, growth.feed, growth.epoch, end))
            elif follower := self._follower(growth.session, outlet):
                follower.hear(growth)

    def scan_now(self) -> None:
        self._scan_now.set()

    async def catch_up(self, session: SessionKey) -> None:
        """Give the sinks a moment, so that a caller mostly has its turn's events before its reply."""
        if not self.running:
            await asyncio.sleep(CATCH_UP_SECONDS)  # Another relay is delivering the events.
            return
        give_up = time.monotonic() + CATCH_UP_SECONDS
        for outlet in self._outlets:
            if (follower := outlet.followers.get(session)) and not follower.caught_up.is_set():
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
        await self._link.barrier()  # A void call counts as delivered only once the engine has read it.
        sessions = list(moved)
        for at in range(0, len(sessions), 200):
            batch = {session: moved[session] for session in sessions[at : at + 200]}
            await self._store.feeds.save_cursors(batch, [outlet.sink.name for outlet in self._outlets])
        for session, saved in moved.items():
            if list(self._unsaved.get(session, {}).values()) == saved:
                self._unsaved.pop(session, None)

    async def _save_often(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SAVE_SECONDS)
            with suppress(StoreUnavailable, Disconnected):
                await self.save()

    async def _scan_often(self) -> NoReturn:
        """Find the events whose news was lost, or came while no relay was delivering."""
        while True:
            self._scan_now.clear()
            with suppress(StoreUnavailable):
                for session in await self._store.feeds.undelivered():
                    if agent_of(session) == self._agent and session not in self._unsaved:
                        self._unsaved[session] = {}  # Saving takes the session off the list if nothing is left.
                        for outlet in self._outlets:
                            if follower := self._follower(session, outlet):
                                follower.look_again()
            await within(_SCAN_SECONDS, self._scan_now)

    def _follower(self, session: SessionKey, outlet: Outlet) -> Follower | None:
        if session not in outlet.followers and len(outlet.followers) - outlet.paused < MAX_FOLLOWERS:
            outlet.followers[session] = Follower(self, self._store, self._budget, session, outlet)
            self._tasks.start(f"delivering the feeds of {session} to {outlet.sink.name}", self._follow(session, outlet))
        return outlet.followers.get(session)

    async def _follow(self, session: SessionKey, outlet: Outlet) -> None:
        try:
            await outlet.followers[session].run()
        except (StoreUnavailable, Disconnected):
            return  # The scan finds the session again.
        finally:
            outlet.followers.pop(session).caught_up.set()
