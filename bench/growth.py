"""Ten times the usual turns in a session, files in a workspace and calls at once, against the usual number.

Each figure is a cost at ten times the size, over ten times that cost at the usual size. So 1 is linear growth, less
than 1 means that fixed costs count, and 10 is quadratic. Every trial has a new deployment, whose peaks are its own.
"""

import asyncio
import statistics
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

from bench.figures import Figure
from bench.rig import rig
from bench.snapshots import make_repository
from bench.usage import Parts, Usage, usage_of
from turnpike_dev.model import script

_FACTOR = 10
_USUAL_TRIALS = 3
_LINEAR = 1.2  # allows for noise
# Less than these cannot be told from nothing: CPU time is counted in ticks, and allocators take memory in steps.
_LEAST_SECONDS, _LEAST_MB = 0.03, 2

Workload = Callable[[int], Awaitable[Usage]]


async def growth() -> AsyncIterator[Figure]:
    workloads: list[tuple[str, int, Workload]] = [
        ("Claude turns in a session", 20, partial(_turns, "claude")),
        ("Codex turns in a session", 20, partial(_turns, "codex")),
        ("files in a workspace", 5_000, _files),
        ("calls at once", 500, _calls),
    ]
    for what, size, workload in workloads:
        for figure in await _compare(what, size, workload):
            yield figure


async def _compare(what: str, size: int, workload: Workload) -> list[Figure]:
    usual = [await workload(size) for _ in range(_USUAL_TRIALS)]
    large = await workload(size * _FACTOR)
    title = f"{size * _FACTOR:,} {what}, to {size:,}"
    return [
        _figure(f"{title}: time", [trial.wall for trial in usual], large.wall, "s"),
        _figure(f"{title}: CPU", [trial.cpu for trial in usual], large.cpu, "s"),
        _figure(f"{title}: CPU of children", [trial.children_cpu for trial in usual], large.children_cpu, "s"),
        _figure(f"{title}: peak memory", [trial.memory for trial in usual], large.memory, "MB"),
    ]


def _figure(name: str, trials: list[Parts], large: Parts, unit: str) -> Figure:
    """The part that grows fastest gives the figure, and the note has all of them."""
    usual = {part: statistics.median(trial[part] for trial in trials) for part in large}
    least = _LEAST_MB if unit == "MB" else _LEAST_SECONDS
    worst = max(large[part] / (_FACTOR * max(usual[part], least)) for part in large)
    sides = ", ".join(f"{part} {large[part]:.3g} against {usual[part]:.3g}".strip() for part in large)
    return Figure(name, [worst], at_most=_LINEAR, note=f"{sides} {unit}")


async def _turns(agent: str, count: int) -> Usage:
    """In each turn the real CLI runs a command that changes a file and prints 2 KB."""
    prompt = script({"shell": "date +%N >> notes; seq 500"}, {"text": "done"})
    fields = {"iii_context": False, "permission_mode": "bypassPermissions", "sandbox_mode": "danger-full-access"}
    async with rig() as ours:
        handler = ours.fleet.add_scripted_handler("handler", ours.add_model(), {"agents": agent})
        await ours.ready()
        await ours.turn("warm-up", prompt, agent, **fields)

        async def work() -> None:
            for _ in range(count):
                await ours.turn("session", prompt, agent, **fields)

        return await usage_of(work, ours, [handler])


async def _files(count: int) -> Usage:
    """A clone, five turns that change one file, one that changes a tenth of them, a move to a new handler, a diff."""
    with tempfile.TemporaryDirectory(prefix="bench-") as origin:
        await make_repository(Path(origin), count)
        async with rig(repo_paths=origin) as ours:
            handlers = [ours.add_noop_handler(pool, pool=pool) for pool in ("first", "second")]
            await ours.ready()
            for pool in ("first", "second"):
                await ours.turn("warm-up", pool=pool, workspace={"setup": f"touch {pool}"})

            async def work() -> None:
                # The agent does nothing, so it is each new `setup` command that changes the files.
                await ours.turn("session", pool="first", workspace={"repo": origin})
                for number in range(5):
                    await ours.turn("session", workspace={"setup": f"echo {number} >> notes"})
                a_tenth = "for file in */*/*0.py; do echo changed >> $file; done"
                await ours.turn("session", workspace={"setup": a_tenth})
                await ours.turn("session", pool="second", workspace={"setup": ""})
                changed = (await ours.call("claude::workspace::diff", session_id="session"))["files"]
                assert len(changed) == count // 10 + 1

            return await usage_of(work, ours, handlers)


async def _calls(count: int) -> Usage:
    """Each call runs a no-op turn in a new session, and all are sent before the first is answered."""
    async with rig() as ours:
        handler = ours.add_noop_handler("handler")
        await ours.ready()
        await ours.noop("warm-up")
        return await usage_of(lambda: asyncio.gather(*(ours.noop(f"s-{n}") for n in range(count))), ours, [handler])
