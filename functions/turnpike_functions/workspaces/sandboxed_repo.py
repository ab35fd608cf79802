"""The snapshot repo of a workspace that a sandbox writes to.

Git takes no configuration from a work tree, but it opens each `.gitignore`, `.gitattributes` and nested `HEAD` there,
and reads them whole. Any of those may be a pipe, or a sparse file of any size.
"""

import asyncio
import resource
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from turnpike_core.errors import WorkspaceFailed
from turnpike_core.runtime.children import BlockingChild
from turnpike_core.runtime.tasks import Background
from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots.git import run_git
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.values.units import GiB, MiB

_LOOK_SECONDS = 1.0
_IDLE_LOOKS = 5
_ALLOCATION_BYTES, _LISTING_BYTES = 256 * MiB, 1 * GiB
_ON_OBJECTS = ("pack-objects", "index-pack", "cat-file")  # Their memory depends on what has passed the size limit.


class SandboxedRepo(SnapshotRepo):
    def __init__(self, path: Path, work_tree: Path) -> None:
        super().__init__(path, work_tree)
        self.confined_to = work_tree

    async def _run(
        self, arguments: tuple[str | Path, ...], env: dict[str, str], stdin: bytes | IO[bytes], stdout: IO[bytes] | None
    ) -> bytes:
        started: list[int] = []
        env = env | {"GIT_WORK_TREE": "."}  # Git would follow a link in a longer path by hand.
        if is_limited := arguments[0] not in _ON_OBJECTS:
            env["GIT_ALLOC_LIMIT"] = str(_ALLOCATION_BYTES)  # This holds from git's start, unlike the limit on the sum.

        def follow(child: BlockingChild) -> tuple[bytes, bytes]:
            started.append(child.pid)
            if is_limited and sys.platform == "linux":
                with suppress(ProcessLookupError, PermissionError):
                    resource.prlimit(child.pid, resource.RLIMIT_DATA, (_LISTING_BYTES, _LISTING_BYTES))
            return child.communicate(stdin if isinstance(stdin, bytes) else None)

        watcher = Background()
        try:
            async with asyncio.timeout(None) as timeout:
                watcher.start("watching git", _expire_when_idle(started, timeout))
                return await run_git(*arguments, cwd=self.work_tree, env=env, stdin=stdin, stdout=stdout, follow=follow)
        except TimeoutError:
            raise WorkspaceFailed(
                f"git {arguments[0]} was left waiting by the workspace; delete any pipe there that is named "
                ".gitignore or .gitattributes, or that lies in a git directory"
            ) from None
        finally:
            await watcher.cancel()


async def _expire_when_idle(started: list[int], timeout: asyncio.Timeout) -> None:
    before, idle_looks = None, 0
    while idle_looks < _IDLE_LOOKS:
        await asyncio.sleep(_LOOK_SECONDS)
        now = await in_thread(_sleep_count, started[0]) if started else None
        before, idle_looks = now, idle_looks + 1 if now is not None and now == before else 0
    timeout.reschedule(0)


def _sleep_count(pid: int) -> int | None:
    """How often the threads of git and its workers have gone to sleep, if all of them sleep now."""
    with suppress(psutil.Error):
        processes = [git := psutil.Process(pid), *git.children()]
        threads = [psutil.Process(thread.id) for process in processes for thread in process.threads()]
        if all(thread.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE) for thread in threads):
            return sum(thread.num_ctx_switches().voluntary for thread in threads)
    return None
