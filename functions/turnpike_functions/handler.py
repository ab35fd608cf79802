"""The handler's loop: fill free slots with turns, keep their leases, and drain."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

from turnpike_core.broker import Broker, Pulled
from turnpike_core.config.settings import Settings
from turnpike_core.contract.accounts import SpentBudget
from turnpike_core.errors import BudgetExceeded, LeaseLost, StoreUnavailable, TurnpikeError
from turnpike_core.probes import Probes
from turnpike_core.runtime.boundaries import boundary, report
from turnpike_core.runtime.retries import Backoff
from turnpike_core.runtime.tasks import Background, Shutdown, forever, race, restarting, supervise, within
from turnpike_core.runtime.threads import in_thread
from turnpike_core.store import Store
from turnpike_core.store.claims import Claim, Offer, Preview
from turnpike_core.store.effects import Effects
from turnpike_core.store.fleet import Presence
from turnpike_core.store.keys import TurnKey, agent_of
from turnpike_core.store.leases import Lease
from turnpike_core.telemetry import logs
from turnpike_core.values.units import KiB
from turnpike_functions.agents.driver import Driver
from turnpike_functions.hosts.base import Host
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.inbox import Fail, HandOver, LeaseRevoked, Stop
from turnpike_functions.turn.resolve import needs_workspace
from turnpike_functions.turn.run import Machine, run_turn
from turnpike_functions.understanding import not_understood

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1
_LONGEST_LEAVE_SECONDS = 60
_SMALL_REQUEST_BYTES = 32 * KiB  # A larger one is checked in a thread, since one full of images can take a second.


class Handler:
    """A handler waits for Redis, serves until it is told to shut down or has done its share, and then drains."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        broker: Broker,
        probes: Probes,
        host: Host,
        drivers: Mapping[str, Driver],
        machine: Machine,
        shutdown: Shutdown,
    ) -> None:
        self.id = machine.health.handler_id
        self.store_problem: str | None = "waiting for Redis"
        self._settings, self._store, self._broker, self._host = settings, store, broker, host
        self._drivers, self._machine, self._health, self._shutdown = drivers, machine, machine.health, shutdown
        self._probes = probes
        self._attempts: list[Attempt] = []
        self._slots_taken = Counter[str]()  # These are counted by agent.
        self._claims = 0  # Like the slots, this includes the claims that are under way.
        self._idle_since = time.monotonic()
        self._work = Background()
        self._changed = asyncio.Event()
        self._beat_now = asyncio.Event()
        self._handing_over = False
        self._left_until = 0.0  # By then, the last of the turns that were left to others may come round again.
        self._health.on_change = probes.on_change = self._changed_for_all
        broker.queue.needed = [(settings.pool, agent) for agent in settings.agents]

    async def run(self) -> None:
        await self._broker.hear_stops(self.id, self._stop)
        await self._broker.hear_nudges(self.id, self._beat_now.set)  # The heartbeat finds what a nudge is about.
        await self._broker.answer_offers(self.id, self._offered)
        try:
            await supervise(serving=self._serve(), heartbeat=restarting(self._keep_leases))
        finally:
            await self._work.cancel()
        with boundary("leaving the fleet"), suppress(StoreUnavailable):
            await self._store.fleet.leave(self.id)

    def presence(self) -> Presence:
        obstacles = {agent: found for agent in self._settings.agents if (found := self._obstacle(agent))}
        unsaved = dict.fromkeys(self._settings.agents, why) if (why := self._probes.workspace_obstacle) else {}
        return Presence(
            id=self.id,
            name=self._settings.process_name,
            pool=self._settings.pool,
            slots=self._settings.slots,
            running=len(self._attempts),
            warm=len(self._machine.warm),
            draining=self._shutdown.asked.is_set(),
            can_drain=True,
            agents=[agent for agent in self._settings.agents if agent not in obstacles],
            problems=self._health.doubts | unsaved | obstacles,
        )

    def _obstacle(self, agent: str) -> str | None:
        return self._health.problems.get(agent) or self._probes.obstacle(agent)

    async def _serve(self) -> None:
        pulls = {f"{agent} queue": restarting(partial(self._pull, agent)) for agent in self._settings.agents}
        await supervise(**pulls, shutdown=self._shutdown.asked.wait(), share=self._until_used_up())
        self._begin_drain()
        log.info("draining, with %d turns running", len(self._attempts))
        self._changed_for_all()
        await self._machine.warm.close()
        await race(self._work.finished(), self._hand_over_in_time())

    def _begin_drain(self) -> None:
        if not self._shutdown.asked.is_set():  # Asking twice would hurry the drain, as a second signal does.
            self._shutdown.ask()

    async def _hand_over_in_time(self) -> NoReturn:
        """Turns get half of the drain to finish, then leave off between tool calls, and at last are interrupted."""
        seconds = self._settings.drain_seconds
        await self._shutdown.after(seconds / 2)
        log.info("handing over %d turns", len(self._attempts))
        self._hand_over(HandOver())
        await self._shutdown.after(seconds - min(30, seconds / 4), hurried=1)
        self._hand_over(HandOver(at_once=True))
        await forever()

    def _hand_over(self, message: HandOver) -> None:
        self._handing_over = True
        for attempt in self._attempts:
            attempt.inbox.put(message)

    async def _until_used_up(self) -> None:
        """Returns when a one-shot handler has done its share."""
        turns, seconds = self._settings.exit_after_turns, self._settings.exit_when_idle
        self._idle_since = time.monotonic()  # Waiting for the servers was not idling.
        while True:
            idle_for = None if self._slots_taken.total() else time.monotonic() - self._idle_since
            if idle_for is not None and ((turns and self._claims >= turns) or (seconds and idle_for >= seconds)):
                return
            await within(seconds - idle_for if seconds and idle_for is not None else None, self._changed)

    def _wants(self, agent: str) -> bool:
        """Whether this handler takes the agent's turns at all, whatever its slots."""
        usable = agent in self._settings.agents and not self._obstacle(agent)
        return usable and not (self.store_problem or self._shutdown.asked.is_set())

    def _has_room(self, agent: str) -> bool:
        if self._slots_taken[agent] and self._health.one_at_a_time(agent):
            return False
        return self._slots_taken.total() < self._settings.slots and self._claims != self._settings.exit_after_turns

    async def _pull(self, agent: str) -> NoReturn:
        while True:
            while not self._wants(agent):
                await self._changed.wait()
            async with self._broker.queue.pulling(self._settings.pool, agent) as take:
                while self._wants(agent):
                    if not self._has_room(agent):
                        await self._changed.wait()
                    elif (pulled := await take()) is None:
                        continue
                    elif agent_of(pulled.turn) != agent:  # No relay puts another agent's turn in this queue.
                        await pulled.done()
                    elif self._take_slot(agent):
                        self._work.start("claiming a turn", self._claim_pulled(pulled))
                    else:  # The slot went to an offer, or to another agent, while the pull was open.
                        await pulled.give_back()

    async def _claim_pulled(self, pulled: Pulled) -> None:
        if await self._claim(pulled.turn):
            await pulled.done()
        else:
            await pulled.give_back(max(_RETRY_SECONDS, self._left_until - time.monotonic()))

    async def _offered(self, turn: TurnKey) -> bool:
        if not self._take_slot(agent_of(turn)):
            return False
        served = [agent for agent in self._settings.agents if self._wants(agent)]
        offer = Offer(served, spare_slots=self._settings.slots - self._slots_taken.total())
        return await self._work.start("claiming a turn", self._claim(turn, offer))  # A drain waits for the claim.

    def _take_slot(self, agent: str) -> bool:
        if free := self._wants(agent) and self._has_room(agent):
            self._slots_taken[agent] += 1
            self._claims += 1
        return free

    def _free_slot(self, agent: str) -> None:
        self._slots_taken[agent] -= 1
        self._note_change()

    async def _claim(self, key: TurnKey, offer: Offer | None = None) -> bool:
        """Claim and start a turn in a slot that is already taken. False if the turn is left queued."""
        leases, lease, started = self._store.leases, Lease(key), False
        began = time.monotonic()
        try:
            if (preview := await leases.preview(key)) is None:
                return True
            if await self._is_for_another(key, preview):
                self._pace_leaving(began)
                return False
            claim, effects = await leases.claim(lease, preview, self.id, self._settings.process_name, offer)
            if isinstance(claim, Claim):
                attempt = Attempt(claim, lease, self._settings, self._store, self._broker, self._host)
                earlier = [other for other in self._attempts if other.claim.session == claim.session]
                self._attempts.append(attempt)
                self._work.start(f"running turn {key}", self._run(attempt, earlier))
                started = True
        except Exception as error:
            report(f"claiming turn {key}", error)
            return False
        finally:
            if not started:
                self._claims -= 1
                self._free_slot(agent_of(key))
        await self._broker.announce(effects)
        return claim != "not_now"

    async def _is_for_another(self, key: TurnKey, preview: Preview) -> bool:
        agent, health = agent_of(key), self._health
        contract = self._drivers[agent].entry.contract
        examine = partial(not_understood, contract, preview)
        if unknown := examine() if preview.size <= _SMALL_REQUEST_BYTES else await in_thread(examine):
            advice = "Such turns are left for a handler of a newer release, so upgrade this one"
            report("understanding a turn", TurnpikeError(f"turn {key}: {unknown[:300]}. {advice}"))
            return True
        cannot_be_saved = bool(self._probes.workspace_obstacle) and await in_thread(needs_workspace, preview, contract)
        return cannot_be_saved or self.id in preview.refused_by or bool(preview.refused_by and agent in health.doubts)

    def _pace_leaving(self, began: float) -> None:
        """NATS delivers a message that was given back before any new one, so many of them must come round slowly.

        Each is delayed by twice the time that reading it took, which leaves half of the time for other turns.
        """
        now = time.monotonic()
        self._left_until = min(max(now, self._left_until) + 2 * (now - began), now + _LONGEST_LEAVE_SECONDS)

    async def _run(self, attempt: Attempt, earlier: list[Attempt]) -> None:
        logs.about(agent=attempt.agent, session_id=attempt.claim.record.session_id, turn_id=attempt.claim.turn_id)
        log.debug("claimed a turn")
        effects = Effects()
        try:
            for other in earlier:  # An earlier turn of the session has lost its lease, and may not have heard yet.
                other.inbox.put(LeaseRevoked())
                await other.over.wait()
            if self._handing_over:
                attempt.inbox.put(HandOver())
            with attempt.span:
                effects = await run_turn(attempt, self._drivers[attempt.agent], self._machine)
        except LeaseLost:
            log.warning("the lease was revoked; the agent is ended, and nothing more is written")
        finally:
            attempt.over.set()
            self._attempts.remove(attempt)
            self._idle_since = time.monotonic()
            # The slot is freed before the announcement, which may offer this handler the session's next turn.
            self._free_slot(attempt.agent)
        await self._broker.announce(effects)

    def _stop(self, key: TurnKey) -> None:
        stopped = [attempt for attempt in self._attempts if attempt.lease.turn == key]
        for attempt in stopped:
            attempt.inbox.put(Stop())
        if not stopped:
            self._beat_now.set()  # The turn's claim may be on its way back from Redis.

    async def _keep_leases(self) -> NoReturn:
        """One heartbeat renews every lease. Without it the guard pauses the agents when their deadlines pass."""
        backoff = Backoff(self._settings.lease_seconds / 8, min(0.25, self._settings.lease_seconds / 8))
        while True:
            self._beat_now.clear()
            attempts = list(self._attempts)
            try:
                heartbeat = await self._store.leases.renew([attempt.lease for attempt in attempts], self.presence())
            except StoreUnavailable as error:
                self._note_store(self._store.database.problem(error))
                await backoff.pause()
                continue
            self._note_store(None)
            if heartbeat.must_drain:
                self._begin_drain()
            for attempt in attempts:
                answer = heartbeat.answers[attempt.lease.token]
                if answer == "lost":
                    attempt.inbox.put(LeaseRevoked())
                    continue
                attempt.lease_renewed()
                if answer == "stop":
                    attempt.inbox.put(Stop())
                elif isinstance(answer, SpentBudget):
                    attempt.inbox.put(Fail(BudgetExceeded(answer.message)))
                elif answer == "mail":
                    attempt.inbox.has_mail.set()
            await within(self._settings.lease_seconds / 3, self._beat_now)

    def _note_store(self, problem: str | None) -> None:
        if bool(problem) != bool(self.store_problem):
            log.log(logging.WARNING if problem else logging.DEBUG, problem or "Redis answers")
            self.store_problem = problem
            self._note_change()

    def _changed_for_all(self) -> None:
        self._beat_now.set()
        self._note_change()

    def _note_change(self) -> None:
        changed, self._changed = self._changed, asyncio.Event()
        changed.set()
