"""All that the relay serves on one connection to the engine: each agent, its own functions and the approval gate."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.queries import DrainRequest, SpendQuery
from turnpike_core.contract.replies import DrainReply, SpendReply
from turnpike_core.engine import Call, Function, Link
from turnpike_core.engine.budget import LIST_BYTES, LISTS, SPEND, SPEND_BYTES, URGENT
from turnpike_core.errors import StoreUnavailable
from turnpike_core.queries import handlers
from turnpike_core.queries.spend import read_spend
from turnpike_core.runtime.tasks import Shutdown, forever, race, restarting, supervise
from turnpike_core.store.fleet import Overview
from turnpike_core.values.jsonio import JsonObject
from turnpike_relay.admission import AdmissionConfig, parse
from turnpike_relay.agent_service import AgentService, ServedAgent
from turnpike_relay.gate import Policy, serve_gate
from turnpike_relay.iii_context import IiiContext
from turnpike_relay.live_config import LiveConfig
from turnpike_relay.ownership import Ownership
from turnpike_relay.resources import Resources
from turnpike_relay.schemas import outline, schema
from turnpike_relay.sinks.drops import DropCounter
from turnpike_relay.terms import publish_terms

log = logging.getLogger(__name__)

_FLEET = None, schema(Overview)
_SPEND = schema(SpendQuery), outline(SpendReply)
_DRAIN = schema(DrainRequest), outline(DrainReply)


class BusService:
    def __init__(
        self,
        resources: Resources,
        link: Link,
        live: LiveConfig[LiveSettings],
        agents: Mapping[str, ServedAgent],
        policy: Policy,
    ) -> None:
        self._resources, self._link, self._live, self._policy = resources, link, live, policy
        self._context, self._ownership = IiiContext(link, resources.settings), Ownership(link, resources.settings)
        self._configs, drops = [agent.config for agent in agents.values()], DropCounter(link)
        self.agents = {name: AgentService(resources, link, agents[name], live, self._context, drops) for name in agents}

    async def run(self, shutdown: Shutdown) -> None:
        """Serve until the relay has drained."""
        await supervise(serving=self._serve(), iii_context=restarting(self._context.run), drain=self._drain(shutdown))

    async def _serve(self) -> NoReturn:
        resources = self._resources
        await supervise(
            **{name: agent.run(self._ownership) for name, agent in self.agents.items()},
            own_functions=self._serve_own_functions(),
            gate=serve_gate(self._link, resources.store, resources.broker, self._policy),
            terms=restarting(lambda: publish_terms(resources.store, self._served, self._context)),
            deposed=resources.leadership.lost.wait(),
        )
        # The successor delivers events from here on. The connection stays, so that a drain can answer its calls.
        await self._save_cursors()
        await self._ownership.withdraw()
        await forever()

    def _served(self) -> list[AdmissionConfig]:
        return [agent.admission_config() for agent in self.agents.values() if agent.serving.is_set()]

    async def _drain(self, shutdown: Shutdown) -> None:
        await shutdown.asked.wait()
        waiters, seconds = self._resources.waiters, self._resources.settings.drain_seconds
        log.info("draining: handing over, and answering %d held calls", len(waiters))
        await self._ownership.withdraw(keep_feeds=True)
        await self._save_cursors()
        await self._resources.leadership.give_way()
        await race(self._link.answered(), shutdown.after(seconds - min(2, seconds / 2)))
        waiters.abandon()
        await self._link.answered()
        await self._save_cursors()

    async def _save_cursors(self) -> None:
        for agent in self.agents.values():
            with suppress(StoreUnavailable):
                await agent.delivery.save()

    async def _serve_own_functions(self) -> NoReturn:
        on_change, text = "turnpike::on-config-change", "Pools, handlers and running turns."
        spent = "What was spent, by day, account, pool, agent or model."
        draining = "Have a handler take no more turns, finish or hand over those that it has, and exit."
        functions = [
            Function("turnpike::fleet", text, self._fleet, *_FLEET, lane=LISTS),
            Function("turnpike::spend", spent, self._spend, *_SPEND, lane=SPEND),
            Function("turnpike::handlers::drain", draining, self._drain_handler, *_DRAIN, lane=URGENT),
            Function(on_change, "Read the live settings again.", self._reload, metadata={"internal": True}),
        ]
        await self._ownership.take("turnpike", functions)
        await self._live.follow(self._link, on_change)

    async def _fleet(self, call: Call) -> JsonObject:
        await call.ticket.need(LIST_BYTES)
        return (await self._resources.store.fleet.overview(turns=1000, accounts=True)).model_dump()

    async def _spend(self, call: Call) -> SpendReply:
        settings = self._resources.settings
        query = parse(SpendQuery, call, settings)
        await call.ticket.need(SPEND_BYTES)
        return await read_spend(self._resources.store, query, settings.max_bus_bytes)

    async def _drain_handler(self, call: Call) -> DrainReply:
        request = parse(DrainRequest, call, self._resources.settings)
        drained = await handlers.drain(self._resources.store, request.handler)
        await self._resources.broker.announce(drained.effects)
        return drained.reply

    async def _reload(self, call: Call) -> None:
        call.hold()
        await self._live.refresh(self._link)

    def warnings(self) -> list[str]:
        return [*self._link.feed_faults.values(), *filter(None, (config.warning for config in self._configs))]

    def problems(self) -> list[str]:
        """An agent whose ids a stock worker still owns is no problem, as long as another agent is served."""
        blocked = self._ownership.blocked
        missing = [name for name, agent in self.agents.items() if not agent.serving.is_set()]
        if len(missing) < len(self.agents) and all(name in blocked for name in missing):
            return []
        return [blocked.get(name, f"registering {name}::*") for name in missing]
