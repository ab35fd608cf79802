"""What a real session with much tool output takes of Redis, before and after it is archived."""

import asyncio
import sysconfig
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path

from redis.asyncio import Redis

from bench.figures import Figure
from bench.rig import Rig, rig
from turnpike_core.store import Store
from turnpike_core.store.keys import session_key
from turnpike_dev.model import script

_TURNS, _CALLS, _CALL_BYTES = 20, 10, 20_000


async def storage() -> AsyncIterator[Figure]:
    async with rig() as ours:
        ours.fleet.add_scripted_handler("handler", ours.add_model(), {"agents": "claude"})
        await ours.ready()
        before = await redis_bytes(ours)
        await _converse(ours)
        output, stored = _TURNS * _CALLS * _CALL_BYTES, await redis_bytes(ours) - before
        note = f"{stored / 1e6:.2f} MB for {output / 1e6:g} MB"
        yield Figure("Redis for each byte of a session's tool output", [stored / output], at_most=1, note=note)

        size = await archive(ours, ["s"])
        left = await redis_bytes(ours) - before
        yield Figure("Redis for that session in the archive", [left / 1000], at_most=50, note="KB")
        yield Figure("Its blob", [size / 1e6], note="MB")

        began = time.perf_counter()
        await ours.call("claude::turns::list", session_id="s", limit=1)
        yield Figure("Waking it", [(time.perf_counter() - began) * 1000], note="ms")


async def redis_bytes(ours: Rig) -> int:
    """All keys together, once the relay has nothing left to deliver, compress or collect."""
    async with Store.open(ours.settings) as store, Redis.from_url(ours.settings.redis_url.get_secret_value()) as redis:

        async def is_at_rest() -> bool:
            return not await redis.exists(*map(store.database.key, ("undelivered", "uncompressed", "unheld")))

        await store.reached()
        await _until(is_at_rest)
        return sum([await redis.memory_usage(key, samples=0) or 0 async for key in redis.scan_iter()])


async def archive(ours: Rig, session_ids: list[str]) -> int:
    """Replace the relay with one that archives at once. Returns the size of the archives."""
    ours.fleet.add_relay("archiving", {"archive_after_seconds": 1})
    await asyncio.to_thread(ours.relay.stop)
    async with Store.open(ours.settings) as store:
        await store.reached()
        for session_id in session_ids:
            await _until(partial(store.archives.find, session_key("claude", session_id)))
        await asyncio.sleep(1)  # The turns are slimmed after the move.
        return (await store.archives.totals()).size


def python_source() -> bytes:
    """About 4 MB of Python's standard library."""
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(errors="ignore") for path in library).encode("ascii", errors="ignore")


async def _converse(ours: Rig) -> None:
    """Each call prints another piece of source code, and each turn changes a file in the workspace."""
    source = python_source()
    assert len(source) >= _TURNS * _CALLS * _CALL_BYTES
    for turn in range(_TURNS):
        steps = []
        for number in range(turn * _CALLS, (turn + 1) * _CALLS):
            (piece := ours.cwd / f"{number}.py").write_bytes(source[number * _CALL_BYTES :][:_CALL_BYTES])
            steps.append({"shell": f"cat {piece}; echo {number} >> notes"})
        await ours.turn("s", script(*steps, {"text": "done"}), iii_context=False, permission_mode="bypassPermissions")


async def _until(condition: Callable[[], Awaitable[object]]) -> None:
    async with asyncio.timeout(60):
        while not await condition():
            await asyncio.sleep(0.1)
