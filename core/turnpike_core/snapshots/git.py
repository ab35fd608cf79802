"""Running git, and turning its failures and the disk's into Turnpike's errors."""

import os
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from turnpike_core.errors import DiskFull, WorkspaceFailed
from turnpike_core.runtime.children import BlockingChild, run_child
from turnpike_core.runtime.files import FULL_DISK
from turnpike_core.snapshots.scrub import scrub_credentials

_PROGRESS = re.compile(rb"^(?:remote: )?[A-Z][\w ]+: +\d.*(?:\r|, done\. *$)\n?", re.M)
# A parallel checkout does not say why a write has failed.
_OF_A_FULL_DISK = ("Out of diskspace", "error: unable to write file '", *map(os.strerror, FULL_DISK))


class GitFailed(WorkspaceFailed):
    pass


async def run_git(
    *arguments: str | Path,
    cwd: Path,
    env: Mapping[str, str],
    stdin: bytes | IO[bytes] = b"",
    stdout: IO[bytes] | None = None,
    follow: Callable[[BlockingChild], tuple[bytes, bytes]] | None = None,
) -> bytes:
    """Run git and return its output, or raise `GitFailed` or `DiskFull`.

    A caller that monitors git passes `follow`, which waits for git in a thread and returns its stdout and stderr.
    """
    try:
        status, (output, errors) = await run_child(
            ["git", *arguments],
            follow or (lambda child: child.communicate(stdin if isinstance(stdin, bytes) else None)),
            cwd=cwd,
            env={**env, "LC_ALL": "C"},
            stdin=(subprocess.PIPE if stdin else subprocess.DEVNULL) if isinstance(stdin, bytes) else stdin,
            stdout=stdout or subprocess.PIPE,
        )
    except FileNotFoundError as error:
        raise WorkspaceFailed(f'"{error.filename}" was not found; workspaces need git and their directory') from error
    if status == 0:
        return output or b""
    said = _PROGRESS.sub(b"", scrub_credentials(errors)[-16_000:])
    cause = said.decode(errors="replace").strip()[-2000:] or f"status {status}"
    if any(sign in cause for sign in _OF_A_FULL_DISK):
        raise _disk_full(cause)
    raise GitFailed(f"git {arguments[0]} failed: {cause}")


def split_paths(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def join_paths(paths: Iterable[str]) -> bytes:
    return os.fsencode("".join(f"{path}\0" for path in paths))


def printable_path(path: str) -> str:
    """The path with escapes in place of any bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


@contextmanager
def disk_errors() -> Iterator[None]:
    """Turn an `OSError` into `DiskFull` or `WorkspaceFailed`."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL_DISK:
            raise _disk_full(str(error)) from error
        raise WorkspaceFailed(f"a workspace's files could not be read or written: {error}") from error


def _disk_full(cause: str) -> DiskFull:
    return DiskFull(
        f"the disk that holds the workspace is full ({cause}); free some, or lower TURNPIKE_MAX_CACHE_BYTES"
    )
