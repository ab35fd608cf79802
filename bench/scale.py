"""More handlers, more sessions and more waiting calls."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

import psutil

from bench.figures import Figure, interleaved, median_ms
from bench.rig import Rig, cpu_seconds, family, rate, rig
from turnpike_core.contract.turns import Record
from turnpike_core.store import Store
from turnpike_core.store.transcripts import TranscriptChange
from turnpike_dev.model import ScriptedModel

_MB = 1_000_000


async def handlers() -> AsyncIterator[Figure]:
    async with rig() as ours:
        ours.add_noop_handler("alone", pool="one")
        for number in range(16):
            ours.add_noop_handler(f"one-of-many-{number}", pool="many")
        await ours.ready()

        def throughput(pool: str, count: int) -> Callable[[], Awaitable[float]]:
            # Twice as many callers as slots, so that no slot waits for a caller.
            return rate(lambda caller: ours.noop(f"{pool}-{caller}", '{"sleep": 2}', pool=pool), count * 8, 15)

        async def sixteen_times_one() -> float:
            return 16 * await throughput("one", 1)()

        busy: list[float] = []

        async def sixteen() -> float:
            psutil.cpu_percent()
            turns = await throughput("many", 16)()
            busy.append(psutil.cpu_percent())
            return turns

        pairs = await interleaved(sixteen, sixteen_times_one, 5)
        yield pairs.figure("Throughput of 16 handlers, to 16 times one's", "turns a second", at_least=0.95)
        yield Figure("The machine's CPU in use meanwhile", busy[1:], at_most=50, note="%")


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
