"""Running git so that a cancelled caller leaves nothing running."""

import errno
import os
import signal
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from turnpike_core.errors import DiskFull, WorkspaceFailed
from turnpike_core.snapshots.scrub import without_credentials
from turnpike_core.threads import to_the_end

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
    output, errors = await to_the_end(
        lambda: process.communicate(stdin if isinstance(stdin, bytes) else None), lambda: kill_group(process.pid)
    )
    if process.returncode == 0:
        return output or b""
    cause = without_credentials(errors).decode(errors="replace").strip()[-2000:] or f"status {process.returncode}"
    if "Out of diskspace" in cause or any(os.strerror(number) in cause for number in _FULL):
        raise _disk_full(cause)
    raise GitFailed(f"git {arguments[0]} failed: {cause}")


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
