"""Live configuration, through the engine's configuration worker. The file only seeds it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

from pydantic import ValidationError

from turnpike_core.contract.base import IfUnreadable, Section, problems
from turnpike_core.engine import EngineError, Link
from turnpike_core.errors import InvalidRequest, StoreFull, StoreUnavailable
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.retries import Backoff
from turnpike_core.store import Store
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_relay.schemas import schema

log = logging.getLogger(__name__)
S = TypeVar("S", bound=Section)

_CALL_SECONDS = 5
_POLL_SECONDS = 30  # The poll finds a change whose trigger never came.
_MISSING_POLL_SECONDS = 2  # The worker may only be late, and it has the value that should be in force.
_LOAD_SECONDS = 30  # For this long, a new connection serves nothing rather than go without a value that may be there.


class LiveConfig(Generic[S]):
    """One configuration id. Its last good value is kept in Redis, so that it also survives a change of relay."""

    def __init__(
        self,
        store: Store,
        name: str,
        config_id: str,
        title: str,
        seed: S,
        check: Callable[[S], None] | None = None,
        caveat: Callable[[S], str] = lambda _: "",
    ) -> None:
        """`check` refuses a candidate value. `caveat` gives a warning about the value in force, if it needs one."""
        self.value = seed
        self.id = config_id
        self._store, self._name, self._title, self._seed, self._check = store, name, title, seed, check
        self._caveat, self._last_caveat = caveat, ""
        self._complaint = ""
        self._has_good_value = False
        self._refreshing = asyncio.Lock()
        self._refreshes, self._answered = 0, False
        self._worker_seen = self._worker_missing = self._failing = False
        self._presumed: JsonObject = {}
        """Safeguards that count as on until the stored value has been read. They are never saved or seeded."""

    @property
    def value(self) -> S:
        return self._value.model_copy(update=self._presumed) if self._presumed else self._value

    @value.setter
    def value(self, value: S) -> None:
        self._value = value
        self.size = len(jsonio.dumps(value.model_dump(mode="json")))

    @property
    def warning(self) -> str | None:
        keys = ", ".join(self._presumed)
        return f"the configuration {self.id} cannot be read, so {keys} counts as on until it can" if keys else None

    async def recall(self) -> None:
        """Take up the last good value, if there is one."""
        async with self._refreshing:
            try:
                if (last_good := (await self._store.fleet.saved_configs()).get(self._name)) is not None:
                    # Redis may have missed the latest change, or lost it in a failover.
                    kept = self._safeguards_in_force() if self._has_good_value else {}
                    self.value, self._has_good_value = self._salvaged(last_good).model_copy(update=kept), True
            except StoreUnavailable:
                raise
            except Exception as error:  # The engine's value will replace the saved one.
                report(f"reading the saved configuration {self.id}", error)

    async def load(self, link: Link) -> None:
        """Register the id, seeding it only if nothing is stored, and read its value."""
        await self.recall()
        backoff = Backoff(0.05, 1, _LOAD_SECONDS)
        while not await self._try_registering(link):
            # An engine that gives its connections an identity (0.21.8 on) has the worker built in, so it is only late.
            if not (link.identity and await backoff.pause()):
                only_late = link.identity and self._has_good_value  # The worker has given this deployment a value.
                self._go_without_the_worker()
                self._presume_safeguards(bool(only_late))
                return
        # The unread value may switch the approval gate on.
        while not await self.refresh(link) or (self._failing and await backoff.pause()):
            pass
        self._presume_safeguards(self._failing)

    def _presume_safeguards(self, unread: bool) -> None:
        self._presumed = self._safeguards() if unread else {}
        if self.warning:
            log.warning(self.warning)

    async def _try_registering(self, link: Link) -> bool:
        """Return whether the engine has a configuration worker."""
        try:
            await self._register(link)
        except (EngineError, TimeoutError) as error:
            if getattr(error, "code", None) == "function_not_found":
                return False
            log.warning("could not register the configuration %s: %s", self.id, _cause(error))
        return True

    async def follow(self, link: Link, function_id: str) -> NoReturn:
        """Have the engine call `function_id` on each change."""
        if link.observes:  # Nothing is captured, since the function reads the value for itself.
            ours = {"input.id": {"$eq": self.id}}
            await link.observe("configuration::on-updated", "default", function_id, filters=ours, capture=[])
        else:
            events = ["configuration:updated", "configuration:registered"]
            await link.bind("configuration", function_id, {"configuration_id": self.id, "event_types": events})
        while True:
            await self.refresh(link)
            await asyncio.sleep(_MISSING_POLL_SECONDS if self._worker_missing or self._failing else _POLL_SECONDS)

    async def refresh(self, link: Link) -> bool:
        """Return whether the engine answered. Callers that arrive during one refresh share the next."""
        asked_during = self._refreshes
        async with self._refreshing:
            if self._refreshes == asked_during:
                self._refreshes, self._answered = self._refreshes + 1, False
                self._answered = await self._refresh(link)
            return self._answered

    async def _refresh(self, link: Link) -> bool:
        with suppress(EngineError, TimeoutError):
            await self._restore_schema(link)
        self._failing = True
        try:
            await self._read(link)
        except TimeoutError:
            self._complain("cannot be read (no answer)")
            return False
        except EngineError as error:
            self._failing = error.code != "FORBIDDEN"  # That is the operator's choice, and does not pass.
            if error.code != "function_not_found":
                self._complain(f"cannot be read ({_cause(error)})")
        else:
            self._failing, self._presumed = False, {}
            if self._worker_missing:
                with suppress(EngineError, TimeoutError):
                    await self._register(link)
            self._worker_seen, self._worker_missing = True, False
        caveat = self._caveat(self.value)
        if caveat and caveat != self._last_caveat:
            log.warning(caveat)
        self._last_caveat = caveat
        return True

    def _go_without_the_worker(self) -> None:
        """The worker may only be late, so the last good value stays in Redis, and in force if it is the safer."""
        self._worker_missing = True
        if self._has_good_value and (self._worker_seen or self._safeguards_in_force()):
            self._complain("cannot be read (the engine has no configuration worker)")
        else:
            log.info("the engine has no configuration worker; %s is configured by the file alone", self.id)
            self.value, self._has_good_value = self._seed, False

    async def _read(self, link: Link) -> None:
        refusal = None
        try:
            stored = await self._get(link, raw=False)
        except EngineError as error:
            if error.code not in ("SCHEMA_INVALID", "EXPAND_FAILED"):
                raise
            stored, refusal = await self._get(link, raw=True), _cause(error)
        if stored is None:
            return
        try:
            value = self._parse(stored)
        except InvalidRequest as error:
            refusal = str(error)  # Unlike the engine's message, this quotes no value.
        except Exception as error:
            report(f"checking the configuration {self.id}", error)
            refusal = type(error).__name__
        if refusal is None:
            await self._accept(value)
            return
        self._complain(f"is invalid ({refusal})")
        if not self._has_good_value and isinstance(stored, dict):  # One bad key must not undo all the others.
            self.value = self._salvaged(stored)

    async def _restore_schema(self, link: Link) -> None:
        """The engine may mistake a file that it wrote for a new entry with no schema, and then refuses every `set`."""
        known = await link.call("configuration::schema", {"id": self.id}, seconds=_CALL_SECONDS)
        if isinstance(known, dict) and known.get("schema") is None:
            await link.call("configuration::register", self._entry(), seconds=_CALL_SECONDS)

    def _entry(self) -> JsonObject:
        return {
            "id": self.id,
            "name": self._title,
            "description": f"{self._title}: a change applies from the next turn on, on every handler.",
            "schema": schema(type(self._seed)),
        }

    async def _register(self, link: Link) -> None:
        entry = self._entry()
        # An engine that has lost its values is seeded again, which must not undo a safeguard.
        seeded = entry | {
            "initial_value": self._seed.model_dump(mode="json", exclude_none=True) | self._safeguards_in_force()
        }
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
        value, fields = self._seed, type(self._seed).model_fields
        for key, item in stored.items():
            if key not in fields:
                continue
            if key in (safeguards := self._safeguards()):
                value = self._with(value, key, safeguards[key])
            if isinstance(item, dict) and isinstance(section := getattr(value, key), Section):
                for inner in filter(item.__contains__, type(section).model_fields):
                    value = self._with(value, key, getattr(value, key).model_dump(mode="json") | {inner: item[inner]})
            else:
                value = self._with(value, key, item)
        return value

    def _safeguards(self) -> JsonObject:
        """The keys whose default is unsafe to fall back on, each with its safe value."""
        fields = type(self._seed).model_fields.items()
        return {key: mark.value for key, field in fields for mark in field.metadata if isinstance(mark, IfUnreadable)}

    def _safeguards_in_force(self) -> JsonObject:
        return {key: value for key in self._safeguards() if (value := getattr(self._value, key))}

    def _with(self, value: S, key: str, item: object) -> S:
        with suppress(InvalidRequest):
            return self._parse(value.model_dump(mode="json") | {key: item})
        return value

    async def _accept(self, value: S) -> None:
        if value != self._value:
            log.info("the configuration %s has changed", self.id)
        for key in self._safeguards_in_force():
            if not getattr(value, key):
                log.warning("the configuration %s switches %s off", self.id, key)
        self.value, self._complaint, self._has_good_value = value, "", True
        with suppress(StoreUnavailable, StoreFull):  # The next poll saves the value.
            await self._store.fleet.save_config(self._name, value.model_dump(mode="json"))

    def _complain(self, what: str) -> None:
        if what != self._complaint:
            self._complaint = what
            using = "keeping its last good value" if self._has_good_value else "using the file and any valid keys"
            log.warning("the configuration %s %s; %s", self.id, what, using)


def _cause(error: EngineError | TimeoutError) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    return error.code if error.code == "SCHEMA_INVALID" else str(error)[:300]  # That error quotes the value.
