"""Running git and other blocking work so that a cancelled caller leaves nothing running."""

import asyncio
import errno
import os
import signal
import subprocess
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, ParamSpec, TypeVar

from turnpike_core.errors import DiskFull, WorkspaceFailed
from turnpike_core.snapshots.scrub import without_credentials

P = ParamSpec("P")
T = TypeVar("T")

_FULL = (errno.ENOSPC, errno.EDQUOT)


class GitFailed(WorkspaceFailed):
    pass


async def run_git(
    *arguments: str | Path,
    cwd: Path,
    env: Mapping[str, str],
    stdin: bytes | IO[bytes] = b"",
    stdout: IO[bytes] | None = None,
) -> bytes:
    try:
        process = subprocess.Popen(
            ["git", *arguments],
            cwd=cwd,
            env={**env, "LC_ALL": "C"},
            stdin=subprocess.PIPE if isinstance(stdin, bytes) else stdin,
            stdout=stdout or subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # no terminal to prompt on, and one group to kill
        )
    except FileNotFoundError as error:
        raise WorkspaceFailed(f'"{error.filename}" was not found; workspaces need git and their directory') from error
    output, errors = await _finish(
        lambda: process.communicate(stdin if isinstance(stdin, bytes) else None), lambda: kill_group(process.pid)
    )
    if process.returncode == 0:
        return output or b""
    cause = without_credentials(errors).decode(errors="replace").strip()[-2000:] or f"status {process.returncode}"
    if "Out of diskspace" in cause or any(os.strerror(number) in cause for number in _FULL):
        raise _disk_full(cause)
    raise GitFailed(f"git {arguments[0]} failed: {cause}")


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a cancellation waits for the function, which may be changing files."""
    return await _finish(lambda: function(*args, **kwargs), lambda: None)


async def _finish(work: Callable[[], T], hasten: Callable[[], None]) -> T:
    # A thread of its own: slow clones must not use up the loop's few shared ones.
    executor = ThreadPoolExecutor(1)
    future = asyncio.get_running_loop().run_in_executor(executor, work)
    executor.shutdown(wait=False)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if not future.done():
            hasten()
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # seen, and of no interest now
        raise


async def together(*work: Awaitable[T]) -> list[T]:
    """Run at once, and let all finish before raising the first failure."""
    results = []
    # With return_exceptions, a cancelled gather also waits for each of its tasks to clean up.
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


def kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def split_paths(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def join_paths(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def printable(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


@contextmanager
def disk_errors() -> Iterator[None]:
    """Give the file system's failures their names."""
    try:
        yield
    except OSError as error:
        if error.errno in _FULL:
            raise _disk_full(str(error)) from error
        raise WorkspaceFailed(f"a workspace's files could not be read or written: {error}") from error


def _disk_full(cause: str) -> DiskFull:
    return DiskFull(
        f"the disk that holds the workspace is full ({cause}); free some, or lower TURNPIKE_MAX_CACHE_BYTES"
    )
