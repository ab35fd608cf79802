"""Workers that a deployment may or may not have: streams, state, sessions, the directory."""

import logging
import time
from contextlib import suppress
from typing import Any

from turnpike_core.engine.frames import FrameTooLarge
from turnpike_core.engine.link import EngineError, Link
from turnpike_core.telemetry.tracing import NO_TRACE, Trace
from turnpike_core.values.jsonio import JsonObject

log = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 2
_COMPLAIN_AGAIN_SECONDS = 300
# A worker that has answered nothing for three timeouts in a row is left alone for two, so that no backlog builds up.
_MUTE_AFTER, _LEFT_ALONE = 3, 2


class Absent(Exception):
    """The worker is missing, failed the call, or did not answer."""


class Missing(Absent):
    """The engine has no such function."""


class Neighbour:
    """Calls to one such worker, in our namespace or else in the default one. Nothing that we do depends on it."""

    def __init__(self, link: Link, noun: str, seconds: float = 5) -> None:
        self._link = link
        self._noun = noun
        self._seconds = seconds
        self._namespaces = list(dict.fromkeys([link.namespace, None]))
        self._absent_until = self._quiet_until = 0.0
        self._timeouts, self._next_timeout_counts = 0, 0.0

    @property
    def expected(self) -> bool:
        """False for a while after the engine said that it has no such worker, and after the worker fell mute."""
        return time.monotonic() >= self._absent_until

    async def call(self, verb: str, data: JsonObject, *, trace: Trace = NO_TRACE, cut: str | None = None) -> Any:
        function_id = f"{self._noun}::{verb}"
        for namespace in list(self._namespaces):
            try:
                result = await self._link.call(
                    function_id, data, seconds=self._seconds, namespace=namespace, trace=trace, cut=cut
                )
            except (EngineError, TimeoutError, FrameTooLarge) as error:
                code = getattr(error, "code", "timeout")  # The error's message may quote the data.
                if code == "function_not_found":
                    continue
                self._note(answered=not isinstance(error, TimeoutError))
                self._complain(logging.WARNING, f"{function_id} failed ({code}); carrying on without it")
                raise Absent from None
            self._note(answered=True)
            self._namespaces.sort(key=lambda other: other != namespace)
            return result
        self._absent_until = time.monotonic() + _ASK_AGAIN_SECONDS
        self._complain(logging.INFO, f"the engine has no {function_id}; carrying on without it")
        raise Missing

    async def tell(self, verb: str, data: JsonObject, *, trace: Trace = NO_TRACE, cut: str | None = None) -> None:
        if self.expected:
            with suppress(Absent):
                await self.call(verb, data, trace=trace, cut=cut)

    def _note(self, *, answered: bool) -> None:
        now = time.monotonic()
        if answered:
            self._timeouts = 0
        elif now >= self._next_timeout_counts:  # Calls that were in flight together count as one.
            self._timeouts, self._next_timeout_counts = self._timeouts + 1, now + self._seconds
            if self._timeouts >= _MUTE_AFTER:
                self._absent_until = now + _LEFT_ALONE * self._seconds

    def _complain(self, level: int, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _COMPLAIN_AGAIN_SECONDS
            log.log(level, message)
