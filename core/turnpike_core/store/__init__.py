"""Redis: the truth about sessions and turns. Each change of state is one script in `lua/`, behind a typed method."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from turnpike_core.config.settings import Settings
from turnpike_core.store.archives import Archives
from turnpike_core.store.bases import Bases
from turnpike_core.store.catalog import Catalog
from turnpike_core.store.clock import Clock
from turnpike_core.store.compression import Compression
from turnpike_core.store.condition import Condition
from turnpike_core.store.database import Database
from turnpike_core.store.feeds import Feeds
from turnpike_core.store.fleet import Fleet
from turnpike_core.store.garbage import Garbage
from turnpike_core.store.history import History
from turnpike_core.store.inbox import Inboxes
from turnpike_core.store.inputs import Inputs
from turnpike_core.store.leases import Leases
from turnpike_core.store.ledger import Ledger
from turnpike_core.store.retention import Retention
from turnpike_core.store.sessions import Sessions
from turnpike_core.store.sizes import Sizes
from turnpike_core.store.spills import Spills
from turnpike_core.store.sweeps import Sweeps
from turnpike_core.store.transcripts import Transcripts
from turnpike_core.store.turns import Turns
from turnpike_core.store.unmirrored import Unmirrored


class Store:
    def __init__(self, database: Database, settings: Settings) -> None:
        clock = Clock(settings.lease_seconds)
        self.database = database
        self.condition = Condition(database)
        self.retention = Retention(database, settings)
        self.turns = Turns(database, settings)
        self.leases = Leases(database, settings)
        self.ledger = Ledger(database)
        self.inboxes = Inboxes(database, self.leases)
        self.inputs = Inputs(database)
        self.sweeps = Sweeps(database, clock, settings.affinity_seconds)
        self.sessions = Sessions(database, settings)
        self.catalog = Catalog(database)
        self.unmirrored = Unmirrored(database)
        self.transcripts = Transcripts(database)
        self.history = History(database, settings)
        self.bases = Bases(database)
        self.garbage = Garbage(database)
        self.feeds = Feeds(database, settings)
        self.compression = Compression(database)
        self.archives = Archives(database, settings)
        self.spills = Spills(database)
        self.sizes = Sizes(database)
        self.fleet = Fleet(database, settings, clock)

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Self]:
        """Connections are made when they are first needed."""
        database = Database(settings)
        try:
            yield cls(database, settings)
        finally:
            await database.close()

    async def reached(self) -> None:
        """Wait until a service can begin to use Redis."""
        await self.condition.reached()
        await self.retention.protect()
