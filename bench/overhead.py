"""What Turnpike itself adds to a turn, against the queue that it is built on."""

from collections.abc import AsyncIterator

from bench.bare_queue import bare_queue
from bench.figures import Figure, interleaved, median_ms
from bench.rig import Rig, cpu_seconds, family, rate, rig


async def noop_turns() -> AsyncIterator[Figure]:
    async with rig() as ours, bare_queue(ours) as task:
        ours.add_noop_handler("handler", slots=64, warm_processes=64)
        await ours.ready()
        pairs = await interleaved(median_ms(lambda: ours.noop("one"), 200), median_ms(task, 200), 7)
        yield pairs.figure("No-op turn, median latency, to a bare work queue", "ms", at_most=8)
        turns = rate(lambda caller: ours.noop(f"caller-{caller}"), 64, 3)
        pairs = await interleaved(turns, rate(lambda _: task(), 64, 3), 5)
        yield pairs.figure("No-op turns a second, 64 callers, to a bare work queue", "a second", at_least=1 / 18)
        for figure in await _cpu_per_turn(ours):
            yield figure


async def _cpu_per_turn(ours: Rig) -> list[Figure]:
    """What the capacity model is made of."""
    parts = {name: family(ours.fleet.processes[name]) for name in ("relay", "handler", "redis", "nats")}
    samples: dict[str, list[float]] = {name: [] for name in parts}
    for _ in range(3):
        done = 0

        async def turn(caller: int) -> None:
            nonlocal done
            await ours.noop(f"caller-{caller}")
            done += 1

        before = {name: cpu_seconds(processes) for name, processes in parts.items()}
        await rate(turn, 64, 3)()
        for name, processes in parts.items():
            samples[name].append((cpu_seconds(processes) - before[name]) * 1000 / done)
    return [Figure(f"CPU for a no-op turn: {name}", values, note="ms") for name, values in samples.items()]
