"""Running a program off the event loop, so that neither a cancelled caller nor a killed handler leaves it running."""

import os
import selectors
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar

from turnpike_core.runtime.threads import to_the_end

T = TypeVar("T")
BlockingChild = subprocess.Popen[bytes]
Stream = int | IO[bytes]

HANDLER_TAG = "III_HANDLER_TAG"
"""A variable that every child of a handler inherits. The guard ends whatever has it when the handler is gone."""

_KEPT_BYTES = 1 << 16
_POLL_SECONDS = 0.05


def guarded(env: Mapping[str, str]) -> dict[str, str]:
    """An environment that was not copied from ours, with what the guard needs to find its process."""
    return {**env, HANDLER_TAG: os.environ[HANDLER_TAG]} if HANDLER_TAG in os.environ else {**env}


async def run_child(
    command: Sequence[str | Path],
    follow: Callable[[BlockingChild], T],
    *,
    cwd: Path,
    env: Mapping[str, str],
    stdin: Stream = subprocess.DEVNULL,
    stdout: Stream = subprocess.PIPE,
    stderr: Stream = subprocess.PIPE,
) -> tuple[int, T]:
    """Return the exit status and the result of `follow`, which runs in a thread and waits for the child to exit.

    The child has a session of its own: no terminal to prompt on, and one group, which is killed however this ends.
    """
    running: list[BlockingChild] = []
    cancelled = threading.Event()

    def run() -> tuple[int, T]:
        with subprocess.Popen(
            command, cwd=cwd, env=guarded(env), stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
        ) as child:
            running.append(child)
            try:
                if cancelled.is_set():
                    _kill_group(child)
                result = follow(child)
            finally:
                _kill_group(child)
        return child.returncode, result

    def hasten() -> None:
        cancelled.set()
        for child in running:
            _kill_group(child)

    return await to_the_end(run, hasten)


def read_tails(child: BlockingChild, look: Callable[[int], None] = lambda printed: None) -> tuple[bytes, bytes]:
    """Return the ends of the child's stdout and stderr. `look` is called often, with the bytes printed so far.

    This returns when the child exits, since a process that it left behind may hold the pipes open.
    """
    tails = {pipe.fileno(): bytearray() for pipe in (child.stdout, child.stderr) if pipe}
    printed = 0
    with selectors.DefaultSelector() as selector:
        for descriptor in tails:
            selector.register(descriptor, selectors.EVENT_READ)
        exited = False
        while not exited:
            if not selector.get_map():
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_POLL_SECONDS)
            exited = child.poll() is not None
            for key, _ in selector.select(0 if exited or not selector.get_map() else _POLL_SECONDS):
                if not (data := os.read(key.fd, 1 << 20)):  # One read empties a pipe.
                    selector.unregister(key.fd)
                printed += len(data)
                tails[key.fd] += data
                del tails[key.fd][:-_KEPT_BYTES]
            if not exited:
                look(printed)
    output, errors = (bytes(tails[pipe.fileno()]) if pipe else b"" for pipe in (child.stdout, child.stderr))
    return output, errors


def _kill_group(child: BlockingChild) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
