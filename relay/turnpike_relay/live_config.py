"""Live configuration, through the engine's configuration worker. The file only seeds it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from turnpike_core.contract.base import Section, problems
from turnpike_core.errors import InvalidRequest, StoreFull, StoreUnavailable
from turnpike_core.jsonio import JsonObject
from turnpike_core.store import Store
from turnpike_relay.engine import EngineError, Link
from turnpike_relay.schemas import schema

log = logging.getLogger(__name__)
S = TypeVar("S", bound=Section)

_CALL_SECONDS = 5
_POLL_SECONDS = 30  # for a change whose trigger never came


class LiveConfig(Generic[S]):
    """One configuration id. Its last good value is kept in Redis, so that it also survives a change of relay."""

    def __init__(
        self, store: Store, name: str, config_id: str, title: str, seed: S, check: Callable[[S], None] | None = None
    ) -> None:
        self.value = seed
        self.id = config_id
        self._store, self._name, self._title, self._seed, self._check = store, name, title, seed, check
        self._complaint = ""
        self._refreshing = asyncio.Lock()

    async def recall(self) -> bool:
        """Take up the last good value, if there is one."""
        async with self._refreshing:
            last_good = (await self._store.fleet.saved_configs()).get(self._name)
            if last_good is not None:
                self.value = self._salvaged(last_good)
            return last_good is not None

    async def load(self, link: Link) -> None:
        """Register the id, seeding it only if nothing is stored, and read its value."""
        recalled = await self.recall()
        try:
            await self._register(link)
        except (EngineError, TimeoutError) as error:
            if getattr(error, "code", None) == "function_not_found":
                log.info("the engine has no configuration worker; %s is configured by the file alone", self.id)
                await self._accept(self._seed)
                return
            log.warning("could not register the configuration %s: %s", self.id, error or "no answer")
        await self.refresh(link, first=not recalled)

    async def follow(self, link: Link, function_id: str) -> Any:
        """Have the engine call `function_id` on each change."""
        await link.bind(
            "configuration", function_id, {"configuration_id": self.id, "event_types": ["configuration:updated"]}
        )
        while True:
            await self.refresh(link)
            await asyncio.sleep(_POLL_SECONDS)

    async def refresh(self, link: Link, *, first: bool = False) -> None:
        async with self._refreshing:
            try:
                stored = await self._get(link, raw=False)
            except (EngineError, TimeoutError) as error:
                if getattr(error, "code", None) != "function_not_found":
                    self._complain(f"cannot be read ({error or 'no answer'})")
                return
            if stored is None:
                return
            try:
                await self._accept(self._parse(stored))
            except InvalidRequest as error:
                self._complain(f"is invalid ({error})")
                if first and isinstance(stored, dict):  # one bad key must not switch the approval gate off
                    self.value = self._salvaged(stored)

    async def _register(self, link: Link) -> None:
        entry = {
            "id": self.id,
            "name": self._title,
            "description": f"{self._title}: a change applies from the next turn on, on every handler.",
            "schema": schema(type(self._seed)),
        }
        seeded = entry | {"initial_value": self._seed.model_dump(mode="json", exclude_none=True)}
        try:
            await link.call("configuration::ensure", seeded, seconds=_CALL_SECONDS)
        except EngineError as error:
            if error.code != "function_not_found":
                raise
            # Before 0.24.1 there is only `register`, whose `initial_value` overwrites what the operator stored.
            empty = await self._get(link, raw=True) is None
            await link.call("configuration::register", seeded if empty else entry, seconds=_CALL_SECONDS)

    async def _get(self, link: Link, *, raw: bool) -> Any:
        try:
            reply = await link.call("configuration::get", {"id": self.id, "raw": raw}, seconds=_CALL_SECONDS)
        except EngineError as error:
            if error.code in ("NOT_FOUND", "NOT_REGISTERED"):
                return None
            raise
        return reply.get("value") if isinstance(reply, dict) else None

    def _parse(self, stored: object) -> S:
        try:
            value = type(self._seed).model_validate(stored)
        except ValidationError as error:
            raise InvalidRequest("; ".join(problems(error))) from None
        if self._check:
            self._check(value)
        return value

    def _salvaged(self, stored: JsonObject) -> S:
        """The seed, with each key of `stored` that is valid."""
        value = self._seed
        for key, item in stored.items():
            with suppress(InvalidRequest):
                value = self._parse(value.model_dump(mode="json") | {key: item})
        return value

    async def _accept(self, value: S) -> None:
        if value != self.value:
            log.info("the configuration %s has changed", self.id)
        self.value, self._complaint = value, ""
        with suppress(StoreUnavailable, StoreFull):  # the next poll saves it
            await self._store.fleet.save_config(self._name, value.model_dump(mode="json"))

    def _complain(self, what: str) -> None:
        if what != self._complaint:
            self._complaint = what
            log.warning("the configuration %s %s; keeping its last good value", self.id, what)
