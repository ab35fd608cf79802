"""Agents that are started ahead and kept paused, for new sessions' first turns."""

import asyncio
import contextvars
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.tasks import Background, within
from turnpike_functions.running_agent import RunningAgent

log = logging.getLogger(__name__)

_RECENT_TURNS = 8
_HEAD_START_SECONDS = 2  # By then, a turn that is not over is waiting for its model.
_BARRED_SECONDS = 60

Start = Callable[[], Awaitable[RunningAgent]]


@dataclass(eq=False)
class _Spare:
    kind: object
    agent: RunningAgent | None = None
    """None until it is ready, and again once it is taken."""
    keeping: asyncio.Task[None] = field(init=False)


class Spares:
    """Only a first turn has a spare started, and one at most, of its own kind. So none is ever started in a loop."""

    def __init__(self, settings: Settings) -> None:
        # A sandbox's mounts are fixed as it starts, and they are one session's.
        is_of_use = settings.isolation == "none" and settings.exit_after_turns != 1
        self.capacity = settings.spare_processes if is_of_use else 0
        self._seconds = settings.warm_seconds
        self._spares: list[_Spare] = []
        self._recent: deque[object] = deque(maxlen=_RECENT_TURNS)
        self._failures: deque[tuple[object, float]] = deque(maxlen=_RECENT_TURNS)
        self._keeping = Background()

    def __len__(self) -> int:
        return sum(spare.agent is not None for spare in self._spares)

    def take(self, kind: object) -> RunningAgent | None:
        """A paused agent, which is the caller's to end. One that is still starting is left for the next turn."""
        spare = next((spare for spare in self._spares if spare.agent and spare.kind == kind), None)
        if not spare:
            return None
        agent, spare.agent = spare.agent, None
        self._drop(spare)
        return agent

    def expect(self, kind: object, start: Start, turn_over: asyncio.Event) -> None:
        """Note a first turn that is about to be prompted, and start a spare for the next one like it if that pays."""
        self._recent.append(kind)
        if any(kind == failed and time.monotonic() < until for failed, until in self._failures):
            return
        if self._spares and len(self._spares) >= self.capacity:
            least_wanted = min(self._spares, key=lambda spare: self._demand(spare.kind))
            if self._demand(kind, more=1) > max(1, self._demand(least_wanted.kind)):
                self._drop(least_wanted)
        if len(self._spares) < self.capacity:
            self._spares.append(spare := _Spare(kind))
            keeping = self._keep(spare, start, turn_over)
            # In this turn's context, the spare's log lines would name this session for as long as it lives.
            spare.keeping = contextvars.Context().run(self._keeping.start, "keeping a spare agent", keeping)

    def failed(self, kind: object, error: Exception) -> None:
        log.info("first turns like this one get no spare for %g s: %s", _BARRED_SECONDS, error)
        self._failures.append((kind, time.monotonic() + _BARRED_SECONDS))

    async def close(self) -> None:
        self.capacity = 0
        for spare in list(self._spares):
            self._drop(spare)
        await self._keeping.finished()

    def _demand(self, kind: object, more: int = 0) -> float:
        """The recent first turns of this kind for each of its spares."""
        return self._recent.count(kind) / (more + sum(spare.kind == kind for spare in self._spares))

    def _drop(self, spare: _Spare) -> None:
        self._spares.remove(spare)
        spare.keeping.cancel()

    async def _keep(self, spare: _Spare, start: Start, turn_over: asyncio.Event) -> None:
        try:
            await within(_HEAD_START_SECONDS, turn_over)
            spare.agent = await start()
            spare.agent.job.tree.park()
            await asyncio.sleep(self._seconds)
        except Exception as error:
            self.failed(spare.kind, error)
        finally:
            if spare in self._spares:
                self._spares.remove(spare)
            if spare.agent:
                await spare.agent.end()
