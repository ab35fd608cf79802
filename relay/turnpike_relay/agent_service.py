"""One agent on one connection to the engine: its functions, its feeds and their delivery."""

import asyncio
import logging
from dataclasses import replace
from typing import NoReturn

from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.live import LiveSettings
from turnpike_core.engine import Call, Function, Link
from turnpike_core.runtime.tasks import forever, restarting, supervise
from turnpike_core.store import Store
from turnpike_core.store.effects import FEEDS
from turnpike_core.store.keys import SessionKey
from turnpike_core.values.jsonio import JsonObject
from turnpike_relay.admission import AdmissionConfig
from turnpike_relay.api.functions import agent_functions
from turnpike_relay.api.history import HistoryFunctions
from turnpike_relay.api.inputs import InputFunctions
from turnpike_relay.api.sessions import SessionFunctions
from turnpike_relay.api.turns import TurnFunctions
from turnpike_relay.api.workspace import WorkspaceFunctions
from turnpike_relay.delivery import Delivery
from turnpike_relay.iii_context import IiiContext
from turnpike_relay.live_config import LiveConfig
from turnpike_relay.ownership import Ownership
from turnpike_relay.resources import Resources
from turnpike_relay.sinks.bindings import BindingSink, FeedTrigger
from turnpike_relay.sinks.console import ConsoleSink
from turnpike_relay.sinks.drops import DropCounter
from turnpike_relay.sinks.observers import ObserverSink
from turnpike_relay.sinks.streams import StreamSink

log = logging.getLogger(__name__)


class ServedAgent:
    """An agent's configuration and trigger types, which outlast a connection to the engine."""

    def __init__(self, name: str, configuration: Configuration, store: Store) -> None:
        settings = configuration.settings
        self.contract = contract = AGENTS[name].contract
        config_id = settings.config_ids.get(name, contract.worker)
        self.config = LiveConfig(store, name, config_id, contract.title, configuration.agent(name))
        self.triggers = {feed: FeedTrigger(name, feed, settings.max_bindings) for feed in FEEDS}


class AgentService:
    def __init__(
        self,
        resources: Resources,
        link: Link,
        agent: ServedAgent,
        live: LiveConfig[LiveSettings],
        context: IiiContext,
        drops: DropCounter,
    ) -> None:
        contract, config, triggers = agent.contract, agent.config, agent.triggers
        self.serving = asyncio.Event()
        self._settings, self._store = settings, store = resources.settings, resources.store
        self._broker, self._blobs, self._link = resources.broker, resources.blobs, link
        self._trash, self._packs = resources.trash, resources.packs
        self._agent, self._contract, self._config, self._live = contract.name, contract, config, live
        self._triggers, self._context, self._on_change = triggers, context, f"{contract.name}::on-config-change"
        self._console = ConsoleSink(link, store, contract, mirror=settings.state_mirror)
        consumers = (
            ObserverSink(link, self._agent, triggers, drops)
            if link.observes
            else BindingSink(link, self._agent, triggers)
        )
        sinks = consumers, StreamSink(link, lambda: config.value, on=settings.streams), self._console
        self.delivery = Delivery(store, link, self._agent, sinks, resources.budget)
        self._sessions = SessionFunctions(settings, store, contract, self.remove)
        self._workspace = WorkspaceFunctions(resources, self._agent)
        self._history = HistoryFunctions(settings, store, self._broker, contract, self._console.changed)
        self._inputs = InputFunctions(settings, store, self._broker, self._agent)
        self._turns = TurnFunctions(
            store,
            self._broker,
            resources.waiters,
            self.admission_config,
            context,
            self.delivery,
            self._console.admitted,
        )

    def admission_config(self) -> AdmissionConfig:
        return AdmissionConfig(self._settings, self._contract, self._config.value, self._live.value)

    async def run(self, ownership: Ownership) -> None:
        functions = self._functions()
        # The configuration comes first, since it may switch the gate on. The feeds come last, since the engine
        # gives a trigger type to whoever asks, even while another worker owns the functions.
        await ownership.take(self._agent, functions, prepare=lambda: self._config.load(self._link))
        for trigger in self._triggers.values():
            trigger.reconnected()
        if self._link.observes:
            await ownership.take(self._agent, [trigger.as_function() for trigger in self._triggers.values()])
        else:
            await self._link.provide(list(self._triggers.values()))
        unfed = any(trigger.function_id in self._link.feed_faults for trigger in self._triggers.values())
        log.info("serving %s::*%s", self._agent, ", but its observers get no events" if unfed else "")
        try:
            await supervise(
                delivery=self.delivery.run(),
                configuration=self._config.follow(self._link, self._on_change),
                console=restarting(self._console.catch_up),
                alias=self._take_alias(ownership, functions[0]),
            )
        finally:
            await self._console.close()

    async def _take_alias(self, ownership: Ownership, run: Function) -> NoReturn:
        """Other agent workers register the alias too, so we serve without it for as long as one of them has it."""
        alias = self._contract.run_alias
        if alias and self._settings.start_and_wait:
            await ownership.take(alias, [replace(run, id=alias)], blocked=self.serving.set)
        self.serving.set()
        await forever()

    async def remove(self, session: SessionKey, *, expire: bool = False) -> bool:
        """Remove a session from Redis, the handlers' and this relay's disks, the console and the blobs."""
        if (removed := await self._store.sessions.remove(session, expire=expire)) is None:
            return False
        await self._broker.announce_removal(session)
        await self._packs.layers.forget(lambda owner: owner.session == session)
        if removed.session_id is not None and self.serving.is_set():
            await self._console.removed(session, removed.session_id, was_child=removed.was_child and not expire)
        if not expire:
            await self._trash.empty_for_caller()
        return True

    def _functions(self) -> list[Function]:
        functions = agent_functions(
            self._contract,
            self._turns,
            self._sessions,
            self._history,
            self._inputs,
            self._workspace,
            self._added_to_a_turn,
        )
        text = "Read the configuration again."
        return [*functions, Function(self._on_change, text, self._reload, metadata={"internal": True})]

    def _added_to_a_turn(self) -> int:
        return self._config.size + self._live.size + self._context.size

    async def _reload(self, call: Call) -> JsonObject | None:
        call.hold()
        await self._config.refresh(self._link)
        return self._contract.config_change_reply
