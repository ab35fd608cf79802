"""What a piece of work costs a deployment: time, and each part's CPU and memory."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import psutil

from bench.figures import Pairs, Trial, interleaved, median_ms
from bench.rig import Rig, cpu_seconds, family
from turnpike_dev.services import Service

_MB = 1_000_000
_SAMPLE_SECONDS = 0.01

Parts = dict[str, float]
Step = Callable[[], Awaitable[object]]


@dataclass(frozen=True)
class Usage:
    wall: Parts
    cpu: Parts
    children_cpu: Parts
    """That of the guards, git and the agents."""
    memory: Parts
    """The peak of resident memory, in MB above where it stood before the work."""


async def usage_of(work: Step, ours: Rig, handlers: Sequence[Service]) -> Usage:
    services = {"relay": [ours.relay], "handler": handlers, "Redis": [ours.fleet.processes["redis"]]}
    parts = {name: [psutil.Process(service.pid) for service in some] for name, some in services.items()}

    def own_cpu() -> Parts:
        return {name: sum(sum(process.cpu_times()[:2]) for process in some) for name, some in parts.items()}

    def children_cpu() -> float:
        return sum(cpu_seconds(family(handler)) for handler in handlers) - own_cpu()["handler"]

    def resident() -> Parts:
        return {name: sum(process.memory_info().rss for process in some) / _MB for name, some in parts.items()}

    def follow_peaks() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            peaks.update({name: max(peaks[name], now) for name, now in resident().items()})

    at_rest, cpu_before, children_before = resident(), own_cpu(), children_cpu()
    peaks, done = dict(at_rest), threading.Event()
    sampling = asyncio.get_running_loop().run_in_executor(None, follow_peaks)
    started = time.perf_counter()
    try:
        await work()
    finally:
        seconds = time.perf_counter() - started
        done.set()
        await sampling
    return Usage(
        wall={"": seconds},
        cpu=_less(own_cpu(), cpu_before),
        children_cpu={"": abs(round(children_cpu() - children_before, 2))},
        memory=_less(peaks, at_rest),
    )


async def time_and_cpu(ours: Rig, handler: str, turn: Step, bare: Step, *, turns: int) -> tuple[Pairs, Pairs]:
    """Milliseconds for a turn on that handler, and for one without Turnpike. CPU counts every process but the model."""
    cpu = Pairs([], [])

    def with_cpu(step: Step, services: Sequence[str], samples: list[float]) -> Trial:
        def spent() -> float:
            theirs = (process for name in services for process in family(ours.fleet.processes[name]))
            return cpu_seconds([psutil.Process(), *theirs])

        async def trial() -> float:
            before, duration = spent(), await median_ms(step, turns)()
            samples.append((spent() - before) * 1000 / turns)
            return duration

        return trial

    deployment = ("bus", "redis", "nats", "relay", handler)
    times = await interleaved(with_cpu(turn, deployment, cpu.ours), with_cpu(bare, (), cpu.theirs), 7)
    return times, Pairs(cpu.ours[1:], cpu.theirs[1:])


def _less(after: Parts, before: Parts) -> Parts:
    return {name: after[name] - before[name] for name in after}
