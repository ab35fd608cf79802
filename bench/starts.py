"""New processes: a handler up to its first reply, and a command that only reads Redis.

Each side's first run writes Python's bytecode caches, and is thrown away.
"""

import asyncio
import itertools
import sys
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from bench.figures import Figure, interleaved
from bench.rig import Rig, rig
from turnpike_dev.environment import agent_environment
from turnpike_dev.services import settings_environment

_TURNPIKE = Path(sys.executable).with_name("turnpike")
_SECONDS = 120

_PING = "import sys, redis; print(redis.Redis.from_url(sys.argv[1]).ping())"
_QUERY = """
import asyncio
from claude_agent_sdk import ClaudeAgentOptions, ResultMessage, query

async def main():
    preset = {"type": "preset", "preset": "claude_code"}
    options = ClaudeAgentOptions(system_prompt=preset, setting_sources=[], permission_mode="acceptEdits", max_turns=50)
    (result,) = [message async for message in query(prompt="hi", options=options) if isinstance(message, ResultMessage)]
    assert not result.is_error, result
    print("replied", flush=True)

asyncio.run(main())
"""


async def starts(rounds: int = 15) -> AsyncIterator[Figure]:
    async with rig(neighbours=True) as ours:
        url = ours.add_model()
        await ours.ready()
        yield await _new_handler(ours, url, rounds)
        yield await _status(ours, "new-0", rounds)


async def _new_handler(ours: Rig, url: str, rounds: int) -> Figure:
    """Each process has a new home, and each handler an empty `data_dir`. Neither Python process's exit is timed.

    The baseline replies as the stock worker does, when `query()` has ended, which is after its CLI has exited.
    """
    names, homes = (f"new-{n}" for n in itertools.count()), (f"sdk-{n}" for n in itertools.count())

    async def handler() -> float:
        name = next(names)
        reply = asyncio.create_task(ours.turn(name, "hi", iii_context=False))
        while not (reply.done() or (await ours.call("claude::status", session_id=name))["live"]):
            await asyncio.sleep(0.01)
        started = time.perf_counter()
        process = ours.fleet.add_scripted_handler(name, url)
        await reply
        duration = (time.perf_counter() - started) * 1000
        await asyncio.to_thread(process.stop)
        return duration

    async def sdk() -> float:
        started = time.perf_counter()
        environment = agent_environment(ours.fleet.directory / next(homes), url)
        printed, _ = await _run(ours, environment, sys.executable, "-c", _QUERY)
        return (printed - started) * 1000

    pairs = await interleaved(handler, sdk, rounds)
    return pairs.figure("A new handler, to a queued turn's reply, to a new process's `query()`", "ms", at_most=1.3)


async def _status(ours: Rig, session_id: str, rounds: int) -> Figure:
    environment = settings_environment(ours.fleet.settings) | {"HOME": str(ours.cwd)}

    async def until_exit(*command: str | Path) -> float:
        started = time.perf_counter()
        _, exited = await _run(ours, environment, *command)
        return (exited - started) * 1000

    pairs = await interleaved(
        lambda: until_exit(_TURNPIKE, "status", session_id),
        lambda: until_exit(sys.executable, "-c", _PING, ours.settings.redis_url.get_secret_value()),
        rounds,
    )
    return pairs.figure("`turnpike status`, to a process that imports redis and pings it", "ms", at_most=1.6)


async def _run(ours: Rig, environment: Mapping[str, str], *command: str | Path) -> tuple[float, float]:
    """When the program printed its first line, and when it exited."""
    process = await asyncio.create_subprocess_exec(
        *command, cwd=ours.cwd, env=environment, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE
    )
    assert process.stdout
    try:
        async with asyncio.timeout(_SECONDS):
            await process.stdout.readline()
            printed = time.perf_counter()
            await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise RuntimeError(f"{command[0]} exited with status {process.returncode}")
    return printed, time.perf_counter()
