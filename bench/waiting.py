"""A deployment in which 10,000 turns wait for a person, beside one in which none does."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from redis.asyncio import Redis

from bench import asking
from bench.figures import Figure, Trial, interleaved, median_ms
from bench.rig import Rig, cpu_seconds, family, rate, rig
from turnpike_core.store import Store
from turnpike_dev.services import Service

T = TypeVar("T")

_TURNS = 10_000
_TURNS_TO_A_PROCESS = 20  # Starting and ending a process costs several times as much as the rest of a turn.
_CALLERS = 16
_PAGE = 50
_SAME = 1.2  # allows for noise
_IDLE_SECONDS = 30
_PARTS = ("relay", "redis", "handler")


async def waiting() -> AsyncIterator[Figure]:
    async with rig() as many, rig() as none:
        async for figure in _held_by_parking(many):
            yield figure
        for ours in (many, none):
            await _add_handler(ours, "handler")
        async for figure in _beside(many, none):
            yield figure

        await park(none, _PAGE)
        pages = (median_ms(partial(ours.call, "claude::inputs::list", limit=_PAGE), 100) for ours in (many, none))
        pairs = await interleaved(next(pages), next(pages), 7)
        yield pairs.figure(f"A page of {_PAGE} inputs with {_TURNS:,} waiting, to {_PAGE}", "ms", at_most=_SAME)

        began = time.perf_counter()
        runs = await allow_all(many)
        note = f"{runs.total():,} calls ran in {time.perf_counter() - began:.0f} s"
        wrong = sum(runs[number] != 1 for number in range(_TURNS))
        yield Figure("Turns whose call did not run exactly once when allowed", [wrong], at_most=0, note=note)


async def park(ours: Rig, count: int) -> None:
    """Each turn has a session of its own. This returns when all of them wait, and none has a slot."""

    async def start(number: int) -> None:
        prompt = json.dumps({"ask": {"number": number}, "process": number % _TURNS_TO_A_PROCESS == 0})
        await ours.call("claude::start", session_id=f"w-{number}", prompt=prompt, cwd=str(ours.cwd), on_input="wait")

    for first in range(0, count, 500):  # A longer queue could outlast `queue_seconds`.
        await _for_each(start, range(count)[first : first + 500])
        await _until_idle(ours)
    if (parked := len(await _inputs(ours))) != count:
        raise RuntimeError(f"{parked} of {count} turns wait for a person")


async def allow_all(ours: Rig) -> Counter[int]:
    """How often each turn's call ran, by the lines that the calls wrote."""

    async def allow(asked: dict[str, Any]) -> None:
        await ours.call("claude::respond", input_id=asked["input_id"], decision="allow")
        result = await ours.call("claude::result", turn_id=asked["turn_id"], wait_ms=60_000)
        if not result["outcome"] or result["outcome"]["result"] != "done":
            raise RuntimeError(f"a turn did not succeed: {result}")

    await _for_each(allow, await _inputs(ours))
    return Counter(json.loads(line)["number"] for line in (ours.cwd / asking.LOG).read_text().splitlines())


async def _held_by_parking(ours: Rig) -> AsyncIterator[Figure]:
    """The handler is stopped afterwards, so that the turns wait on no machine and are answered on a new one."""
    handler, title = await _add_handler(ours, "parking"), f"{_TURNS:,} waiting turns"
    async with Redis.from_url(ours.settings.redis_url.get_secret_value()) as redis:
        processes, used = len(family(handler)), (await redis.info("memory"))["used_memory"]
        await park(ours, _TURNS)
        each = ((await redis.info("memory"))["used_memory"] - used) / _TURNS / 1000
    yield Figure(f"Processes that {title} hold", [len(family(handler)) - processes], at_most=0)
    yield Figure(f"`/load` with {title}", [await _load(ours)], at_most=0)
    yield Figure("Redis's memory for each, with its session", [each], at_most=20, note="KB")
    await asyncio.to_thread(handler.stop)


async def _add_handler(ours: Rig, name: str) -> Service:
    handler = ours.add_noop_handler(name, hold_seconds=0, slots=_CALLERS, warm_processes=_CALLERS)
    await asyncio.to_thread(handler.wait_ready)
    return handler


async def _beside(many: Rig, none: Rig) -> AsyncIterator[Figure]:
    async def compare(name: str, unit: str, trial: Callable[[Rig], Trial], rounds: int, **target: float) -> Figure:
        pairs = await interleaved(trial(many), trial(none), rounds)
        return pairs.figure(f"{name} with {_TURNS:,} waiting, to none", unit, **target)

    yield await compare("A no-op turn", "ms", _latency, 7, at_most=_SAME)
    yield await compare("No-op turns a second", "a second", _throughput, 5, at_least=1 / _SAME)
    yield await compare("CPU for a no-op turn", "ms", _cpu_per_turn, 5, at_most=_SAME)
    yield await compare("A sweep", "ms", _sweep, 7, at_most=_SAME)

    # CPU time is counted in ticks, which are too coarse for a ratio of two idle deployments.
    ours, theirs = await asyncio.gather(_idle_cpu(many), _idle_cpu(none))
    for part in _PARTS:
        note = f"% of a core: {ours[part]:.2f} against {theirs[part]:.2f}"
        yield Figure(f"Idle CPU that they add: {part}", [round(ours[part] - theirs[part], 2)], at_most=0.5, note=note)


def _latency(ours: Rig) -> Trial:
    return median_ms(lambda: ours.noop("one"), 100)


def _throughput(ours: Rig) -> Trial:
    return rate(lambda caller: ours.noop(f"caller-{caller}"), _CALLERS, 3)


def _cpu_per_turn(ours: Rig) -> Trial:
    """Unlike the times, this holds on a busy machine."""
    processes, turns = [process for part in _PARTS for process in family(ours.fleet.processes[part])], 100

    async def trial() -> float:
        before = cpu_seconds(processes)
        await median_ms(lambda: ours.noop("one"), turns)()
        return (cpu_seconds(processes) - before) * 1000 / turns

    return trial


def _sweep(ours: Rig) -> Trial:
    """The script that the sweeper runs twice a second, as a second sweeper would run it."""

    async def trial() -> float:
        async with Store.open(ours.settings) as store:
            await store.reached()
            return await median_ms(partial(store.sweeps.look, {}), 200)()

    return trial


async def _idle_cpu(ours: Rig) -> dict[str, float]:
    parts = {part: family(ours.fleet.processes[part]) for part in _PARTS}
    before = {part: cpu_seconds(processes) for part, processes in parts.items()}
    await asyncio.sleep(_IDLE_SECONDS)
    return {part: (cpu_seconds(processes) - before[part]) / _IDLE_SECONDS * 100 for part, processes in parts.items()}


async def _inputs(ours: Rig) -> list[dict[str, Any]]:
    page = await ours.call("claude::inputs::list")
    found: list[dict[str, Any]] = page["inputs"]
    while page["next_cursor"]:
        page = await ours.call("claude::inputs::list", cursor=page["next_cursor"])
        found += page["inputs"]
    return found


async def _load(ours: Rig) -> int:
    _, body = await asyncio.to_thread(ours.relay.get, "/load")
    return int(json.loads(body)["load"])


async def _until_idle(ours: Rig) -> None:
    async with asyncio.timeout(300):
        while await _load(ours):
            await asyncio.sleep(0.05)


async def _for_each(step: Callable[[T], Awaitable[None]], items: Iterable[T]) -> None:
    async def caller() -> None:
        for item in left:
            await step(item)

    left = iter(items)
    await asyncio.gather(*(caller() for _ in range(_CALLERS)))
