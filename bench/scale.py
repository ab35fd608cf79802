"""More handlers, more sessions and more waiting calls."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import psutil

from bench.figures import Figure, interleaved, median_ms
from bench.rig import Rig, cpu_seconds, family, rig
from turnpike_core.contract.turns import Record
from turnpike_core.store import Store
from turnpike_core.store.transcripts import TranscriptChange
from turnpike_dev.model import ScriptedModel

_MB = 1_000_000
_SLOTS, _WAVES = 4, 4


async def handlers() -> AsyncIterator[Figure]:
    async with rig() as ours:
        ours.add_noop_handler("alone", pool="one", slots=_SLOTS)
        for number in range(16):
            ours.add_noop_handler(f"one-of-many-{number}", pool="many", slots=_SLOTS)
        await ours.ready()

        async def sixteen_times_one() -> float:
            return 16 * await _steady_rate(ours, "one", _SLOTS)

        busy: list[float] = []

        async def sixteen() -> float:
            psutil.cpu_percent()
            turns = await _steady_rate(ours, "many", 16 * _SLOTS)
            busy.append(psutil.cpu_percent())
            return turns

        pairs = await interleaved(sixteen, sixteen_times_one, 3)
        yield pairs.figure("Throughput of 16 handlers, to 16 times one's", "turns a second", at_least=0.95)
        yield Figure("The machine's CPU in use meanwhile", busy[1:], at_most=50, note="%")


async def _steady_rate(ours: Rig, pool: str, slots: int) -> float:
    """Turns a second while every slot has a turn waiting for it, which leaves out the start and the last stragglers."""
    replies: list[float] = []

    async def caller(number: int) -> None:
        while len(replies) < _WAVES * slots:
            await ours.noop(f"{pool}-{number}", '{"sleep": 4}', pool=pool)
            replies.append(time.perf_counter())

    await asyncio.gather(*map(caller, range(2 * slots)))
    first, last = (statistics.mean(replies[wave * slots :][:slots]) for wave in (0, _WAVES - 1))
    return (_WAVES - 1) * slots / (last - first)


async def sessions() -> AsyncIterator[Figure]:
    async with rig() as many, rig() as few:
        for ours, count in ((many, 100_000), (few, 100)):
            ours.add_noop_handler("handler")
            await _store_sessions(ours, count)
            await ours.ready()
        steps: dict[str, Callable[[Rig], Callable[[], Awaitable[object]]]] = {
            "A turn": lambda ours: lambda: ours.noop("session-50"),
            "`status`": lambda ours: lambda: ours.call("claude::status", session_id="session-50"),
            "A page of 50 sessions": lambda ours: lambda: ours.call("claude::sessions::list", limit=50, cursor="25"),
        }
        for name, step in steps.items():
            pairs = await interleaved(median_ms(step(many), 100), median_ms(step(few), 100), 7)
            yield pairs.figure(f"{name} with 100,000 sessions stored, to 100", "ms", at_most=1.2)


async def _store_sessions(ours: Rig, count: int) -> None:
    async def some(first: int) -> None:
        for number in range(first, count, 16):
            record = Record(session_id=f"session-{number}", status="done", turns=3, usage={"input_tokens": 100})
            await store.sessions.bring_in("claude", record, TranscriptChange(), None)

    async with Store.open(ours.settings) as store:
        await asyncio.gather(*map(some, range(16)))


async def footprint() -> AsyncIterator[Figure]:
    async with rig() as ours:
        calls = [asyncio.ensure_future(ours.noop(f"waiting-{number}")) for number in range(5000)]
        async with asyncio.timeout(120):
            while await _queued(ours) < len(calls):
                await asyncio.sleep(0.2)
        resident = psutil.Process(ours.relay.pid).memory_info().rss / _MB
        yield Figure("The relay's memory with 5,000 calls waiting", [resident], at_most=200, note="MB resident")
        for call in calls:
            call.cancel()

    async with rig() as ours:
        with ScriptedModel() as model:
            handler = ours.fleet.add_scripted_handler("idle", model.url)
            await ours.ready()
            await asyncio.sleep(2)
            processes, shares = family(handler), []
            for _ in range(3):
                before = cpu_seconds(processes)
                await asyncio.sleep(10)
                shares.append((cpu_seconds(processes) - before) / 10 * 100)
            resident = sum(process.memory_info().rss for process in processes) / _MB
        yield Figure("An idle handler with its guard: memory", [resident], at_most=130, note="MB resident")
        yield Figure("An idle handler with its guard: CPU", shares, at_most=1, note="% of a core")


async def _queued(ours: Rig) -> int:
    return sum(pool["queued"] for pool in (await ours.call("turnpike::fleet"))["pools"])
