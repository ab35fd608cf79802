"""A running CLI's pipes. asyncio's streams would not report its exit while a daemon holds one of them open."""

import asyncio
import os
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import cast

_STDERR_BYTES = 16_384
_UNREAD_BYTES = 4 << 20
_LINES_AT_ONCE = 100
_DRAIN_SECONDS = 0.5


class Pipes(asyncio.SubprocessProtocol):
    def __init__(self, max_line_bytes: int, read_log: Callable[[bytes], None]) -> None:
        """`read_log` is given standard error as it comes, in whole lines."""
        self.max_line_bytes = max_line_bytes
        self.overflowed = False
        self.stderr = b""
        """The end of it."""
        self.exited = asyncio.Event()
        self.unread_bytes = 0
        self._read_log = read_log
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue()  # An empty chunk ends them.
        self._drain: asyncio.TimerHandle | None = None

    @property
    def status(self) -> int | None:
        return self._transport.get_returncode()

    def give(self, data: bytes) -> None:
        """Write all of standard input."""
        stdin = cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0))
        if not stdin.is_closing():
            stdin.write(data)
            stdin.close()

    async def lines(self) -> AsyncIterator[bytes]:
        """Standard output, up to its end or to a line that is too long."""
        line = bytearray()
        while chunk := await self._chunks.get():
            self._count_unread(-len(chunk))
            for index, piece in enumerate(chunk.split(b"\n")):
                if index and line:
                    yield bytes(line)
                    line.clear()
                line += piece
                if len(line) > self.max_line_bytes:
                    self.overflowed = True
                    await self.kill()
                    return
                if index % _LINES_AT_ONCE == _LINES_AT_ONCE - 1:
                    await asyncio.sleep(0)
        if line:
            yield bytes(line)

    def send(self, number: signal.Signals) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self._transport.get_pid(), number)

    async def kill(self) -> None:
        self.send(signal.SIGKILL)
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await self.exited.wait()

    async def close(self) -> None:
        try:
            await self.kill()
        finally:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._read_log((self.stderr.rpartition(b"\n")[2] + data).rpartition(b"\n")[0])
            self.stderr = (self.stderr + data)[-_STDERR_BYTES:]
        else:
            self._chunks.put_nowait(data)
            self._count_unread(len(data))

    def process_exited(self) -> None:
        self.exited.set()
        self._count_unread(0)
        self._drain = asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._drain:
            self._drain.cancel()
        self._chunks.put_nowait(b"")

    def _count_unread(self, change: int) -> None:
        """Make the CLI wait while its lines do. One that has exited gets room for what it left in the pipe."""
        self.unread_bytes += change
        stdout = cast(asyncio.ReadTransport, self._transport.get_pipe_transport(1))
        if self.unread_bytes > _UNREAD_BYTES * (2 if self.exited.is_set() else 1):
            stdout.pause_reading()
        else:
            stdout.resume_reading()
