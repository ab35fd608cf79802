"""What the active relay does when time runs out: for a lease, for a queued turn, for a session."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from turnpike_core import logs
from turnpike_core.broker.queue import NATS_FAILURES
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import BlobsUnavailable, HandlerLost, NoHandler, StoreUnavailable
from turnpike_core.store.effects import Effects
from turnpike_core.store.fleet import Presence
from turnpike_core.store.keys import SessionKey
from turnpike_core.store.sweeps import Findings, Overdue
from turnpike_core.tasks import race
from turnpike_relay.parts import Parts

log = logging.getLogger(__name__)

_INTERVAL = 0.5


class Sweeper:
    def __init__(
        self, parts: Parts, live: Callable[[], LiveSettings], expire: Callable[[SessionKey], Awaitable[object]]
    ) -> None:
        self._parts, self._live, self._expire = parts, live, expire
        self._store, self._broker = parts.store, parts.broker
        self._findings = Findings([], [], [], [], Effects())

    async def run(self) -> Any:
        # Apart, so that a NATS or a blob store that hangs holds up no lease.
        await race(*map(self._repeat, (self.sweep_turns, self._publish_again, self._remove_expired)))

    async def _repeat(self, chore: Callable[[], Awaitable[None]]) -> Any:
        while True:
            try:
                await chore()
            except StoreUnavailable:
                pass
            except Exception:  # what is stored would take down this relay, and then its successor
                log.exception("a sweep failed")
            await asyncio.sleep(_INTERVAL)

    async def sweep_turns(self) -> None:
        self._findings = await self._store.sweeps.look(self._live().pools)
        await self._broker.announce(self._findings.effects)
        for turn in self._findings.overdue:
            if self._parts.leadership.steady:
                await self._broker.announce(await asyncio.create_task(self._end(turn)))  # a task, for its log context

    async def _end(self, turn: Overdue) -> Effects:
        logs.about(agent=turn.agent, session_id=turn.session_id, turn_id=turn.turn_id)
        if self._may_go_on(turn) and (effects := await self._store.sweeps.requeue(turn)) is not None:
            log.warning("handler %s did not renew its lease; the turn is queued again", turn.handler_name)
            return effects
        outcome = _outcome(turn, (await self._store.fleet.overview()).handlers)
        log.warning("settling an overdue turn as %s", outcome.error_code or outcome.stop_reason)
        return await self._store.sweeps.settle(turn, outcome)

    def _may_go_on(self, turn: Overdue) -> bool:
        if turn.stop or turn.state != "running":
            return False
        if turn.phase != "running":
            return True
        return turn.on_crash == "continue" and turn.continuations < self._parts.settings.max_continuations

    async def _publish_again(self) -> None:
        for pool, agent in self._findings.queues if self._broker.problem is None else ():
            with suppress(*NATS_FAILURES):
                pending = await self._broker.queue.pending(pool, agent)
                await self._broker.announce(await self._store.sweeps.unclaimed(pool, agent, pending))

    async def _remove_expired(self) -> None:
        findings = self._findings
        for session in findings.expired:
            await self._expire(session)
        for prefix in findings.trash:
            with suppress(BlobsUnavailable):
                await self._parts.blobs.delete_prefix(prefix)
                await self._store.sessions.trash_emptied(prefix)


def _outcome(turn: Overdue, handlers: list[Presence]) -> Outcome:
    if turn.stop:
        return Outcome().aborted()
    if turn.state == "queued":
        broken = (h for h in handlers if h.pool == turn.pool and turn.agent in h.problems)
        advice = next(
            (f"{h.name} cannot: {h.problems[turn.agent]}" for h in broken), "start one, or raise queue_seconds"
        )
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
