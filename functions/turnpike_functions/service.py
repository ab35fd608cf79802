"""Putting a handler together, and its HTTP port."""

import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from prometheus_client.core import GaugeMetricFamily

from turnpike_core.blobs import open_blobs
from turnpike_core.broker import Broker
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.net import web
from turnpike_core.probes import Probes
from turnpike_core.runtime.tasks import Shutdown, race, restarting, supervise
from turnpike_core.store import Store
from turnpike_core.telemetry import logs, tracing
from turnpike_functions.agents import Drivers
from turnpike_functions.agents.driver import Driver
from turnpike_functions.cache import Cache
from turnpike_functions.environment import remove_own_variables
from turnpike_functions.git_identity import GitIdentity
from turnpike_functions.handler import Handler
from turnpike_functions.health import Health
from turnpike_functions.hosts import choice
from turnpike_functions.hosts.base import Host
from turnpike_functions.hosts.cautions import cautions
from turnpike_functions.turn.run import Machine
from turnpike_functions.warm import WarmPool
from turnpike_functions.workspaces import Workspaces

log = logging.getLogger(__name__)

_HURRIED_SECONDS = 10


async def serve(
    configuration: Configuration,
    shutdown: Shutdown,
    drivers_for: Callable[[Settings], Mapping[str, Driver]] = Drivers,
    open_host: Callable[[Configuration], AbstractAsyncContextManager[Host]] = choice.open_host,
) -> None:
    settings = configuration.settings
    logs.name_process("handler", settings.process_name)
    choice.prepare_process(settings)
    for caution in cautions(settings):
        log.warning("%s", caution)
    async with AsyncExitStack() as stack:
        stack.enter_context(tracing.exporting(settings, "handler"))
        remove_own_variables()
        host = await stack.enter_async_context(open_host(configuration))
        host.guard.cover_children()
        identity = await GitIdentity.offer(settings)
        store = await stack.enter_async_context(Store.open(settings))
        broker = await stack.enter_async_context(Broker.open(settings))
        drivers, warm = drivers_for(settings), WarmPool(settings)
        blobs = open_blobs(settings, broker.client)
        probes, workspaces = Probes(settings, broker, blobs), Workspaces(settings, blobs)
        cache = Cache(settings, store, drivers, workspaces, warm)
        health = Health(configuration, store, {name: drivers[name] for name in settings.agents}, host)
        machine = Machine(cache, workspaces, warm, health)
        handler = Handler(settings, store, broker, probes, host, drivers, machine, shutdown)
        await stack.enter_async_context(web.serving(settings, _routes(settings, store, probes, machine, handler)))

        async def run() -> None:
            await race(_reach_servers(store, broker), shutdown.asked.wait())
            if shutdown.asked.is_set():
                return
            await broker.hear_removals(cache.removed)
            broker.on_reconnect.append(cache.tidy_soon)
            log.info("serving pool %s with %d slots", settings.pool, settings.slots)
            await supervise(
                turns=handler.run(),
                health=restarting(health.run),
                redis=restarting(store.condition.watch),
                probes=probes.run(),
                warm=restarting(warm.run),
                cache=restarting(cache.run),
                identity=restarting(identity.run),
                broker=broker.failure(),
            )

        await supervise(handler=run(), guard=host.guard.died(), drain=_out_of_time(settings, shutdown))


async def _reach_servers(store: Store, broker: Broker) -> None:
    await store.reached()
    await broker.reached()


async def _out_of_time(settings: Settings, shutdown: Shutdown) -> None:
    seconds = settings.drain_seconds
    await shutdown.after(seconds - min(2, seconds / 20), hurried=_HURRIED_SECONDS)
    log.warning("the drain time is up; the sweeper takes over the turns that could not be saved")


def _routes(
    settings: Settings, store: Store, probes: Probes, machine: Machine, handler: Handler
) -> dict[str, web.Endpoint]:
    health, spares = machine.health, machine.warm.spares

    async def readiness(query: dict[str, str]) -> web.Response:
        presence = handler.presence()
        redis = store.condition.problem or handler.store_problem
        problems = [redis, *probes.problems, "draining" if presence.draining else None]
        if not (presence.agents and health.checked):
            problems += [f"{agent}: {why}" for agent, why in (health.doubts | health.problems).items()]
        return web.readiness_response(filter(None, problems), probes.warnings)

    async def metrics(query: dict[str, str]) -> web.Response:
        presence = handler.presence()
        usable = GaugeMetricFamily(
            "turnpike_handler_agent_usable", "Whether it takes this agent's turns", labels=["agent"]
        )
        for agent in settings.agents:
            usable.add_metric([agent], agent in presence.agents)
        return web.metrics_response(
            [
                GaugeMetricFamily("turnpike_handler_slots", "This handler's slots", presence.slots),
                GaugeMetricFamily("turnpike_handler_running", "The turns that it is running", presence.running),
                GaugeMetricFamily("turnpike_handler_warm", "The agent processes that it keeps warm", presence.warm),
                GaugeMetricFamily("turnpike_handler_spare", "Those that are ready for a new session", len(spares)),
                usable,
            ]
        )

    return {"/readyz": readiness, "/metrics": metrics}
