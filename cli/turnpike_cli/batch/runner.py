"""Running a batch: find out where each job stands, follow the turns that still run, and start those that are due.

Nothing here must be written down for a later run to be safe. An attempt's id follows from its job and its number, so
Turnpike's own list of sessions says what was started, and starting an attempt twice runs it once.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import NoReturn

from turnpike_cli.batch import report
from turnpike_cli.batch.attempts import Attempt, Standing
from turnpike_cli.batch.bus import Bus
from turnpike_cli.batch.jobs import PREFIX, Job
from turnpike_cli.batch.output import Output
from turnpike_cli.batch.progress import Progress
from turnpike_cli.caller import CallFailed
from turnpike_core.agents import AGENTS
from turnpike_core.contract.replies import DiffReply
from turnpike_core.engine import Disconnected, EngineError
from turnpike_core.errors import (
    NotRestorable,
    QueueFull,
    SessionExpired,
    TurnConflict,
    TurnpikeError,
    UnknownSession,
    UnknownTurn,
    WorkspaceLost,
)
from turnpike_core.queries.diagnosis import HELD_BY_ACCOUNT, why_queued
from turnpike_core.runtime.retries import Backoff
from turnpike_core.runtime.tasks import race
from turnpike_core.store.fleet import Overview
from turnpike_core.values.jsonio import JsonObject

_POLL_MS = 1000
_PUBLISH_SECONDS = 2
_EXPLAIN_SECONDS = 5
_FULL_QUEUE_SECONDS = 3600
_LOOKUPS = 4
_GONE = (UnknownSession.code, SessionExpired.code)

Step = Callable[[Standing], Awaitable[None]]


class Batch:
    def __init__(self, jobs: list[Job], bus: Bus, output: Output, progress: Progress) -> None:
        self.standings = [Standing(job) for job in jobs]
        self.former: list[Attempt] = []
        """The attempts at rows that this directory has seen, and that the file no longer has."""
        self.surveyed = False
        self._bus, self._output, self._progress = bus, output, progress
        self._halted = False
        self._explain_at = time.monotonic() + _EXPLAIN_SECONDS

    async def survey(self) -> None:
        """Learn what earlier runs have started, and how it ended."""
        known = {attempt.id: attempt for attempt in self._output.attempts()}
        keys = {attempt.key for attempt in known.values()} | {standing.job.key for standing in self.standings}
        # An attempt is recorded before it is sent. If it never arrived, its number is still free.
        known = {name: attempt for name, attempt in known.items() if attempt.verdict != "running"}
        working = set()
        for record in await self._sessions():
            if (attempt := Attempt.named(record["session_id"])) and attempt.key in keys and attempt.id not in known:
                known[attempt.id], attempt.cost_usd = attempt, record.get("total_cost_usd")
                working |= {attempt.id} if record["status"] == "working" else set()
        by_key = {standing.job.key: standing for standing in self.standings}
        for attempt in known.values():
            if standing := by_key.get(attempt.key):
                standing.attempts[attempt.number] = attempt
            else:
                self.former.append(attempt)
                if attempt.verdict == "running" and attempt.id not in working:
                    attempt.lose("its row has left the file")
        await self._each(self.standings, self._catch_up, _LOOKUPS)
        self.surveyed = True

    async def run(self, limit: int) -> None:
        """Each job gets one more attempt at most, and none if it has one running."""
        running = [standing for standing in self.standings if standing.outcome == "running"]
        due = [standing for standing in self.standings if standing.is_due]
        with self._progress.showing(self.standings, [*running, *due]):
            await race(self._each([*running, *due], self._see_through, limit, len(running)), self._keep_publishing())
        for last in filter(None, (standing.last for standing in self.standings)):
            self._output.verify(last)  # The directory may have been deleted meanwhile.
        await self._each([each for each in self.standings if not each.obstacle], self._collect, _LOOKUPS)

    async def stop(self) -> None:
        """Stop the turns that still run, and wait until they have settled."""
        for attempt in self.former:
            if attempt.verdict == "running":
                with suppress(EngineError):  # The attempt is then reported as running.
                    await self._bus.call("stop", session_id=attempt.id, turn_id=attempt.id)
                    attempt.verdict = "stopped"
        running = [standing for standing in self.standings if standing.outcome == "running"]
        with self._progress.showing(self.standings, running):
            await self._each(running, self._stop, len(running))

    def publish(self) -> None:
        self._output.publish(self.standings, report.as_table(self.standings, self._output))

    async def _keep_publishing(self) -> NoReturn:
        published = None
        while True:
            if published != (state := [(standing.outcome, len(standing.attempts)) for standing in self.standings]):
                self.publish()
                published = state
            await asyncio.sleep(_PUBLISH_SECONDS)

    async def _each(self, standings: Iterable[Standing], step: Step, limit: int, at_once: int = 0) -> None:
        """Take the step for `limit` jobs at a time, though the first `at_once` wait for no place."""
        try:
            async with asyncio.TaskGroup() as group:
                active: set[asyncio.Task[None]] = set()
                for index, standing in enumerate(standings):
                    while index >= at_once and len(active) >= limit:
                        _, active = await asyncio.wait(active, return_when=asyncio.FIRST_COMPLETED)
                    active.add(group.create_task(self._for_one_row(step, standing)))
        except ExceptionGroup as failures:  # An outage or a full disk fails every row in the same words.
            raise failures.exceptions[0] from None

    async def _for_one_row(self, step: Step, standing: Standing) -> None:
        """An error about one row ends no other. The row's turn may be running, so it is not taken to have failed."""
        try:
            await step(standing)
        except EngineError as error:
            standing.obstacle = "unknown", error.code, error.message

    async def _sessions(self) -> list[JsonObject]:
        records: list[JsonObject] = []
        cursor = None
        while True:
            try:
                page = await self._bus.call("sessions::list", prefix=PREFIX, cursor=cursor)
            except EngineError as error:
                raise CallFailed(f"cannot list the sessions of earlier runs: {error}") from None
            records += page["sessions"]
            if not (cursor := page["next_cursor"]):
                return records

    async def _catch_up(self, standing: Standing) -> None:
        for attempt in standing.attempts.values():
            if attempt.verdict == "running":
                await self._look(standing, attempt, wait_ms=0)
        await self._collect(standing)

    async def _see_through(self, standing: Standing) -> None:
        if standing.is_due and self._halted:
            return
        standing.activity = "starting"
        await self._for_one_row(self._start_and_follow, standing)
        standing.activity = ""
        self._progress.finished(standing)
        if standing.last and standing.last.verdict == "unchecked":
            self._halt("No more rows are started, since their checks would not run either.")

    async def _stop(self, standing: Standing) -> None:
        assert standing.last
        await self._bus.call("stop", session_id=standing.last.id, turn_id=standing.last.id)
        await self._see_through(standing)

    async def _start_and_follow(self, standing: Standing) -> None:
        if standing.is_due:
            await self._start(standing)
        while (last := standing.last) and standing.outcome == "running":
            await self._look(standing, last, wait_ms=_POLL_MS)
        if not standing.obstacle:
            await self._collect(standing)

    async def _start(self, standing: Standing) -> None:
        job, number = standing.job, max(standing.attempts, default=0) + 1
        backoff = Backoff(0.2, 5, _FULL_QUEUE_SECONDS)
        while True:
            attempt = standing.attempts[number] = Attempt(key=job.key, number=number)
            self._output.keep(attempt)
            try:
                await self._bus.call("start", **job.request, session_id=attempt.id, turn_id=attempt.id)
                return
            except EngineError as error:
                if error.code == TurnConflict.code:  # Another copy has started it, with other flags.
                    return
                if error.code == TurnpikeError.code:  # The relay met a fault, perhaps after it had admitted the turn.
                    raise
                del standing.attempts[number]
                if error.code == SessionExpired.code:
                    number += 1
                    continue
                if error.code == QueueFull.code:
                    self._hold_up(standing, "queued", f"Waiting for room: {error.message}")
                    if await backoff.pause():
                        continue
                    self._halt("No more rows are started, since the queue stays full.")
                standing.obstacle = "not_admitted", error.code, error.message
                return

    async def _look(self, standing: Standing, attempt: Attempt, wait_ms: int) -> None:
        if (turn := await self._turn(attempt, wait_ms)) is None:
            attempt.lose("its turn is no longer known to Turnpike")
        elif turn["outcome"]:
            attempt.settle(turn, checked="check" in standing.job.request)
        else:
            attempt.cost_usd = turn.get("cost_usd")
            await self._show_state(standing, attempt, turn)
            return
        self._output.keep(attempt)

    async def _turn(self, attempt: Attempt, wait_ms: int) -> JsonObject | None:
        """A turn's id expires long before its session's list of turns does."""
        try:
            turn: JsonObject = await self._bus.call("result", turn_id=attempt.id, wait_ms=wait_ms)
            return turn
        except EngineError as error:
            if error.code != UnknownTurn.code:
                raise
        try:
            turns: list[JsonObject] = (await self._bus.call("turns::list", session_id=attempt.id, limit=1))["turns"]
        except EngineError as error:
            if error.code not in _GONE:
                raise
            return None
        return next((turn for turn in turns if turn["turn_id"] == attempt.id and turn["outcome"]), None)

    async def _collect(self, standing: Standing) -> None:
        """Fetch the last attempt's patch, unless it is here already."""
        attempt = standing.last
        if not attempt or attempt.verdict in ("running", "lost") or attempt.files_changed is not None:
            return
        try:
            diff = await self._diff(attempt)
        except EngineError as error:
            if attempt.verdict != "succeeded":  # Such a turn may never have had a workspace.
                return
            if error.code not in (*_GONE, WorkspaceLost.code):
                raise
            attempt.lose(f"its patch is gone: {error.message}")
            self._output.keep(attempt)
        else:
            attempt.take_diff(diff, AGENTS[self._bus.agent].contract.permission_field)
            self._output.keep(attempt, diff["patch"] if attempt.has_patch else None)

    async def _diff(self, attempt: Attempt) -> DiffReply:
        """The changes that were checked, whatever people have done in the session since, for as long as it has them."""
        try:
            diff: DiffReply = await self._bus.call("workspace::diff", session_id=attempt.id, turn_id=attempt.id)
        except EngineError as error:
            if error.code not in (NotRestorable.code, UnknownTurn.code):
                raise
            diff = await self._bus.call("workspace::diff", session_id=attempt.id)
        return diff

    async def _show_state(self, standing: Standing, attempt: Attempt, turn: JsonObject) -> None:
        if turn["state"] == "needs_input":
            remark = f"{standing.job.name} waits for a person; see `turnpike inputs {attempt.id}`."
            self._hold_up(standing, "waits for a person", remark)
        elif turn.get("held_by") == "account":
            self._hold_up(standing, "queued", f"A row waits: {HELD_BY_ACCOUNT}.")
        else:
            standing.activity = turn["state"]
        if standing.activity == "queued" and time.monotonic() >= self._explain_at:
            self._explain_at = time.monotonic() + _EXPLAIN_SECONDS
            with suppress(EngineError, Disconnected, CallFailed):  # This caller may not be allowed to see the fleet.
                overview = Overview.model_validate(await self._bus.call_once("turnpike::fleet"))
                if why := why_queued(overview, turn["pool"], self._bus.agent):
                    self._progress.tell_once(f"Waiting for a handler in pool {turn['pool']}: {why}.")

    def _hold_up(self, standing: Standing, activity: str, remark: str) -> None:
        standing.activity = activity
        self._progress.tell_once(remark)

    def _halt(self, remark: str) -> None:
        self._halted = True
        self._progress.tell_once(remark)
