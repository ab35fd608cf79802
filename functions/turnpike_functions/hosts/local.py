"""The handler's own machine as a host: programs are the handler's children, and inherit its environment."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar, cast

from turnpike_core.runtime.children import guarded
from turnpike_core.runtime.tasks import within
from turnpike_core.values.units import KiB, MiB
from turnpike_functions.guard import Guard
from turnpike_functions.hosts.base import Child, Command, Host, Job, OnStderr

_STDERR_BYTES = 16 * KiB
_UNREAD_BYTES = 4 * MiB
_DRAIN_SECONDS = 0.5  # Output is read for this long after an exit, if something else holds the pipes open.
_REAP_SECONDS = 2

ChildT = TypeVar("ChildT", bound="LocalChild")


class LocalHost(Host):
    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator[Self]:
        scratch = Path(tempfile.mkdtemp(prefix="tp-"))
        async with Guard.start(remove=scratch) as guard:
            yield cls(guard, scratch)

    async def spawn(self, command: Command, job: Job, on_stderr: OnStderr) -> Child:
        return await start_child(LocalChild(on_stderr), command, job)


async def start_child(child: ChildT, command: Command, job: Job, descriptors: Sequence[int] = ()) -> ChildT:
    variables = {**(os.environ if command.inherit else {}), **command.variables, **job.tree.environment()}
    try:
        transport, _ = await asyncio.get_running_loop().subprocess_exec(
            lambda: child,
            *command.argv,
            cwd=command.cwd,
            env=guarded({name: value for name, value in variables.items() if value is not None}),
            stderr=subprocess.STDOUT if command.merge_stderr else subprocess.PIPE,
            start_new_session=True,
            pass_fds=descriptors,
        )
    except ValueError as error:  # An argument or a variable holds a NUL or a lone surrogate.
        raise OSError(str(error)) from None
    job.tree.adopt(transport.get_pid())
    return child


class LocalChild(asyncio.SubprocessProtocol):
    """asyncio's streams would not report a program's exit while a daemon that it left holds one of them open."""

    def __init__(self, on_stderr: OnStderr) -> None:
        self.stderr = b""
        self.unread_bytes = 0
        self._on_stderr = on_stderr
        self._pieces: deque[bytes] = deque()
        self._readable, self._exited = asyncio.Event(), asyncio.Event()
        self._at_end = False

    @property
    def pid(self) -> int:
        return self._transport.get_pid()

    @property
    def status(self) -> int | None:
        return self._transport.get_returncode()

    @property
    def is_alive(self) -> bool:
        return self.status is None

    @property
    def unsent_bytes(self) -> int:
        return self._stdin.get_write_buffer_size()

    async def read(self) -> bytes:
        while not self._pieces:
            if self._at_end:
                return b""
            self._readable.clear()
            await self._readable.wait()
        piece = self._pieces.popleft()
        self._count_unread(-len(piece))
        return piece

    def write(self, data: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(data)

    def close_input(self) -> None:
        self._stdin.close()

    def send_signal(self, number: signal.Signals, *, to_group: bool = False) -> None:
        with suppress(ProcessLookupError, PermissionError):
            if to_group:
                os.killpg(self._transport.get_pid(), number)
            elif self.status is None:
                os.kill(self.pid, number)

    async def close(self) -> None:
        try:
            await within(_REAP_SECONDS, self._exited)  # Closing sooner would race asyncio to reap the process.
        finally:
            if not self._stdin.is_closing():
                self._stdin.abort()
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)
        self._stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        self._stdout = cast(asyncio.ReadTransport, self._transport.get_pipe_transport(1))

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            unfinished = self.stderr.rpartition(b"\n")[2]
            self.stderr = (self.stderr + data)[-_STDERR_BYTES:]
            if lines := (unfinished + data).rpartition(b"\n")[0]:
                self._on_stderr(lines)
        elif not self._at_end:
            self._pieces.append(data)
            self._count_unread(len(data))
            self._readable.set()

    def process_exited(self) -> None:
        self._exited.set()
        self._count_unread(0)
        asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._at_end = True
        self._readable.set()

    def _count_unread(self, change: int) -> None:
        """Stop reading while output piles up. A program that has exited gets room for what it left in the pipe."""
        self.unread_bytes += change
        if self.unread_bytes > _UNREAD_BYTES * (2 if self._exited.is_set() else 1):
            self._stdout.pause_reading()
        else:
            self._stdout.resume_reading()
