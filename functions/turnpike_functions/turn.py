"""One claimed turn, from its lease to its end."""

import asyncio
import errno
import logging
import time
from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from enum import Enum
from typing import NoReturn

from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import (
    AgentIdle,
    AgentStartFailed,
    AuthFailed,
    DiskFull,
    DiskLimitExceeded,
    DurationExceeded,
    HandlerLost,
    InvalidRequest,
    LeaseLost,
    TranscriptNotSaved,
    TurnFailed,
)
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.tasks import Background, forever, race, within
from turnpike_core.runtime.threads import in_thread
from turnpike_core.store.effects import Effects
from turnpike_core.store.keys import agent_of
from turnpike_core.store.leases import Claim, Lease, RolledBack
from turnpike_core.telemetry.tracing import Span
from turnpike_functions.agents.base import Ending, Launch, Process
from turnpike_functions.cache import CacheEntry
from turnpike_functions.checkpoints import Checkpoints, despite_blob_outage
from turnpike_functions.disk import disk_usage
from turnpike_functions.parts import Parts
from turnpike_functions.plan import Plan, make_plan
from turnpike_functions.reporter import Reporter
from turnpike_functions.stage import Stage

log = logging.getLogger(__name__)

_INTERRUPT_SECONDS = 3  # for an agent to say what it has spent, before it is killed
_DISK_SECONDS = 1.0
_DISK_REST = 50  # the pause after a measurement, as a multiple of its duration
_MAX_REFUSALS = 4  # handlers that one turn is tried on: if so many are refused, the cause is in the request


class Cut(Enum):
    """Why a turn is ended early, other than by a failure."""

    STOP = "stop"
    HAND_OVER = "hand over"


class Turn:
    def __init__(self, parts: Parts, lease: Lease, claim: Claim) -> None:
        self.lease = lease
        self.revoked = asyncio.Event()
        self.over = asyncio.Event()
        self._parts, self._claim = parts, claim
        self._agent = agent_of(claim.session)
        self._span = Span(
            "turn",
            claim.trace,
            agent=self._agent,
            session_id=claim.record.session_id,
            turn_id=claim.turn_id,
            handler=parts.name,
        )
        self._stage = Stage(parts, lease, claim)
        self._reporter = Reporter(
            parts.store, parts.broker, lease, claim, self._span.trace, parts.settings.max_feed_bytes
        )
        self._checkpoints: Checkpoints | None = None
        self._errands = Background()
        self._process: Process | None = None  # from the moment that it may have been prompted
        self._uses_own_login = self._saved = False
        self._cut: Cut | TurnFailed | None = None
        self._was_cut = asyncio.Event()
        self._began = time.monotonic()
        self._ending = False

    async def run(self) -> Effects:
        """Raises `LeaseLost` if the turn is no longer ours. Its agent is ended however this ends."""
        with self._span:
            try:
                return await race(self._live(), self._until_revoked(), self._limit_disk())
            finally:
                await self._clear_away()
                self.over.set()

    async def _live(self) -> Effects:
        async with AsyncExitStack() as stack:
            try:
                plan = make_plan(self._parts.agents[self._agent].contract, self._claim)
                entry = await stack.enter_async_context(
                    self._parts.cache.using(self._claim.session, self._claim.incarnation)
                )
                stack.callback(self._limit_duration(plan).cancel)
                self._uses_own_login = self._parts.settings.require_login and not plan.may_bring_login
                if ready := await self._prepare(plan, entry):
                    ending = await self._judge_login(await self._converse(*ready, entry))
                else:
                    ending = self._as_cut(Ending(Outcome(), unfinished=True))
            except LeaseLost:
                raise
            except Exception as error:
                ending = await self._failed(error)
            await self._clear_away()
            if ending.outcome.error_code == DiskLimitExceeded.code:
                with boundary("deleting a workspace that is past max_session_disk_bytes"):
                    await self._parts.workspaces.forget(self._claim.session)
        return await self._end(ending)

    async def _clear_away(self) -> None:
        with boundary("clearing away after a turn"):
            await self._stage.end_agent()
            await self._errands.finished()  # a checkpoint that was cancelled may still be writing in a thread
            await self._stage.strike(saved=False)

    def cut(self, why: Cut | TurnFailed) -> None:
        """End the turn early. The first reason stands, except that any other beats handing over."""
        if self._cut in (None, Cut.HAND_OVER):
            self._cut = why
            self._was_cut.set()

    def hand_over(self) -> None:
        """Leave the rest of the turn to another handler, at the next point where nothing is lost by it."""
        if self._process:
            self._process.hand_over()
        else:
            self.cut(Cut.HAND_OVER)

    def renewed(self) -> None:
        self._stage.renewed()

    def revoke(self) -> None:
        if not self._ending:  # then the lease is gone because we have ended it, or the script will tell us
            self.revoked.set()

    async def _until_revoked(self) -> NoReturn:
        await self.revoked.wait()
        raise LeaseLost(f"the lease of turn {self.lease.turn} was revoked")

    async def _prepare(self, plan: Plan, entry: CacheEntry) -> tuple[Launch, Process] | None:
        """An agent that may now be given the prompt, or None if the turn was cut first."""
        with Span("start agent", self._span.trace) as span:
            ready = await race(self._stage.set(plan, entry), self._until_cut())
            span.note(warm=self._stage.was_warm)
        if ready is None or self._cut:
            return None
        launch, process, mirror = ready
        leases = self._parts.store.leases
        self._process = process  # a hand-over during the script below must find a prompted turn
        if not await leases.prompted(
            self.lease,
            model=plan.sticky_model,
            cwd=plan.sticky_cwd,
            subdir=plan.subdir,
            new_conversation=plan.new_conversation,
        ):
            self.cut(Cut.STOP)
            return None
        self._checkpoints = Checkpoints(
            leases, self.lease, process, mirror, self._stage.workspace, self._may_have_acted
        )
        return launch, process

    def _may_have_acted(self) -> bool:
        return self._reporter.tools_ran or bool(self._process and self._process.acts_unseen)

    async def _until_cut(self) -> None:
        await self._was_cut.wait()

    async def _converse(self, launch: Launch, process: Process, entry: CacheEntry) -> Ending:
        """Run the agent, storing its events and checkpoints as they come, then save what is left."""
        assert self._checkpoints
        agent_done = asyncio.Event()
        writer = self._errands.start("storing events", self._or_cut(self._reporter.write()))
        saver = self._errands.start("saving checkpoints", self._or_cut(self._checkpoints.run(agent_done)))
        try:
            try:
                ending = await race(process.run(launch, self._reporter), self._supervise(process, entry))
            except Exception as error:  # whatever it is, the work so far is saved
                ending = Ending(Outcome().failed(_named(error)))
            ending = self._as_cut(ending)
            agent_done.set()
            self._reporter.close()
            with suppress(OSError):
                entry.note(process.native_id)
            return await self._save(ending, self._checkpoints, process, writer, saver)
        finally:
            writer.cancel()
            saver.cancel()

    async def _or_cut(self, errand: Awaitable[None]) -> TurnFailed | None:
        try:
            await errand
        except LeaseLost:
            self.revoke()
        except Exception as error:
            self.cut(failure := _named(error))
            return failure
        return None

    async def _supervise(self, process: Process, entry: CacheEntry) -> Ending:
        """Watch for silence, and interrupt the agent when the turn is cut. Returns if the agent does not react."""
        reporter, limit = self._reporter, self._parts.settings.idle_seconds
        reporter.heard_at = looked_at = time.monotonic()
        answered = False
        while not await within(min(0.2, limit), self._was_cut):
            if reporter.tools_ran and self._uses_own_login and not answered:
                self._parts.health.login_accepted(self._agent)  # a long turn need not end to show that
                answered = True
            with suppress(OSError):
                entry.note(process.native_id)
            now = time.monotonic()
            # An agent that the guard has paused is not idle, and nor is one whose command is still running.
            busy = now > self.lease.deadline
            may_be_busy = reporter.in_tool or process.acts_unseen
            if not busy and may_be_busy and now - max(reporter.heard_at, looked_at) > limit / 10:
                looked_at, busy = now, bool(await self._stage.commands())
            if busy:
                reporter.heard_at = now
            elif now - reporter.heard_at > limit:
                self.cut(AgentIdle(f"the agent was silent for {limit:g} s (idle_seconds) with no command running"))
        with suppress(TimeoutError):
            async with asyncio.timeout(_INTERRUPT_SECONDS):
                await process.interrupt()
                await forever()
        return Ending(Outcome().aborted())

    def _limit_duration(self, plan: Plan) -> asyncio.Handle:
        loop = asyncio.get_running_loop()
        if plan.max_duration_ms is None:
            return asyncio.Handle(lambda: None, (), loop)
        error = DurationExceeded(f"the turn ran for {plan.max_duration_ms} ms, which is its max_duration_ms")
        return loop.call_later((plan.max_duration_ms - self._claim.running_ms) / 1000, self.cut, error)

    async def _limit_disk(self) -> NoReturn:
        limit, pause = self._parts.settings.max_session_disk_bytes, _DISK_SECONDS
        while True:
            await asyncio.sleep(pause)
            began = time.monotonic()
            with boundary("measuring a turn's disk"):
                used = await asyncio.shield(self._disk_used())  # so that the turn's end does not wait for `du`
                if used > limit:
                    self.cut(
                        DiskLimitExceeded(
                            f"the turn's workspace and temporary files take {used} bytes, and max_session_disk_bytes "
                            f"is {limit}; its ignored files are dropped. Have it write less, or raise the limit"
                        )
                    )
            pause = max(_DISK_SECONDS, _DISK_REST * (time.monotonic() - began))

    async def _disk_used(self) -> int:
        started = self._stage.started
        scratch = await in_thread(disk_usage, started.scratch) if started else 0
        return scratch + await self._parts.workspaces.size(self._claim.session)

    def _as_cut(self, ending: Ending) -> Ending:
        """The ending, given why the turn was cut. An agent that finished before it noticed has simply finished."""
        outcome = ending.outcome
        if self._cut is None or (outcome.stop_reason == "end" and not outcome.is_error and not ending.unfinished):
            return ending
        if self._cut is Cut.HAND_OVER:
            return Ending(outcome, unfinished=not outcome.is_error)
        return Ending(outcome.aborted() if self._cut is Cut.STOP else outcome.failed(self._cut))

    async def _save(
        self,
        ending: Ending,
        checkpoints: Checkpoints,
        process: Process,
        writer: Awaitable[TurnFailed | None],
        saver: Awaitable[object],
    ) -> Ending:
        """Bring the agent to rest and store the turn's end. What cannot be stored is not reported as a success."""
        stage, outcome = self._stage, ending.outcome
        went_well = not outcome.is_error and outcome.stop_reason != "aborted"
        try:
            if commands := await stage.commands() if self._may_have_acted() else []:
                outcome = outcome.model_copy(update={"ended_commands": sorted({*outcome.ended_commands, *commands})})
            if went_well:
                await saver
                growth = await checkpoints.growth_up_to(ending.last_mark)
            keep = went_well and not (ending.unfinished or commands or self._cut) and process.reusable
            await stage.rest_agent(keep=keep)
            if not went_well:
                await saver
                growth = await checkpoints.growth()
            await despite_blob_outage(lambda: checkpoints.save(growth))
            self._saved = True
            if unwritten := await writer:
                raise unwritten
            await stage.strike(saved=True)
        except LeaseLost:
            raise
        except Exception as error:
            await stage.end_agent()
            await writer
            await saver
            return Ending(outcome if outcome.is_error else outcome.failed(_named(error)))
        return replace(ending, outcome=outcome)

    async def _judge_login(self, ending: Ending) -> Ending:
        """A turn in which the model's API refused this handler's login goes on at a sound handler, if there is one."""
        outcome, health, refused_by = ending.outcome, self._parts.health, self._claim.refused_by
        if self._uses_own_login and outcome.stop_reason == "end" and not outcome.is_error:
            health.login_accepted(self._agent)
        if not self._uses_own_login or outcome.error_code != AuthFailed.code:
            return ending
        # A request that every login is refused for must not cast doubt on one handler after another.
        if not refused_by:
            await health.login_refused(self._agent)
        may_move = self._saved and len(refused_by) + 1 < _MAX_REFUSALS
        if not (may_move and await health.has_sound_peer(self._agent, refused_by)):
            return ending
        # The refused request is not one of the turn's `max_turns`.
        return Ending(outcome.model_copy(update={"num_turns": max(0, outcome.num_turns - 1)}), unfinished=True)

    async def _failed(self, error: Exception) -> Ending:
        """A turn that this handler could not start goes back to the queue if the fault is the handler's."""
        failure = _named(error)
        may_be_ours = self._process is None and isinstance(failure, AgentStartFailed | DiskFull | _Unforeseen)
        is_ours = may_be_ours and await self._parts.health.check(self._agent) is not None
        return Ending(Outcome().failed(failure), unfinished=is_ours)

    async def _end(self, ending: Ending) -> Effects:
        leases, outcome = (
            self._parts.store.leases,
            ending.outcome.warned([*self._claim.spec.warnings, *self._claim.warnings, *self._stage.warnings]),
        )
        self._ending = True
        if ending.unfinished:
            refused = outcome.error_code == AuthFailed.code
            refused_by = (*self._claim.refused_by, self._parts.health.handler_id) if refused else ()
            match await leases.requeue(self.lease, outcome, refused_by):
                case Effects() as effects:
                    log.info("handed the turn over")
                    return effects
                case "stopped":
                    outcome = outcome.aborted()
                case _ if not outcome.is_error:
                    outcome = outcome.failed(HandlerLost(f"handler {self._parts.name} shut down as the turn began"))
        try:
            effects = await leases.settle(self.lease, outcome)
        except RolledBack:
            outcome = await self._saved_again(outcome)
            effects = await leases.settle(self.lease, outcome)
        log.info(
            "settled the turn: %s, after %.2f s",
            outcome.error_code or outcome.stop_reason,
            time.monotonic() - self._began,
        )
        self._span.note(stop_reason=outcome.stop_reason, cost_usd=outcome.cost_usd)
        self._span.end((outcome.error_code or "error") if outcome.is_error else None)
        return effects

    async def _saved_again(self, outcome: Outcome) -> Outcome:
        assert self._checkpoints
        try:
            await self._checkpoints.save_whole()
        except (TurnFailed, OSError) as error:
            return outcome.failed(TranscriptNotSaved(f"Redis lost the turn's checkpoint, and then: {error}"))
        return outcome


class _Unforeseen(TurnFailed):
    pass


def _named(error: Exception) -> TurnFailed:
    if isinstance(error, TurnFailed):
        return error
    if isinstance(error, InvalidRequest):
        return AgentStartFailed(f"a relay of an earlier release admitted a request that this one refuses: {error}")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull(f"the handler's disk is full ({error}); free some space on it")
    log.error("the turn failed unexpectedly", exc_info=error)
    return _Unforeseen(f"the handler failed with {type(error).__name__}; its log has the details")
