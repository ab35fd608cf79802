"""The CPU of a turn in a sandbox, against a plain one's. Run it as a user without privileges, on an idle machine.

The whole machine's CPU is counted, less the scripted model's. No process is charged for a sandbox's killed programs,
nor for the kernel's taking its namespaces apart.
"""

import asyncio
import itertools
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import psutil

from bench.figures import Figure, Trial, interleaved
from bench.rig import Rig, cpu_seconds, rig

_TOOLS = Path(__file__).resolve().parent.parent / ".tools" / "env" / "bin"
_TURNS = {("claude", "first"): 5, ("claude", "follow-up"): 25, ("codex", "first"): 5, ("codex", "follow-up"): 5}
_ROUNDS = 9
_SETTLING_SECONDS = 0.3


async def sandbox() -> AsyncIterator[Figure]:
    async with rig(neighbours=True) as ours:
        url, bubblewrap = ours.add_model(), shutil.which("bwrap") or _TOOLS / "bwrap"
        model = psutil.Process([*ours.fleet.processes.values()][-1].pid)
        for host in ("sandbox", "none"):
            settings = {"isolation": host, "pool": host} | ({"bwrap_executable": bubblewrap} if host != "none" else {})
            ours.fleet.add_scripted_handler(host, url, settings)
        await ours.ready()
        for (agent, kind), turns in _TURNS.items():
            sandboxed, plain = (_cpu_ms(_turn(ours, host, agent, kind), turns, model) for host in ("sandbox", "none"))
            pairs = await interleaved(sandboxed, plain, _ROUNDS)
            yield pairs.figure(f"CPU for a sandboxed {kind} turn of {agent}, to a plain one", "ms", at_most=1.15)


def _turn(ours: Rig, pool: str, agent: str, kind: str) -> Callable[[], Awaitable[object]]:
    numbers = itertools.count() if kind == "first" else itertools.repeat(0)
    return lambda: ours.turn(f"{pool}-{kind}-{next(numbers)}", "hi", agent, pool=pool, iii_context=False)


def _cpu_ms(turn: Callable[[], Awaitable[object]], turns: int, model: psutil.Process) -> Trial:
    def used() -> float:
        times = psutil.cpu_times()
        return times.user + times.nice + times.system + times.irq + times.softirq - cpu_seconds([model])

    async def trial() -> float:
        before = used()
        for _ in range(turns):
            await turn()
        await asyncio.sleep(_SETTLING_SECONDS)
        return (used() - before) * 1000 / turns

    return trial
