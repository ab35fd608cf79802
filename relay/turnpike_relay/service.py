"""The relay's life: stand by, lead, keep a connection to the engine, and drain."""

import logging
import uuid
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NoReturn

from turnpike_core.agents import AGENTS
from turnpike_core.blobs import open_blobs
from turnpike_core.broker import Broker, News
from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.workspace import check_source
from turnpike_core.engine import Call, Disconnected, Function, Link
from turnpike_core.engine.budget import LIST_BYTES, LISTS, Budget
from turnpike_core.engine.link import NameTaken
from turnpike_core.errors import ConfigError, InvalidRequest, StoreUnavailable
from turnpike_core.net import web
from turnpike_core.net.urls import without_credentials
from turnpike_core.runtime.boundaries import boundary, report
from turnpike_core.runtime.retries import Backoff
from turnpike_core.runtime.tasks import Shutdown, forever, race, restarting, supervise
from turnpike_core.store import Store
from turnpike_core.store.fleet import Overview
from turnpike_core.store.keys import SessionKey, agent_of
from turnpike_core.store.turns import unknown_pool
from turnpike_core.telemetry import logs, tracing
from turnpike_relay import metrics
from turnpike_relay.agent_service import AgentService
from turnpike_relay.gate import serve_gate
from turnpike_relay.iii_context import IiiContext
from turnpike_relay.leadership import Leadership
from turnpike_relay.live_config import LiveConfig
from turnpike_relay.ownership import Ownership
from turnpike_relay.parts import Parts
from turnpike_relay.schemas import schema
from turnpike_relay.sinks.bindings import feed_triggers
from turnpike_relay.sweeper import Sweeper
from turnpike_relay.waiting import Waiting

log = logging.getLogger(__name__)


async def serve(configuration: Configuration, shutdown: Shutdown) -> None:
    settings = configuration.settings
    name = settings.process_name
    logs.name_process("relay", name)
    with tracing.exporting(settings, "relay"):
        async with Store.open(settings) as store, Broker.open(settings) as broker:
            leadership = Leadership(settings, store, broker, name)
            blobs = open_blobs(settings, broker.client)
            parts = Parts(settings, store, broker, blobs, leadership, Waiting(store), Budget.of(settings))
            relay = Relay(parts, configuration, shutdown)
            async with web.serving(
                settings, {"/readyz": relay.readiness, "/load": relay.load, "/metrics": relay.metrics}
            ):
                await supervise(relay=relay.run(), deadline=shutdown.after(settings.drain_seconds, hurried=2))


class Relay:
    def __init__(self, parts: Parts, configuration: Configuration, shutdown: Shutdown) -> None:
        self._parts, self._shutdown = parts, shutdown
        self._settings = settings = parts.settings
        self._live = LiveConfig(
            parts.store, "live", settings.prefix, "Turnpike", configuration.live, self._check_live, self._caveat
        )
        self._configs = {
            agent: LiveConfig(
                parts.store,
                agent,
                settings.config_ids.get(agent, AGENTS[agent].contract.worker),
                AGENTS[agent].contract.title,
                configuration.agent(agent),
            )
            for agent in settings.agents
        }
        self._triggers = {agent: feed_triggers(agent, settings.max_bindings) for agent in settings.agents}
        self._services: dict[str, AgentService] = {}
        self._ownership: Ownership | None = None
        self._engine_problem = "joining the engine"
        try:
            self._check_live(configuration.live)
        except InvalidRequest as error:
            raise ConfigError(f"the configuration file is wrong: {error}") from None

    async def run(self) -> None:
        parts = self._parts
        await race(self._reach_servers(), self._shutdown.asked.wait())
        if self._shutdown.asked.is_set():
            return
        await parts.broker.hear_news(self._hear)
        parts.broker.on_reconnect.append(self._missed_news)
        await supervise(
            terms=self._terms(),
            leadership=restarting(parts.leadership.keep),
            held_calls=restarting(parts.waiting.poll),
            nats=parts.broker.failure(),
        )

    async def _reach_servers(self) -> None:
        await self._parts.store.database.reached()
        await self._parts.broker.reached()

    async def _terms(self) -> None:
        leadership = self._parts.leadership
        while not self._shutdown.asked.is_set():
            await race(leadership.won.wait(), self._shutdown.asked.wait())
            if leadership.won.is_set() and not self._shutdown.asked.is_set():
                await supervise(engine=self._stay_connected(), sweeping=self._sweep())
        if leadership.won.is_set():
            await leadership.give_way()

    async def _sweep(self) -> None:
        """With or without an engine. It ends the term when another relay leads, unless this one is draining."""
        with suppress(StoreUnavailable):
            await self._live.recall()
        sweeper = Sweeper(self._parts, lambda: self._live.value, self._expire)
        await supervise(sweeper=restarting(sweeper.run), deposed=self._parts.leadership.lost.wait())
        if self._shutdown.asked.is_set():
            await forever()

    async def _stay_connected(self) -> None:
        settings, leadership = self._settings, self._parts.leadership
        unique_name = f"{settings.worker_name or 'turnpike'}-{uuid.uuid4().hex[:8]}"
        name = settings.worker_name or unique_name
        after_outage, after_fault = Backoff(0.25, 0.25), Backoff(1, 1)
        while not self._shutdown.asked.is_set():
            try:
                # Asked afresh: a relay that was frozen must not take the ids back from its successor.
                if not (standing := await leadership.confirm()).leading:
                    return
                evict = standing.connection.get_secret_value() if standing.connection else None
                async with Link.open(settings, name, evict, self._parts.budget) as link:
                    await leadership.confirm(link.identity)
                    await supervise(serving=self._serve(link), connection=link.failure())
            except NameTaken:
                name = unique_name  # most likely by the relay that is handing over to us
            except (Disconnected, StoreUnavailable) as error:
                problem = f"waiting for the engine at {without_credentials(settings.engine_url)}: {error}"
                if isinstance(error, Disconnected) and problem != self._engine_problem:
                    log.warning(problem)
                    self._engine_problem = problem
                await after_outage.pause()
            except Exception as error:  # it costs the connection, whose callers repeat their calls on the next
                report("serving on the engine", error)
                await after_fault.pause()
            finally:
                self._services, self._ownership = {}, None

    async def _serve(self, link: Link) -> None:
        """Serve on one connection until the relay has drained."""
        if "observe.v2" in link.features:
            log.warning(
                "this engine is 0.26 or later and has no trigger types: events reach streams and events::list only"
            )
        self._engine_problem = "joining the engine"
        await self._live.load(link)
        context, self._ownership = IiiContext(link, self._settings), Ownership(link, self._settings)
        self._services = {
            agent: AgentService(
                self._parts, link, AGENTS[agent].contract, config, self._live, self._triggers[agent], context
            )
            for agent, config in self._configs.items()
        }
        await supervise(
            duties=self._duties(link, self._ownership),
            iii_context=restarting(context.keep),
            draining=self._drain(link, self._ownership),
        )

    async def _duties(self, link: Link, ownership: Ownership) -> NoReturn:
        await supervise(
            **{agent: service.run(ownership) for agent, service in self._services.items()},
            own_functions=self._serve_own_functions(link, ownership),
            gate=serve_gate(link, self._parts.store, self._parts.broker),
            deposed=self._parts.leadership.lost.wait(),
        )
        await self._save_cursors()
        await forever()

    async def _drain(self, link: Link, ownership: Ownership) -> None:
        await self._shutdown.asked.wait()
        log.info("draining: handing over, and answering %d held calls", len(self._parts.waiting))
        await ownership.withdraw()
        await self._save_cursors()
        await self._parts.leadership.give_way()
        seconds = self._settings.drain_seconds
        await race(link.answered(), self._shutdown.after(seconds - min(2, seconds / 2)))
        self._parts.waiting.abandon()
        await link.answered()
        await self._save_cursors()

    async def _save_cursors(self) -> None:
        for service in self._services.values():
            with suppress(StoreUnavailable):
                await service.delivery.save()

    async def _serve_own_functions(self, link: Link, ownership: Ownership) -> NoReturn:
        async def fleet(call: Call) -> Any:
            await call.ticket.need(LIST_BYTES)
            return (await self._parts.store.fleet.overview(turns=1000)).model_dump()

        async def reload(call: Call) -> None:
            call.hold()
            await self._live.refresh(link)

        functions = [
            Function(
                "turnpike::fleet", "Pools, handlers and running turns.", fleet, None, schema(Overview), lane=LISTS
            ),
            Function(
                "turnpike::on-config-change", "Read the live settings again.", reload, metadata={"internal": True}
            ),
        ]
        await ownership.take("turnpike", functions)
        await self._live.follow(link, "turnpike::on-config-change")

    def _check_live(self, live: LiveSettings) -> None:
        for route in live.routes:
            if route.workspace:
                check_source(route.workspace, self._settings)
        for contract in (entry.contract for entry in AGENTS.values()):
            contract.check(contract.request_model(), contract.config_model(), live)

    def _caveat(self, live: LiveSettings) -> str:
        return "; ".join(filter(None, (AGENTS[name].contract.live_caveat(live) for name in self._settings.agents)))

    def _hear(self, news: News) -> None:
        for growth in news.feeds:
            with boundary("hearing of new events"):
                if service := self._services.get(agent_of(growth.session)):
                    service.delivery.hear(growth)
        self._parts.waiting.ring(news.settled)

    def _missed_news(self) -> None:
        for service in self._services.values():
            service.delivery.scan_now()
        self._parts.waiting.poll_now()

    async def _expire(self, session: SessionKey) -> None:
        if service := self._services.get(agent_of(session)):
            with suppress(Disconnected):
                await service.remove(session, expire=True)
        elif await self._parts.store.sessions.remove(session, expire=True):
            await self._parts.broker.announce_removal(session)

    def _problems(self) -> list[str]:
        parts = self._parts
        if self._shutdown.asked.is_set():
            return ["draining"]
        if servers := [problem for problem in (parts.leadership.problem, parts.broker.problem) if problem]:
            return servers
        if parts.leadership.lost.is_set():
            return []
        if self._ownership is None:
            return [self._engine_problem]
        # An agent whose ids a stock worker still owns does not keep the other from serving.
        missing = [agent for agent, service in self._services.items() if not service.serving.is_set()]
        if len(missing) < len(self._services) and all(agent in self._ownership.blocked for agent in missing):
            return []
        return [self._ownership.blocked.get(agent, f"registering {agent}::*") for agent in missing]

    async def readiness(self, query: dict[str, str]) -> web.Response:
        return web.readiness_response(self._problems())

    async def load(self, query: dict[str, str]) -> web.Response:
        overview, pool = await self._parts.store.fleet.overview(patience=0), query.get("pool")
        known = ["default", *(found.name for found in overview.pools), *self._live.value.pools]
        if pool is not None and pool not in known:
            return web.json_response({"error": str(unknown_pool(pool, known))}, HTTPStatus.NOT_FOUND)
        return web.json_response(metrics.load(overview, pool))

    async def metrics(self, query: dict[str, str]) -> web.Response:
        parts = self._parts
        active = parts.leadership.won.is_set()
        serving = any(service.serving.is_set() for service in self._services.values())
        found = metrics.relay_metrics(active=active, serving=serving, held_calls=len(parts.waiting))
        found += [metrics.readiness(self._problems()), *metrics.budget_metrics(parts.budget)]
        if active:
            with suppress(StoreUnavailable):
                overview = await parts.store.fleet.overview(patience=0)
                found += metrics.fleet_metrics(overview, await parts.store.fleet.counts())
        return web.metrics_response(found)
