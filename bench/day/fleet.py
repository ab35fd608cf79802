"""A simulated pool of handlers, which follows `/load` as the chart has KEDA and Kubernetes do. No service runs.

Unlike the chart's, this pool has no `maxReplicas`, and a node is always there for a new pod.
"""

import math
import random
from collections import Counter, deque
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import simpy

from bench.day.workload import Session, Turn
from turnpike_core.config.settings import Settings

T = TypeVar("T")
Steps = Generator[simpy.Event, Any, T]


@dataclass(frozen=True)
class Platform:
    polling_seconds: float
    cooldown_seconds: float
    sync_seconds: float = 15
    tolerance: float = 0.1
    """By default, Kubernetes looks at the load that often, and ignores one within this share of its target."""
    pod_seconds: float = 20
    files_seconds: float = 5
    """Assumed: how long a pod takes to start, and a handler to fetch the files of a session that ran elsewhere."""


@dataclass
class Tally:
    handler_seconds: float = 0
    slot_seconds: float = 0
    most_handlers: int = 0
    waits: list[float] = field(default_factory=list)
    """How long each turn was queued, over all its attempts."""
    counts: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class _Handler:
    started: float
    is_ready: bool = False
    hands_over_at: float = math.inf
    running: dict[int, float] = field(default_factory=dict)
    warm: dict[int, float] = field(default_factory=dict)
    """Both say since when, by session. The oldest comes first."""


def simulate(sessions: list[Session], settings: Settings, platform: Platform) -> Tally:
    """Runs until the last session is over and the last handler has exited."""
    pool = _Pool(settings, platform)
    over = pool.clock.all_of(pool.clock.process(pool.converse(*numbered)) for numbered in enumerate(sessions))
    pool.clock.run(pool.clock.process(pool.scale(over)))
    return pool.tally


class _Pool:
    def __init__(self, settings: Settings, platform: Platform) -> None:
        self.clock, self.tally = simpy.Environment(), Tally()
        self._settings, self._platform, self._chance = settings, platform, random.Random(0)
        self._handlers: list[_Handler] = []  # Those that drain are left out.
        self._queue: deque[tuple[int, simpy.Event]] = deque()
        self._last: dict[int, _Handler] = {}
        self._load = 0

    def converse(self, session: int, turns: Session) -> Steps[None]:
        for turn in turns:
            yield self.clock.timeout(turn.pause)
            yield from self._run(session, turn)

    def scale(self, over: simpy.Event) -> Steps[None]:
        platform, advice = self._platform, deque[tuple[float, int]]()
        while self._handlers or not over.triggered:
            present, needed = len(self._handlers), self._load / self._settings.slots
            is_close = abs(needed - present) <= platform.tolerance * present
            wanted = present if is_close else math.ceil(needed) if present else 1
            advice.append((self.clock.now, wanted))
            while advice[0][0] < self.clock.now - platform.cooldown_seconds:
                advice.popleft()
            while len(self._handlers) < wanted:
                self._handlers.append(handler := _Handler(self.clock.now))
                self.clock.process(self._start(handler))
            while len(self._handlers) > max(count for _, count in advice):
                self._drain(self._handlers.pop())  # Kubernetes stops the newest, however busy it is.
            self.tally.most_handlers = max(self.tally.most_handlers, len(self._handlers))
            yield self.clock.timeout(platform.sync_seconds if self._handlers else platform.polling_seconds)

    def _run(self, session: int, turn: Turn) -> Steps[None]:
        last, counts, hold = self._last.get(session), self.tally.counts, self._settings.hold_seconds
        handler, waited = yield from self._claim(session)
        is_warm = handler is last and handler.warm.get(session, -math.inf) > self._warm_since()
        counts["first" if last is None else "warm" if is_warm else "resumed" if handler is last else "moved"] += 1
        handler.warm.pop(session, None)
        for call in turn.calls:
            yield self.clock.timeout(min(call.approval_seconds, hold))
            parks = call.approval_seconds > hold
            if parks or self.clock.now >= handler.hands_over_at:
                counts["parked" if parks else "handed over"] += 1
                self._release(handler, session)
                yield self.clock.timeout(max(call.approval_seconds - hold, 0))
                handler, waited_again = yield from self._claim(session)
                waited += waited_again
            yield self.clock.timeout(call.seconds)
        self.tally.waits.append(waited)
        handler.warm[session] = self.clock.now
        while len(handler.warm) > self._settings.warm_processes:
            del handler.warm[next(iter(handler.warm))]
        self._release(handler, session)

    def _claim(self, session: int) -> Steps[tuple[_Handler, float]]:
        """The handler that takes the turn, once it has the session's files, and how long the turn was queued."""
        self._load += 1
        queued, last = self.clock.now, self._last.get(session)
        if last and last in self._handlers and self._has_room(last):
            (handler := last).running[session] = queued
        else:
            self._queue.append((session, claimed := self.clock.event()))
            self._dispatch()
            handler = yield claimed
        waited, self._last[session] = self.clock.now - queued, handler
        if handler is not last:
            yield self.clock.timeout(self._platform.files_seconds)
        return handler, waited

    def _release(self, handler: _Handler, session: int) -> None:
        self._load -= 1
        self.tally.slot_seconds += self.clock.now - handler.running.pop(session)
        self._exit_if_drained(handler)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._queue and (free := list(filter(self._has_room, self._handlers))):
            session, claimed = self._queue.popleft()
            (handler := self._chance.choice(free)).running[session] = self.clock.now
            claimed.succeed(handler)

    def _start(self, handler: _Handler) -> Steps[None]:
        yield self.clock.timeout(self._platform.pod_seconds)
        handler.is_ready = True
        self._dispatch()

    def _drain(self, handler: _Handler) -> None:
        handler.hands_over_at = self.clock.now + self._settings.drain_seconds / 2
        self._exit_if_drained(handler)

    def _exit_if_drained(self, handler: _Handler) -> None:
        if handler.hands_over_at < math.inf and not handler.running:
            self.tally.handler_seconds += self.clock.now - handler.started

    def _has_room(self, handler: _Handler) -> bool:
        return handler.is_ready and len(handler.running) < self._settings.slots

    def _warm_since(self) -> float:
        return self.clock.now - self._settings.warm_seconds
