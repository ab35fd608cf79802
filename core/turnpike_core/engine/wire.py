"""The socket to the engine. A frame is encoded only when it can be written. A silent engine is disconnected."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from turnpike_core.config.settings import Settings
from turnpike_core.engine.frames import encode
from turnpike_core.errors import TurnpikeError
from turnpike_core.runtime.tasks import race
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import MiB

PING_SECONDS = 10.0
SILENCE_SECONDS = 30.0
_BUSY_SPELLS = 6
_CLOSE_SECONDS = 1


class Disconnected(TurnpikeError):
    code = "engine_unreachable"


class Wire:
    def __init__(self, socket: ClientConnection, max_bytes: int) -> None:
        self.gone: Disconnected | None = None
        """Why nothing more can be sent."""
        self._socket, self._max_bytes = socket, max_bytes
        self._pongs: deque[asyncio.Future[None]] = deque()
        self._received = 0

    @classmethod
    async def connect(cls, settings: Settings) -> Self:
        headers = {"Authorization": f"Bearer {settings.token.get_secret_value()}"} if settings.token else {}
        try:
            socket = await connect(
                settings.engine_url,
                additional_headers=headers,
                max_size=80 * MiB,
                compression=None,
                proxy=None,
                ping_interval=None,  # `watch` pings instead, and also notices an engine that has stopped reading.
                close_timeout=_CLOSE_SECONDS,
            )
        except (OSError, WebSocketException) as error:
            raise Disconnected(str(error).replace(settings.engine_url, "it") or type(error).__name__) from None
        return cls(socket, settings.max_bus_bytes)

    async def receive(self) -> bytes:
        try:
            data = await self._socket.recv(decode=False)
        except ConnectionClosed as error:
            raise self._closed(error) from None
        self._received += 1
        return data

    async def send(self, frame: JsonObject, cut: Sequence[str] = ()) -> None:
        await self._drained()
        await self._write(frame, cut)

    async def barrier(self) -> None:
        """Wait until the engine has read all that was sent, and we have read what it said to that."""
        await self._drained()
        self._pongs.append(pong := asyncio.get_running_loop().create_future())
        await self._write({"type": "ping"})
        await pong
        if self.gone:
            raise self.gone

    async def watch(self) -> None:
        """End the connection when the engine does not answer a ping, and with it every other wait for the engine."""
        with suppress(Disconnected):
            while not self.gone:
                await asyncio.sleep(PING_SECONDS)
                await race(self.barrier(), self._lose_patience())
        self._socket.transport.abort()

    async def _lose_patience(self) -> None:
        """In a flood the pong waits behind the calls, so it is given longer while frames keep coming."""
        for _ in range(_BUSY_SPELLS):
            received = self._received
            await asyncio.sleep(SILENCE_SECONDS)
            if received == self._received:
                break
        self.gone = self.gone or Disconnected("it did not answer a ping")

    def ponged(self) -> None:
        if self._pongs and not (pong := self._pongs.popleft()).done():
            pong.set_result(None)

    async def close(self) -> None:
        with suppress(TimeoutError):  # The closing handshake waits behind whatever the engine has not read.
            async with asyncio.timeout(2 * _CLOSE_SECONDS):
                await self._socket.close()
        self._socket.transport.abort()

    async def _drained(self) -> None:
        """Wait for room in the socket's buffer, so that frames do not pile up there.

        A lock would let one sender through for each round of the event loop, and a round can bring thousands of calls.
        """
        try:
            while self._socket.paused:
                await self._socket.drain()
        except OSError as error:
            raise self._closed(error) from None
        if self.gone:
            raise self.gone

    async def _write(self, frame: JsonObject, cut: Sequence[str] = ()) -> None:
        try:
            await self._socket.send(encode(frame, self._max_bytes, cut), text=True)
        except ConnectionClosed as error:
            raise self._closed(error) from None

    def _closed(self, cause: Exception) -> Disconnected:
        self.gone = self.gone or Disconnected(f"the connection was closed: {cause}")
        while self._pongs:
            self.ponged()
        return self.gone
