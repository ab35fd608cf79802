"""The terms on which the relay admits turns. It keeps them in Redis, so that the web page can without an engine."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn, Self

from pydantic import BaseModel

from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import InvalidRequest, StoreFull, StoreUnavailable
from turnpike_core.store import Store
from turnpike_core.store.encoding import reading
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted
from turnpike_relay.admission import AdmissionConfig
from turnpike_relay.iii_context import IiiContext, agents_engine_url

_NAME, _WANTED = "terms", "context_wanted"
_LOOK_SECONDS = 0.5
_REPEAT_SECONDS = 30  # Redis may have lost them, and the iii context may have changed.
# What admitting, forking and rewinding read of the settings.
_SETTINGS = {
    "namespace",
    "repo_transports",
    "repo_paths",
    "queue_seconds",
    "session_retention_seconds",
    "turn_retention_seconds",
    "feed_retention_seconds",
    "max_restore_points",
    "max_format",
    "max_workspace_bytes",
    "max_bus_bytes",
    "max_nesting",
    "max_queued",
    "max_waiting",
}


class Terms(BaseModel, frozen=True):
    settings: JsonObject
    live: JsonObject
    agents: dict[str, JsonObject]
    """The configuration of each agent that is served."""
    iii_context: str

    @classmethod
    def of(cls, configs: Sequence[AdmissionConfig], iii_context: str) -> Self:
        settings, live = configs[0].settings, configs[0].live
        chosen = settings.model_dump(mode="json", include=_SETTINGS) | {"agent_engine_url": agents_engine_url(settings)}
        agents = {each.contract.name: each.config.model_dump(mode="json", exclude_unset=True) for each in configs}
        live_values = live.model_dump(mode="json", exclude_unset=True)
        return cls(settings=chosen, live=live_values, agents=agents, iii_context=iii_context)

    @classmethod
    async def read(cls, store: Store) -> Self | None:
        """None until a relay has served on an engine."""
        saved = (await store.fleet.saved_configs()).get(_NAME)
        with reading("the relay's terms"):
            return None if saved is None else cls.model_validate(saved)

    def applied_to(self, settings: Settings) -> Settings:
        return settings.model_copy(update=self.settings)

    def config(self, agent: str, settings: Settings) -> AdmissionConfig:
        if agent not in self.agents or agent not in AGENTS:
            raise InvalidRequest(f"the relay does not serve {quoted(agent)}; add it to the setting `agents`")
        contract = AGENTS[agent].contract
        config, live = contract.config_model.parse(self.agents[agent]), LiveSettings.parse(self.live)
        return AdmissionConfig(self.applied_to(settings), contract, config, live)


async def ask_for_context(store: Store) -> None:
    """From now on the relays fetch the iii context without waiting for a turn on the bus that wants it."""
    await store.fleet.save_config(_WANTED, {})


async def publish_terms(store: Store, served: Callable[[], list[AdmissionConfig]], context: IiiContext) -> NoReturn:
    published, repeat_at = None, 0.0
    while True:
        with suppress(StoreUnavailable, StoreFull):
            if served() and time.monotonic() > repeat_at:
                published, repeat_at = None, time.monotonic() + _REPEAT_SECONDS
                if _WANTED in await store.fleet.saved_configs():
                    await context.text()
            if (configs := served()) and (present := (configs, context.last_text)) != published:
                await store.fleet.save_config(_NAME, Terms.of(*present).model_dump())
                published = present
        await asyncio.sleep(_LOOK_SECONDS)
