"""Turns of the real Claude Code CLI, against the Agent SDK's `query()`, which is what the stock worker calls.

Run as a program, it is the scripted model, whose work is thereby counted on neither side.
"""

import asyncio
import itertools
import os
import shutil
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from pathlib import Path
from unittest import mock

import click
import psutil
from claude_agent_sdk import ClaudeAgentOptions, ResultMessage, query

from bench.figures import Figure, Trial, interleaved
from bench.rig import Rig, family, rig
from bench.usage import time_and_cpu
from turnpike_core.store import Store
from turnpike_core.values.jsonio import JsonObject
from turnpike_dev.environment import agent_environment
from turnpike_dev.model import ScriptedModel
from turnpike_dev.services import Service

_SAME_AS_THE_SDK: JsonObject = {"iii_context": False}


async def agent_turns() -> AsyncIterator[Figure]:
    async with rig(neighbours=True) as ours:
        url, home = ours.add_model(), ours.fleet.directory / "sdk-home"
        ours.fleet.add_scripted_handler("warm", url, {"agents": "claude"})
        spare = ours.fleet.add_scripted_handler(
            "spare", url, {"agents": "claude", "pool": "spare", "spare_processes": 1}
        )
        cold = ours.fleet.add_scripted_handler("cold", url, {"agents": "claude", "pool": "cold", "warm_processes": 0})
        await ours.ready()
        # The SDK hands its process's whole environment to the CLI.
        with mock.patch.dict(os.environ, agent_environment(home, url), clear=True):
            for figure in await _follow_up(ours):
                yield figure
            for figure in await _long_session(ours, cold.home, home):
                yield figure
            for figure in await _first(ours, spare):
                yield figure


async def _query(cwd: Path, resume: str | None = None) -> str:
    """One turn as the stock worker runs it, which replies when `query()` has ended."""
    options = ClaudeAgentOptions(
        cwd=cwd,
        resume=resume,
        system_prompt={"type": "preset", "preset": "claude_code"},
        setting_sources=[],
        permission_mode="acceptEdits",
        max_turns=50,
    )
    (result,) = [message async for message in query(prompt="hi", options=options) if isinstance(message, ResultMessage)]
    return result.session_id


async def _follow_up(ours: Rig) -> list[Figure]:
    conversation = await _query(ours.cwd)
    await (turn := partial(ours.turn, "follow-up", "hi", **_SAME_AS_THE_SDK))()
    times, cpu = await time_and_cpu(ours, "warm", turn, partial(_query, ours.cwd, conversation), turns=5)
    return [
        times.figure("Follow-up turn, time, to `query()` with resume", "ms", at_most=0.15),
        cpu.figure("Follow-up turn, CPU, to `query()` with resume", "ms", at_most=0.25),
    ]


async def _first(ours: Rig, handler: Service) -> list[Figure]:
    """Each turn has a new workspace. Only `handler` keeps a spare, from the round that is thrown away onwards."""
    sessions = (f"first-{number}" for number in itertools.count())

    def first(**fields: str) -> Trial:
        return _after_a_rest(lambda: ours.turn(next(sessions), "hi", **_SAME_AS_THE_SDK, **fields))

    async def on_a_spare() -> float:
        duration = await first(pool="spare")()
        async with asyncio.timeout(60):  # Neither side is timed while the next spare starts.
            while "\nturnpike_handler_spare 1" not in (await asyncio.to_thread(handler.get, "/metrics"))[1]:
                await asyncio.sleep(0.05)
        return duration

    theirs = _after_a_rest(lambda: _query(ours.cwd))
    without, with_one = await interleaved(first(), theirs, 15), await interleaved(on_a_spare, theirs, 15)
    memory = max(family(handler), key=psutil.Process.create_time).memory_full_info()
    return [
        with_one.figure("First turn with a spare ready, to `query()`", "ms", at_most=0.65),
        without.figure("First turn with no spare, to `query()`", "ms", at_most=1.1),
        Figure("A spare Claude Code process", [memory.rss / 1e6], note=f"MB resident, {memory.uss / 1e6:.0f} its own"),
    ]


async def _long_session(ours: Rig, handler_home: Path, sdk_home: Path) -> list[Figure]:
    before = await _redis_bytes(ours)
    for _ in range(100):
        reply = await ours.turn("long", "hi", cwd=str(ours.cwd), **_SAME_AS_THE_SDK)
    stored = (await _redis_bytes(ours) - before) / 100
    resident = max(process.memory_info().rss for process in family(ours.fleet.processes["warm"])[1:])
    await ours.turn("long", "hi", pool="cold", **_SAME_AS_THE_SDK)
    projects = handler_home / ".claude" / "projects"
    shutil.copytree(projects, sdk_home / ".claude" / "projects", dirs_exist_ok=True)

    async def with_no_cache() -> float:
        shutil.rmtree(projects)
        return await _after_a_rest(lambda: ours.turn("long", "hi", **_SAME_AS_THE_SDK))()

    pairs = await interleaved(with_no_cache, _after_a_rest(lambda: _query(ours.cwd, reply["claude_session_id"])), 15)
    return [
        pairs.figure("A 100-turn session with no cache, to `query()` from local disk", "ms", at_most=1.2),
        Figure("Redis's memory for each of those turns", [stored / 1000], note="KB"),
        Figure("The warm Claude Code process of that session", [resident / 1_000_000], note="MB resident"),
    ]


async def _redis_bytes(ours: Rig) -> int:
    async with Store.open(ours.settings) as store:
        return int((await store.database.server_settings())["used_memory"])


def _after_a_rest(step: Callable[[], Awaitable[object]]) -> Trial:
    """So that neither side is timed while the other is still tidying up."""

    async def trial() -> float:
        await asyncio.sleep(0.1)
        started = time.perf_counter()
        await step()
        return (time.perf_counter() - started) * 1000

    return trial


if __name__ == "__main__":
    with ScriptedModel(port=int(sys.argv[1]), record=False):
        click.echo("listening")
        threading.Event().wait()
