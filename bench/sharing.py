"""Sessions from one large repository: what further ones add to the blob store, and how long their first turns take."""

import asyncio
import itertools
import os
import random
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from bench.figures import Figure, Trial, interleaved
from bench.rig import Rig, rig
from bench.snapshots import git
from turnpike_core.runtime.trees import remove

_FILES, _FILE_BYTES = 10_000, 5_000  # Each file has two versions that do not compress, so the history takes 100 MB.
_AUTHOR = ("-c", "user.name=Bench", "-c", "user.email=bench@example.invalid")


async def sharing() -> AsyncIterator[Figure]:
    """Each session starts on a new handler, with its own clone."""
    async with _origin() as origin, rig(repo_paths=[str(origin.parent)]) as ours:
        first = await _added_by_session(ours, "first", origin)
        yield Figure("The first session from a 100 MB repository", [first / 1e6], note="MB")

        async def further(name: str, what: str, **source: str) -> Figure:
            added = await _added_by_session(ours, name, origin, **source)
            note = f"% of the first's blobs: {added / 1000:.3g} KB"
            return Figure(f"A further session{what}", [100 * added / first], at_most=1, note=note)

        yield await further("same", "")
        for version in range(2, 7):
            await _commit(origin, range(version, _FILES, _FILES // 3), version)
        yield await further("later", ", five commits later")
        await git(origin, "checkout", "-qb", "topic", "HEAD~2")
        await _commit(origin, range(0, _FILES, _FILES // 10), version=7)
        await git(origin, "checkout", "-q", "main")
        yield await further("topic", ", on another branch", ref="topic")


async def repositories(rounds: int = 5) -> AsyncIterator[Figure]:
    async with _origin() as origin, rig(repo_paths=[str(origin.parent)]) as ours:
        names = (f"s{number}" for number in itertools.count())
        ours.add_noop_handler("warm", pool="warm")
        await ours.ready()

        async def first_turn(pool: str, repo: Path) -> float:
            return await _timed(partial(ours.turn, next(names), pool=pool, workspace={"repo": str(repo)}))

        async def on_a_new_handler(repo: Path) -> float:
            handler = ours.add_noop_handler(name := next(names), pool=name)
            await ours.ready()
            seconds = await first_turn(name, repo)
            await asyncio.to_thread(handler.stop)
            await asyncio.to_thread(remove, handler.directory)
            return seconds

        async def of_a_new_repository() -> float:
            (alias := origin.with_name(next(names))).symlink_to(origin)  # Two spellings of a URL share nothing.
            return await on_a_new_handler(alias)

        async def clone_and_turn() -> float:
            seconds = await _timed(partial(git, origin.parent, "clone", "-q", "--no-local", origin.name, "clone"))
            seconds += await _timed(partial(ours.noop, next(names), pool="warm"))
            await asyncio.to_thread(remove, origin.with_name("clone"))
            return seconds

        await first_turn("warm", origin)

        async def row(name: str, trial: Trial, at_most: float | None = None) -> Figure:
            return (await interleaved(trial, clone_and_turn, rounds)).figure(name, "s", at_most=at_most)

        further = "A further session's first turn"
        yield await row(f"{further}, on a handler that has had one", partial(first_turn, "warm", origin), at_most=1.5)
        yield await row(f"{further}, on a new handler", partial(on_a_new_handler, origin), at_most=1.5)
        yield await row("The first session's first turn, on a new handler", of_a_new_repository)


async def _timed(step: Callable[[], Awaitable[object]]) -> float:
    await asyncio.to_thread(os.sync)  # Neither side pays for writing out what the other has left.
    started = time.perf_counter()
    await step()
    return time.perf_counter() - started


@asynccontextmanager
async def _origin() -> AsyncIterator[Path]:
    with tempfile.TemporaryDirectory() as directory:
        (origin := Path(directory) / "origin").mkdir()
        await git(origin, "init", "-q", "-b", "main")
        for version in range(2):
            await _commit(origin, range(_FILES), version)
        await git(origin, "repack", "-adq")
        yield origin


async def _added_by_session(ours: Rig, name: str, origin: Path, **source: str) -> int:
    ours.add_noop_handler(name, pool=name)
    await ours.ready()
    before = await ours.blob_bytes()
    await ours.turn(name, pool=name, workspace={"repo": str(origin), **source})
    return await ours.blob_bytes() - before


async def _commit(origin: Path, files: range, version: int) -> None:
    chance = random.Random(version)
    for number in files:
        file = origin / f"package{number // 1000}/module{number // 50}/file{number}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(chance.randbytes(_FILE_BYTES))
    await git(origin, "add", ".")
    await git(origin, *_AUTHOR, "-c", "gc.auto=0", "commit", "-qm.")
