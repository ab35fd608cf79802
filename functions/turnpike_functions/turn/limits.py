"""The limits on a turn's duration, disk, memory and processes.

Each sends the turn a `Fail` when it is exceeded, unless ending one of the agent's commands is enough.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from pathlib import PurePath
from typing import Any, NoReturn

from turnpike_core.contract.turns import TurnWarning
from turnpike_core.errors import DiskLimitExceeded, DurationExceeded, MemoryLimitExceeded, ProcessLimitExceeded
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.tasks import Background
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots.scrub import scrub_credentials
from turnpike_functions.cache import Cache
from turnpike_functions.disk import disk_usage
from turnpike_functions.guard import table
from turnpike_functions.guard.meter import Meter, Overstep, Resource
from turnpike_functions.guard.pace import Pace
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.ending import ending_so_far
from turnpike_functions.turn.inbox import Fail
from turnpike_functions.turn.resolve import ResolvedTurn
from turnpike_functions.workspaces import Workspaces

_HELD_POLL_SECONDS = 0.1
_DISK_SECONDS = 1.0
_DISK_REST = 50  # The pause after a measurement is this multiple of its duration.
_STEADY_SECONDS, _RISING_SECONDS = 1.0, 0.25
_TOTALS = {"memory": table.machine_bytes, "processes": table.machine_threads}
_GRACE_SECONDS = 1.0  # An agent that is itself too large has this long to say what it has spent.


def limiting_duration(attempt: Attempt, turn: ResolvedTurn) -> AbstractAsyncContextManager[None]:
    return _watching("limiting a turn's duration", partial(_limit_duration, attempt, turn.max_duration_ms))


def limiting_disk(attempt: Attempt, workspaces: Workspaces) -> AbstractAsyncContextManager[None]:
    return _watching("limiting a turn's disk", partial(_limit_disk, attempt, workspaces))


def limiting_programs(attempt: Attempt) -> AbstractAsyncContextManager[None]:
    max_bytes = attempt.settings.max_turn_memory_bytes
    max_threads = attempt.settings.max_turn_processes if attempt.host.isolates else None
    if not (max_bytes or max_threads):
        return nullcontext()
    return _watching("limiting a turn's programs", partial(_limit_programs, attempt, max_bytes, max_threads))


async def drop_oversized_workspace(attempt: Attempt, cache: Cache, workspaces: Workspaces) -> None:
    """The ignored files that failed this turn must not fail the session's next turn too."""
    if ending_so_far(attempt.report).outcome.error_code == DiskLimitExceeded.code:
        with boundary("deleting a workspace that is past max_session_disk_bytes"):
            async with cache.using(attempt.claim.session, attempt.claim.incarnation):
                await workspaces.forget(attempt.claim.session)
                if attempt.grant.home:
                    attempt.save_again = None  # It would store that there is no transcript.
                    await in_thread(remove, attempt.grant.home)


@asynccontextmanager
async def _watching(name: str, watch: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    watcher = Background()
    watcher.start(name, watch())
    try:
        yield
    finally:
        await watcher.cancel()


async def _limit_duration(attempt: Attempt, limit_ms: int | None) -> None:
    if limit_ms is not None:
        claim, held = attempt.claim, attempt.held
        deadline = time.monotonic() + (limit_ms - max(0, claim.running_ms - claim.held_ms)) / 1000
        while (left := deadline + held.seconds - time.monotonic()) > 0 or held.is_running:
            await asyncio.sleep(max(left, _HELD_POLL_SECONDS) if held.is_running else left)
        attempt.inbox.put(Fail(DurationExceeded(f"the turn ran for {limit_ms} ms, which is its max_duration_ms")))


async def _limit_disk(attempt: Attempt, workspaces: Workspaces) -> NoReturn:
    limit, pause = attempt.settings.max_session_disk_bytes, _DISK_SECONDS
    while True:
        await asyncio.sleep(pause)
        began = time.monotonic()
        with boundary("measuring a turn's disk"):
            used = await asyncio.shield(_disk_used(attempt, workspaces))  # The turn's end does not wait for `du`.
            if used > limit:
                message = (
                    f"the turn's workspace and temporary files take {used} bytes, and max_session_disk_bytes is "
                    f"{limit}; its ignored files are dropped. Have it write less, or raise the limit"
                )
                attempt.inbox.put(Fail(DiskLimitExceeded(message)))
        pause = max(_DISK_SECONDS, _DISK_REST * (time.monotonic() - began))


async def _disk_used(attempt: Attempt, workspaces: Workspaces) -> int:
    folders = [folder for folder in (attempt.grant.home, *(job.scratch for job in attempt.jobs)) if folder]
    return await in_thread(lambda: sum(map(disk_usage, folders))) + await workspaces.size(attempt.claim.session)


async def _limit_programs(attempt: Attempt, max_bytes: int | None, max_threads: int | None) -> NoReturn:
    """A turn's jobs run one after the other, so each has the whole of both limits."""
    limits: dict[Resource, int | None] = {"memory": max_bytes, "processes": max_threads}
    paces = {name: Pace(limit, _TOTALS[name](), time.monotonic()) for name, limit in limits.items() if limit}
    meters: dict[int, Meter] = {}
    while True:
        is_rising = "memory" in paces and paces["memory"].is_rising
        await asyncio.sleep(_RISING_SECONDS if is_rising else _STEADY_SECONDS)
        now, totals = time.monotonic(), {name: _TOTALS[name]() for name in paces}
        if not [name for name, pace in paces.items() if pace.is_due(totals[name], now)]:
            continue
        trees = {job.tree.leader: job.tree for job in attempt.jobs if job.tree.leader}
        meters = {leader: meters.get(leader) or tree.meter(max_bytes, max_threads) for leader, tree in trees.items()}
        for meter in meters.values():
            with boundary("measuring a turn's programs"):
                if overstep := await in_thread(meter.look):
                    await _end_overstep(attempt, meter, overstep)
            for name, pace in paces.items():
                pace.looked(meter.used[name], totals[name], now)


async def _end_overstep(attempt: Attempt, meter: Meter, overstep: Overstep) -> None:
    settings, is_memory = attempt.settings, overstep.resource == "memory"
    past = (
        f"{overstep.used} bytes of memory, and max_turn_memory_bytes is {settings.max_turn_memory_bytes}"
        if is_memory
        else f"{overstep.used} processes and threads, and max_turn_processes is {settings.max_turn_processes}"
    )
    if overstep.is_own:
        program = PurePath(overstep.largest.partition(" ")[0]).name  # An agent's arguments may hold secrets.
        message = (
            f"the turn had {past}. The agent itself or workspace.setup is too large, with the most in `{program}`; "
            "raise the limit, or use fewer MCP servers or a lighter setup"
        )
        attempt.inbox.put(Fail((MemoryLimitExceeded if is_memory else ProcessLimitExceeded)(message)))
        await asyncio.sleep(_GRACE_SECONDS)
    else:
        line = scrub_credentials(overstep.largest.encode()).decode(errors="replace")
        message = f"the command that ran `{line}` was killed: the turn had {past}"
        attempt.warn(TurnWarning(code="command_over_limit", message=message))
    await in_thread(meter.end, overstep)
