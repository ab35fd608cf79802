"""The relay's life cycle: stand by, lead, keep a connection to the engine, and drain."""

import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from itertools import product

from pydantic import SecretStr

from turnpike_core.agents import AGENTS
from turnpike_core.archive import Waker
from turnpike_core.blobs import open_blobs
from turnpike_core.broker import Broker, News
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.workspace import check_source
from turnpike_core.engine import Disconnected, Link
from turnpike_core.engine.budget import Budget
from turnpike_core.engine.link import NameTaken
from turnpike_core.errors import ConfigError, InvalidRequest, StoreUnavailable
from turnpike_core.net import web
from turnpike_core.net.urls import without_credentials
from turnpike_core.probes import Probes
from turnpike_core.runtime.boundaries import boundary, report
from turnpike_core.runtime.retries import Backoff
from turnpike_core.runtime.tasks import Shutdown, forever, race, restarting, supervise
from turnpike_core.snapshots.cache import PackCache
from turnpike_core.store import Store
from turnpike_core.store.fleet import Overview
from turnpike_core.store.keys import SessionKey, agent_of
from turnpike_core.store.missing import unknown_pool
from turnpike_core.telemetry import logs, tracing
from turnpike_relay import metrics
from turnpike_relay.agent_service import AgentService, ServedAgent
from turnpike_relay.archivist import Archivist
from turnpike_relay.bus_service import BusService
from turnpike_relay.gate import Policy
from turnpike_relay.leadership import Leadership
from turnpike_relay.live_config import LiveConfig
from turnpike_relay.pack_sweeper import sweep_packs
from turnpike_relay.resources import Resources
from turnpike_relay.sweeper import Sweeper
from turnpike_relay.trash import Trash
from turnpike_relay.waiters import Waiters

log = logging.getLogger(__name__)

_JOINING = "joining the engine"
_WAKING_SECONDS = 20  # Callers give up after 30 s, unless told otherwise.


async def serve(configuration: Configuration, shutdown: Shutdown) -> None:
    settings = configuration.settings
    name = settings.process_name
    logs.name_process("relay", name)
    with tracing.exporting(settings, "relay"):
        async with _open_resources(settings, name) as resources:
            relay = Relay(resources, configuration, shutdown)
            pages = {"/readyz": relay.readiness, "/load": relay.load, "/metrics": relay.metrics}
            async with resources.packs as packs, web.serving(settings, pages):
                await supervise(
                    relay=relay.run(),
                    packs=restarting(lambda: sweep_packs(packs.layers, resources.store)),
                    deadline=shutdown.after(settings.drain_seconds, hurried=2),
                )


@asynccontextmanager
async def _open_resources(settings: Settings, name: str) -> AsyncIterator[Resources]:
    async with Store.open(settings) as store, Broker.open(settings) as broker:
        leadership, budget = Leadership(settings, store, broker, name), Budget.of(settings)
        blobs = open_blobs(settings, broker.client)
        async with Waker.open(store.archives, blobs, patience=_WAKING_SECONDS) as waker:
            store.database.wake = waker.wake
            trash, archivist = Trash(store.garbage, blobs), Archivist(settings, store, blobs, waker, budget)
            packs = PackCache(blobs, settings.max_relay_cache_bytes)
            yield Resources(settings, store, broker, blobs, leadership, Waiters(store), budget, trash, packs, archivist)


class Relay:
    """A relay is in one of four states.

    Starting: it waits for Redis and NATS.
    Standing by: another relay has the leader's lease, and this relay has no connection to the engine.
    Active: it has the lease. It sweeps, and serves on the engine, connecting again whenever the connection is lost.
        It stands by again once another relay is known to lead.
    Draining: a signal has come. An active relay gives up its function ids and the lease, answers the calls that it
        holds, and exits. A relay in any other state exits at once.
    """

    def __init__(self, resources: Resources, configuration: Configuration, shutdown: Shutdown) -> None:
        self._resources, self._shutdown, self._settings = resources, shutdown, resources.settings
        self._store, self._broker = resources.store, resources.broker
        self._leadership, self._waiters = resources.leadership, resources.waiters
        self._agents = {name: ServedAgent(name, configuration, self._store) for name in self._settings.agents}
        self._live = LiveConfig(
            self._store, "live", self._settings.prefix, "Turnpike", configuration.live, self._check_live, self._caveat
        )
        self._probes = Probes(self._settings, self._broker, resources.blobs)
        self._policy = Policy(self._store, self._settings)
        self._bus: BusService | None = None
        self._engine_problem = _JOINING
        try:
            self._check_live(configuration.live)
        except InvalidRequest as error:
            raise ConfigError(f"the configuration file is wrong: {error}") from None

    @property
    def _draining(self) -> bool:
        return self._shutdown.asked.is_set()

    @property
    def _services(self) -> dict[str, AgentService]:
        return self._bus.agents if self._bus else {}

    async def run(self) -> None:
        await race(self._start(), self._shutdown.asked.wait())
        if self._draining:
            return
        await self._broker.hear_news(self._hear)
        self._broker.on_reconnect.append(self._missed_news)
        await supervise(
            life_cycle=self._life_cycle(),
            leadership=restarting(self._leadership.run),
            redis=restarting(self._store.condition.watch),
            held_calls=restarting(self._waiters.poll),
            probes=self._probes.run(),
            nats=self._broker.failure(),
        )

    async def _start(self) -> None:
        await self._store.reached()
        await self._broker.reached()

    async def _life_cycle(self) -> None:
        while not self._draining:
            if self._leadership.won.is_set():
                await self._lead()
            else:
                await self._stand_by()
        if self._leadership.won.is_set():
            await self._leadership.give_way()

    async def _stand_by(self) -> None:
        await race(self._leadership.won.wait(), self._shutdown.asked.wait())

    async def _lead(self) -> None:
        """Return when the relay has drained, or has been deposed."""
        await supervise(engine=self._stay_connected(), sweeping=self._sweep_until_deposed())

    async def _sweep_until_deposed(self) -> None:
        """Sweeping needs no engine, so it goes on between connections."""
        with suppress(StoreUnavailable):
            await self._live.recall()
        sweeper = Sweeper(self._resources, lambda: self._live.value, self._expire)
        await supervise(sweeper=restarting(sweeper.run), deposed=self._leadership.lost.wait())
        if self._draining:
            await forever()  # A draining relay has asked to be deposed, and still has calls to answer.

    async def _stay_connected(self) -> None:
        settings = self._settings
        unique_name = f"{settings.worker_name or 'turnpike'}-{uuid.uuid4().hex[:8]}"
        name = settings.worker_name or unique_name
        after_outage, after_fault = Backoff(0.25, 0.25), Backoff(1, 1)
        while not self._draining:
            try:
                # Redis is asked each time, since a relay that was frozen must not take the ids from its successor.
                if not (standing := await self._leadership.confirm()).leading:
                    return
                await self._serve_connection(name, standing.connection)
            except NameTaken:
                name = unique_name  # The name's holder is most likely the relay that is handing over to this one.
            except (Disconnected, StoreUnavailable) as error:
                problem = f"waiting for the engine at {without_credentials(settings.engine_url)}: {error}"
                if isinstance(error, Disconnected) and problem != self._engine_problem:
                    log.warning(problem)
                    self._engine_problem = problem
                await after_outage.pause()
            except Exception as error:  # A fault costs only the connection, and callers repeat their calls on the next.
                report("serving on the engine", error)
                await after_fault.pause()
            finally:
                self._bus = None

    async def _serve_connection(self, name: str, predecessor: SecretStr | None) -> None:
        """Return when the relay has drained, and raise `Disconnected` if the connection ends first."""
        evict = predecessor.get_secret_value() if predecessor else None
        async with Link.open(self._settings, name, evict, self._resources.budget) as link:
            await self._leadership.confirm(link.identity)
            await supervise(bus=self._serve(link), connection=link.failure())

    async def _serve(self, link: Link) -> None:
        self._engine_problem = _JOINING
        await self._live.load(link)
        self._bus = BusService(self._resources, link, self._live, self._agents, self._policy)
        await self._bus.run(self._shutdown)

    def _check_live(self, live: LiveSettings) -> None:
        for route in live.routes:
            if route.workspace:
                check_source(route.workspace, self._settings)
        for contract in (entry.contract for entry in AGENTS.values()):
            contract.check(contract.request_model(), contract.config_model(), live)

    def _caveat(self, live: LiveSettings) -> str:
        return "; ".join(filter(None, (agent.contract.live_caveat(live) for agent in self._agents.values())))

    def _hear(self, news: News) -> None:
        for growth in news.feeds:
            with boundary("hearing of new events"):
                if service := self._services.get(agent_of(growth.session)):
                    service.delivery.hear(growth)
        self._waiters.wake(news.settled)

    def _missed_news(self) -> None:
        for service in self._services.values():
            service.delivery.scan_now()
        self._waiters.poll_now()

    async def _expire(self, session: SessionKey) -> None:
        if service := self._services.get(agent_of(session)):
            with suppress(Disconnected):
                await service.remove(session, expire=True)
        elif await self._store.sessions.remove(session, expire=True):
            await self._broker.announce_removal(session)

    def _problems(self) -> list[str]:
        if self._draining:
            return ["draining"]
        servers = self._probes.problems
        if redis := self._leadership.problem or self._store.condition.problem:
            return [redis, *servers]
        if self._leadership.lost.is_set() or not self._broker.client.is_connected:
            return servers
        return servers + (self._bus.problems() if self._bus else [self._engine_problem])

    def _pools(self, overview: Overview) -> list[str]:
        return ["default", *(found.name for found in overview.pools), *self._live.value.pools]

    async def readiness(self, query: dict[str, str]) -> web.Response:
        warnings = self._probes.warnings + (self._bus.warnings() if self._bus else [])
        return web.readiness_response(self._problems(), warnings)

    async def load(self, query: dict[str, str]) -> web.Response:
        overview, pool = await self._store.fleet.overview(patience=0), query.get("pool")
        if pool is not None and pool not in (known := self._pools(overview)):
            return web.json_response({"error": str(unknown_pool(pool, known))}, HTTPStatus.NOT_FOUND)
        return web.json_response(metrics.load(overview, pool))

    async def metrics(self, query: dict[str, str]) -> web.Response:
        active = self._leadership.won.is_set()
        serving = any(service.serving.is_set() for service in self._services.values())
        found = metrics.relay_metrics(active=active, serving=serving, held_calls=len(self._waiters))
        found += [metrics.readiness(self._problems()), *metrics.budget_metrics(self._resources.budget)]
        found += metrics.cache_metrics(self._resources.packs)
        found.append(metrics.archive_failures(self._resources.archivist.failures))
        if active:
            with suppress(StoreUnavailable):
                overview = await self._store.fleet.overview(patience=0, accounts=True)
                queues = product(self._agents, self._pools(overview))
                found += metrics.fleet_metrics(overview, await self._store.fleet.counts(), queues)
                found += metrics.archive_metrics(await self._store.archives.totals())
        return web.metrics_response(found)
