"""The limits on a turn's memory and processes. They end a command, or the turn if no command is to blame."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import PurePath
from typing import NoReturn

from turnpike_core.contract.turns import TurnWarning
from turnpike_core.errors import MemoryLimitExceeded, ProcessLimitExceeded
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots.scrub import scrub_credentials
from turnpike_functions.guard import table
from turnpike_functions.guard.gauge import Gauge, Overstep, Resource
from turnpike_functions.guard.pace import Pace
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.errands import watching
from turnpike_functions.turn.inbox import Fail

_STEADY_SECONDS, _RISING_SECONDS = 1.0, 0.25
_TOTALS = {"memory": table.machine_bytes, "processes": table.machine_threads}
_GRACE_SECONDS = 1.0  # An agent that is itself too large has this long to say what it has spent.


def limiting_programs(attempt: Attempt) -> AbstractAsyncContextManager[None]:
    max_bytes = attempt.settings.max_turn_memory_bytes
    max_threads = attempt.settings.max_turn_processes if attempt.host.isolates else None
    if not (max_bytes or max_threads):
        return nullcontext()
    return watching("limiting a turn's programs", partial(_limit_programs, attempt, max_bytes, max_threads))


async def _limit_programs(attempt: Attempt, max_bytes: int | None, max_threads: int | None) -> NoReturn:
    """A turn's jobs run one after the other, so each has the whole of both limits."""
    limits: dict[Resource, int | None] = {"memory": max_bytes, "processes": max_threads}
    paces = {name: Pace(limit, _TOTALS[name](), time.monotonic()) for name, limit in limits.items() if limit}
    gauges: dict[int, Gauge] = {}
    while True:
        is_rising = "memory" in paces and paces["memory"].is_rising
        await asyncio.sleep(_RISING_SECONDS if is_rising else _STEADY_SECONDS)
        now, totals = time.monotonic(), {name: _TOTALS[name]() for name in paces}
        if not [name for name, pace in paces.items() if pace.is_due(totals[name], now)]:
            continue
        trees = {job.tree.leader: job.tree for job in attempt.jobs if job.tree.leader}
        gauges = {leader: gauges.get(leader) or tree.gauge(max_bytes, max_threads) for leader, tree in trees.items()}
        for gauge in gauges.values():
            with boundary("measuring a turn's programs"):
                if overstep := await in_thread(gauge.look):
                    await _end_overstep(attempt, gauge, overstep)
            for name, pace in paces.items():
                pace.looked(gauge.used[name], totals[name], now)


async def _end_overstep(attempt: Attempt, gauge: Gauge, overstep: Overstep) -> None:
    settings, is_memory = attempt.settings, overstep.resource == "memory"
    past = (
        f"{overstep.used} bytes of memory, and max_turn_memory_bytes is {settings.max_turn_memory_bytes}"
        if is_memory
        else f"{overstep.used} processes and threads, and max_turn_processes is {settings.max_turn_processes}"
    )
    if overstep.is_own:
        program = PurePath(overstep.largest.partition(" ")[0]).name  # An agent's arguments may hold secrets.
        message = (
            f"the turn had {past}. The agent itself, workspace.setup or check is too large, with the most in "
            f"`{program}`; raise the limit, or use fewer MCP servers or a lighter command"
        )
        attempt.inbox.put(Fail((MemoryLimitExceeded if is_memory else ProcessLimitExceeded)(message)))
        await asyncio.sleep(_GRACE_SECONDS)
    else:
        line = scrub_credentials(overstep.largest.encode()).decode(errors="replace")
        message = f"the command that ran `{line}` was killed: the turn had {past}"
        attempt.warn(TurnWarning(code="command_over_limit", message=message))
    await in_thread(gauge.end, overstep)
