"""What the active relay does when time runs out: for a lease, for a queued turn, for a session."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from turnpike_core.broker.refusals import NATS_FAILURES
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import AuthFailed, BlobsUnavailable, BudgetExceeded, HandlerLost, NoHandler, StoreUnavailable
from turnpike_core.runtime.boundaries import boundary, report
from turnpike_core.runtime.retries import Backoff
from turnpike_core.runtime.tasks import supervise
from turnpike_core.store.effects import Effects
from turnpike_core.store.fleet import Presence
from turnpike_core.store.keys import SessionKey
from turnpike_core.store.sweeps import Findings, Overdue
from turnpike_core.telemetry import logs
from turnpike_core.values.text import quoted
from turnpike_relay.resources import Resources

log = logging.getLogger(__name__)

_INTERVAL = 0.5
_BRIEF_INTERVAL = 0.05
_LONGEST_PAUSE = 60


class Sweeper:
    def __init__(
        self, resources: Resources, live: Callable[[], LiveSettings], expire: Callable[[SessionKey], Awaitable[object]]
    ) -> None:
        self._resources, self._live, self._expire = resources, live, expire
        self._store, self._broker = resources.store, resources.broker
        self._findings = Findings([], [], [], Effects())

    async def run(self) -> NoReturn:
        # Each chore has its own task, so that a NATS or a blob store that hangs delays no overdue turn.
        try:
            await supervise(
                sweeping=self._repeat("sweeping the turns", self.sweep_turns),
                publishing=self._repeat("publishing lost turns again", self._publish_again),
                expiring=self._repeat("removing expired sessions", self._remove_expired),
                dropping=self._repeat("removing old turns and events", self._store.retention.drop_outlived),
                adopting=self._repeat("adopting the keys of an earlier release", self._store.retention.index),
                compressing=self._repeat("compressing events", self._compress),
                archiving=self._repeat("archiving idle sessions", self._resources.archivist.work),
                deleting=self._repeat("emptying the trash", self._empty_trash),
            )
        finally:
            self._broker.queue.needed = ()

    async def _repeat(self, work: str, chore: Callable[[], Awaitable[None]]) -> NoReturn:
        while True:
            with _item(work):
                await chore()
            await asyncio.sleep(_INTERVAL)

    async def sweep_turns(self) -> None:
        while await self._sweep_once():
            await asyncio.sleep(_BRIEF_INTERVAL)

    async def _sweep_once(self) -> bool:
        """Returns whether an account may have more turns to release, to hold or to end."""
        live, has_more = self._live(), False
        self._findings = await self._store.sweeps.look(live.pools, live.accounts)
        await self._broker.announce(self._findings.effects)
        for turn in self._findings.overdue:
            if turn.budget or self._resources.leadership.steady:
                with _item(f"ending the overdue turn {turn.key}"):
                    # `_end` runs as a task, so that the log context that it sets ends with it.
                    await self._broker.announce(effects := await asyncio.create_task(self._end(turn)))
                    has_more |= bool(turn.budget and effects.settled)
        return has_more or self._findings.unfinished

    async def _end(self, turn: Overdue) -> Effects:
        logs.about(agent=turn.agent, session_id=turn.session_id, turn_id=turn.turn_id)
        if self._may_go_on(turn) and (effects := await self._store.sweeps.requeue(turn)) is not None:
            log.warning("handler %s did not renew its lease; the turn is queued again", turn.handler_name)
            return effects
        handlers = (await self._store.fleet.overview()).handlers if turn.state == "queued" and not turn.budget else []
        outcome = _outcome(turn, handlers)
        if effects := await self._store.sweeps.settle(turn, outcome):
            log.warning("settled an overdue turn as %s", outcome.error_code or outcome.stop_reason)
        return effects or Effects()

    def _may_go_on(self, turn: Overdue) -> bool:
        if turn.stop or turn.state != "running":
            return False
        if turn.phase != "running":
            return True
        may_continue = turn.on_crash == "continue" or turn.at_rest
        return may_continue and turn.continuations < self._resources.settings.max_continuations

    async def _publish_again(self) -> None:
        self._broker.queue.needed = queues = self._findings.queues
        for pool, agent in queues if self._broker.client.is_connected else ():
            with _item(f"publishing the turns of pool {quoted(pool)} again"), suppress(*NATS_FAILURES):
                pending = await self._broker.queue.pending(pool, agent)
                await self._broker.announce(await self._store.sweeps.unclaimed(pool, agent, pending))

    async def _remove_expired(self) -> None:
        for session in self._findings.expired:
            with _item(f"expiring session {quoted(session)}"):
                await self._expire(session)

    async def _compress(self) -> None:
        while sessions := await self._store.compression.due():
            for session in sessions:
                with _item(f"compressing the events of session {quoted(session)}"):
                    await self._store.compression.compress(session, self._resources.budget.work)

    async def _empty_trash(self) -> None:
        backoff = Backoff(2 * _INTERVAL, _LONGEST_PAUSE)
        while True:
            try:
                return await self._resources.trash.empty()
            except BlobsUnavailable as error:
                report("deleting the blobs that nothing uses", error)
            await backoff.pause()


@contextmanager
def _item(work: str) -> Iterator[None]:
    """An error boundary that is silent about an outage of Redis, which the leadership reports."""
    with boundary(work), suppress(StoreUnavailable):
        yield


def _outcome(turn: Overdue, handlers: list[Presence]) -> Outcome:
    if turn.stop:
        return Outcome().aborted()
    if turn.budget:
        return Outcome().failed(BudgetExceeded(turn.budget.message))
    if turn.state == "queued" and turn.refusal:
        return Outcome().failed(AuthFailed(turn.refusal))
    if turn.state == "queued":
        advice = _advice(turn.agent, [handler for handler in handlers if handler.pool == turn.pool])
        return Outcome().failed(
            NoHandler(
                f"no handler in pool {turn.pool} took this {turn.agent} turn within {turn.waited_ms / 1000:.0f} s; "
                + advice
            )
        )
    return Outcome().failed(
        HandlerLost(
            f"handler {turn.handler_name} (pool {turn.pool}) was lost during this turn, which may be partly done; "
            "the session goes on from its last checkpoint"
        )
    )


def _advice(agent: str, handlers: list[Presence]) -> str:
    """What to do about a pool whose handlers did not take a turn."""
    for handler in handlers:
        if agent in handler.problems:
            return f"{handler.name} cannot: {handler.problems[agent]}"
    for handler in handlers:
        if agent in handler.agents and handler.running < handler.slots and not handler.draining:
            return f"{handler.name} has room, so it may be too old for this turn; see its log, and upgrade it"
    return "start one, or raise queue_seconds"
