"""A running CLI's pipes. asyncio's streams would not report its exit while a daemon holds one of them open."""

import asyncio
import os
import signal
from contextlib import suppress
from typing import cast

_STDERR_BYTES = 16_384
_DRAIN_SECONDS = 0.5


class Pipes(asyncio.SubprocessProtocol):
    def __init__(self, max_line_bytes: int) -> None:
        self.max_line_bytes = max_line_bytes
        self.overflowed = False
        self.stderr = b""
        """The end of it."""
        self.exited = asyncio.Event()
        self.lines: asyncio.Queue[bytes | None] = asyncio.Queue()
        """Ends with None."""
        self._unfinished = bytearray()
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

    def send(self, number: signal.Signals) -> None:
        if self.status is None:
            with suppress(ProcessLookupError):
                os.kill(self._transport.get_pid(), number)

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.exited.wait()

    async def close(self) -> None:
        self.send(signal.SIGKILL)
        try:
            await self.wait(2)
        finally:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self.stderr = (self.stderr + data)[-_STDERR_BYTES:]
            return
        for index, piece in enumerate(data.split(b"\n")):
            if self.overflowed:
                return
            if index:
                self._end_line()
            self._unfinished += piece
            if len(self._unfinished) > self.max_line_bytes:
                self.overflowed = True
                self._unfinished.clear()
                self.send(signal.SIGKILL)

    def process_exited(self) -> None:
        self.exited.set()
        self._drain = asyncio.get_running_loop().call_later(_DRAIN_SECONDS, self.connection_lost, None)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._drain:
            self._drain.cancel()
        self._end_line()
        self.lines.put_nowait(None)

    def _end_line(self) -> None:
        if self._unfinished:
            self.lines.put_nowait(bytes(self._unfinished))
            self._unfinished.clear()
