"""Which relay is the active one. The engine's rules differ by version, so a lease in Redis decides."""

import asyncio
import logging
import time
import uuid
from contextlib import suppress
from typing import NoReturn

from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.errors import StoreUnavailable
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.tasks import within
from turnpike_core.store import Store
from turnpike_core.store.fleet import Standing

log = logging.getLogger(__name__)


class Leadership:
    def __init__(self, settings: Settings, store: Store, broker: Broker, name: str) -> None:
        self.won = asyncio.Event()
        """Set while this relay is known to lead."""
        self.lost = asyncio.Event()
        """Set while another relay is known to lead. Losing Redis does not set it."""
        self.problem: str | None = None
        self._store, self._broker, self._name = store, broker, name
        self._id = uuid.uuid4().hex
        self._lease = settings.lease_seconds
        self._yielding = False
        self._nudged = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()
        self._started = self._contact_since = self._last_contact = time.monotonic()

    @property
    def steady(self) -> bool:
        """Whether Redis has answered for one whole lease, so that every live process has had time to renew its own."""
        now = time.monotonic()
        return now - self._contact_since >= self._lease and now - self._last_contact < self._lease / 2

    async def run(self) -> NoReturn:
        """Renew the lease while this relay leads, and try for it while another does."""
        await self._broker.hear_leadership(self._nudged.set)
        self._started = self._contact_since = self._last_contact = time.monotonic()
        while True:
            self._nudged.clear()
            with boundary("renewing the leadership"), suppress(StoreUnavailable):
                await self.confirm()
            await within(min(0.5, self._lease / 8), self._nudged)

    async def confirm(self, connection: str | None = None) -> Standing:
        """Take the lease if it is free, or renew it. `connection` is stored with it, for a successor to evict."""
        async with self._one_at_a_time:
            never_broken = (
                self._contact_since == self._started and time.monotonic() - self._last_contact < self._lease / 2
            )
            try:
                standing = await self._store.fleet.lead(
                    self._id,
                    self._name,
                    may_depose=self.steady or never_broken,
                    yielding=self._yielding,
                    connection=connection,
                )
            except StoreUnavailable as error:
                known, self.problem = self.problem, self._store.database.problem(error)
                if not known:
                    log.warning(self.problem)
                self._contact_since = time.monotonic()
                raise
            if self.problem or time.monotonic() - self._last_contact >= self._lease / 2:
                self._contact_since = time.monotonic()
            self.problem, self._last_contact = None, time.monotonic()
            await self._note(standing)
            return standing

    async def give_way(self) -> None:
        """Let any other relay take over at once. Until another relay does, this relay still leads."""
        self._yielding = True
        with suppress(StoreUnavailable):
            await self.confirm()
        await self._broker.announce_leadership()

    async def _note(self, standing: Standing) -> None:
        if standing.leading and not self.won.is_set():
            log.info("this relay is now the active one")
            self.lost.clear()
            self.won.set()
            await self._broker.announce_leadership()
        elif not standing.leading and not self.lost.is_set():
            log.info("standing by, while %s is the active relay", standing.leader)
            self.won.clear()
            self.lost.set()
