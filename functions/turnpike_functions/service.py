"""Putting a handler together, and its HTTP port."""

import logging
import tempfile
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily

from turnpike_core.blobs import open_blobs
from turnpike_core.broker import Broker
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.net import web
from turnpike_core.runtime.tasks import Shutdown, race, restarting, supervise
from turnpike_core.store import Store
from turnpike_core.telemetry import logs, tracing
from turnpike_functions.agents import make_agents
from turnpike_functions.agents.base import Agent
from turnpike_functions.cache import Cache
from turnpike_functions.environment import remove_own_variables
from turnpike_functions.git_identity import GitIdentity
from turnpike_functions.guard import Guard
from turnpike_functions.handler import Handler
from turnpike_functions.health import Health
from turnpike_functions.parts import Parts
from turnpike_functions.warm import WarmPool
from turnpike_functions.workspaces import Workspaces

log = logging.getLogger(__name__)

_HURRIED_SECONDS = 10


async def serve(
    configuration: Configuration,
    shutdown: Shutdown,
    agents_for: Callable[[Settings], Mapping[str, Agent]] = make_agents,
) -> None:
    settings = configuration.settings
    logs.name_process("handler", settings.process_name)
    async with AsyncExitStack() as stack:
        stack.enter_context(tracing.exporting(settings, "handler"))
        remove_own_variables()
        scratch = Path(tempfile.mkdtemp(prefix="tp-"))  # short, since agents make sockets under it
        guard = await stack.enter_async_context(Guard.start(remove=scratch))
        guard.cover_children()
        identity = await GitIdentity.offer(settings)
        store = await stack.enter_async_context(Store.open(settings))
        broker = await stack.enter_async_context(Broker.open(settings))
        agents, warm = agents_for(settings), WarmPool(settings)
        workspaces = Workspaces(settings, open_blobs(settings, broker.client))
        cache = Cache(settings, store, agents, workspaces, warm)
        health = Health(configuration, store, {name: agents[name] for name in settings.agents}, scratch)
        parts = Parts(
            settings.process_name, settings, store, broker, guard, agents, workspaces, warm, cache, health, scratch
        )
        handler = Handler(parts, shutdown)
        await stack.enter_async_context(web.serving(settings, _routes(parts, handler)))
        await race(_run(parts, handler, identity, shutdown), guard.died(), _out_of_time(settings, shutdown))


async def _run(parts: Parts, handler: Handler, identity: GitIdentity, shutdown: Shutdown) -> None:
    await race(_reach_servers(parts), shutdown.asked.wait())
    if shutdown.asked.is_set():
        return
    await parts.broker.hear_removals(parts.cache.removed)
    parts.broker.on_reconnect.append(parts.cache.tidy_soon)
    log.info("serving pool %s with %d slots", parts.settings.pool, parts.settings.slots)
    await supervise(
        turns=handler.run(),
        health=restarting(parts.health.run),
        warm=restarting(parts.warm.run),
        cache=restarting(parts.cache.run),
        identity=restarting(identity.run),
        broker=parts.broker.failure(),
    )


async def _reach_servers(parts: Parts) -> None:
    await parts.store.database.reached()
    await parts.broker.reached()


async def _out_of_time(settings: Settings, shutdown: Shutdown) -> None:
    seconds = settings.drain_seconds
    await shutdown.after(seconds - min(2, seconds / 20), hurried=_HURRIED_SECONDS)
    log.warning("the drain time is up; the sweeper takes over the turns that could not be saved")


def _routes(parts: Parts, handler: Handler) -> dict[str, web.Route]:
    async def readiness(query: dict[str, str]) -> web.Response:
        presence = handler.presence()
        checked = parts.health.checked
        problems = [handler.store_problem, parts.broker.problem, "draining" if presence.draining else None]
        problems += (
            [] if presence.agents and checked else [f"{agent}: {why}" for agent, why in presence.problems.items()]
        )
        return web.readiness_response(problem for problem in problems if problem)

    async def metrics(query: dict[str, str]) -> web.Response:
        presence = handler.presence()
        usable = GaugeMetricFamily(
            "turnpike_handler_agent_usable", "Whether it takes this agent's turns", labels=["agent"]
        )
        for agent in parts.settings.agents:
            usable.add_metric([agent], agent in presence.agents)
        return web.metrics_response(
            [
                GaugeMetricFamily("turnpike_handler_slots", "This handler's slots", presence.slots),
                GaugeMetricFamily("turnpike_handler_running", "The turns that it is running", presence.running),
                GaugeMetricFamily("turnpike_handler_warm", "The agent processes that it keeps warm", presence.warm),
                usable,
            ]
        )

    return {"/readyz": readiness, "/metrics": metrics}
