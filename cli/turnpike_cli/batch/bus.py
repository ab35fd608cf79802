"""Calls that outlast a lost relay or engine. A batch makes only calls that are safe to repeat."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any, Self

from turnpike_cli.caller import NOT_FOUND, OUTAGES, START_DEV, CallFailed, ask, not_served, open_bus
from turnpike_core.config.settings import Settings
from turnpike_core.engine import Disconnected, EngineError, Link
from turnpike_core.errors import ArchiveUnavailable, Overloaded
from turnpike_core.runtime.retries import Backoff

_OUTAGE_SECONDS = 300  # Nobody watches a batch, so it waits longer than `run` does.
_PASSING = (*OUTAGES, Overloaded.code, ArchiveUnavailable.code)


class Bus:
    def __init__(self, settings: Settings, agent: str, tell: Callable[[str], None]) -> None:
        self.agent, self._settings, self._tell = agent, settings, tell
        self._link: Link | None = None
        self._connection, self._connecting = AsyncExitStack(), asyncio.Lock()
        self._has_answered = self._in_outage = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._connection.aclose()

    async def call(self, verb: str, **payload: object) -> Any:
        """Raises `EngineError` for a refusal, and `CallFailed` or `Disconnected` if no answer is to be had."""
        backoff = Backoff(0.1, 5, _OUTAGE_SECONDS)
        while True:
            try:
                result = await self.call_once(f"{self.agent}::{verb}", **payload)
            except (EngineError, Disconnected, CallFailed) as error:
                if isinstance(error, EngineError) and error.code not in _PASSING:
                    raise
                await self._sit_out(error, backoff)
            else:
                self._has_answered, self._in_outage = True, False
                return result

    async def call_once(self, function_id: str, **payload: object) -> Any:
        async with self._connecting:
            if self._link is None:
                await self._connection.aclose()
                self._link = await self._connection.enter_async_context(open_bus(self._settings, START_DEV))
            link = self._link
        try:
            return await ask(link, function_id, payload)
        except Disconnected:
            if self._link is link:
                self._link = None
            raise

    async def _sit_out(self, error: EngineError | Disconnected | CallFailed, backoff: Backoff) -> None:
        """What has never answered is more likely a wrong address than an outage, so it is not waited for."""
        if not self._has_answered and error.code == NOT_FOUND:
            raise not_served(self.agent)
        if not self._has_answered and not isinstance(error, EngineError):
            raise error
        if not self._in_outage:
            self._in_outage = True
            self._tell(f"No answer from Turnpike ({error.code}); trying again for {_OUTAGE_SECONDS:g} s.")
        if not await backoff.pause():
            raise CallFailed(f"gave up after {_OUTAGE_SECONDS:g} s: {error}")
