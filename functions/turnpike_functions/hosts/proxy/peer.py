"""One end of a connection, and HTTP/1.1 on it. A peer that goes away or talks nonsense raises `OSError`."""

import asyncio
from collections.abc import AsyncIterator, Iterable

import h11

from turnpike_core.values.units import KiB

Headers = list[tuple[bytes, bytes]]

PIECE_BYTES = 64 * KiB
GONE = (OSError,)
"""Both ends of a connection may go away at once, which is no fault of the handler's."""
_MAX_HEAD_BYTES = 64 * KiB
_EVENTS_AT_ONCE, _CHUNKS_AT_ONCE = 4, 8
_HOP_BY_HOP = (b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"expect", b"host")
_FRAMING = (b"content-length", b"transfer-encoding")


class Peer:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_client: bool = False) -> None:
        self.reader, self.writer = reader, writer
        self.http = h11.Connection(h11.SERVER if is_client else h11.CLIENT, _MAX_HEAD_BYTES)
        self._events = 0

    async def receive(self) -> h11.Event:
        # A read of what is buffered does not yield, so a flood of tiny chunks or requests would hold the loop.
        self._events += 1
        if self._events % _EVENTS_AT_ONCE == 0:
            await asyncio.sleep(0)
        while not (event := self._buffered()):
            self.http.receive_data(await self.reader.read(PIECE_BYTES))
        return event

    async def response(self) -> h11.Response:
        while isinstance(event := await self.receive(), h11.InformationalResponse):
            pass
        if not isinstance(event, h11.Response):
            raise ConnectionError("the connection was closed without an answer")
        return event

    async def body(self) -> AsyncIterator[bytes]:
        if self.http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        event: h11.Event | None = None
        while isinstance(event := event or await self.receive(), h11.Data):
            chunks = []  # Those that came together go on together, which saves writes here and reads there.
            while isinstance(event, h11.Data):
                chunks.append(event.data)
                event = self._buffered() if len(chunks) < _CHUNKS_AT_ONCE else None
            yield b"".join(chunks)

    async def send(self, *events: h11.Event) -> None:
        try:
            data = b"".join([self.http.send(event) or b"" for event in events])
        except h11.LocalProtocolError:
            raise ConnectionError("the message does not fit the connection") from None
        await self.write(data)

    async def write(self, data: bytes) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError("the connection was closed")
        self.writer.write(data)
        await self.writer.drain()

    def next_cycle(self) -> bool:
        """Make ready for another request, if the connection can carry one."""
        if reusable := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return reusable

    def abort(self) -> None:
        """Unlike a close, this never waits for a peer that does not read."""
        self.writer.transport.abort()

    def _buffered(self) -> h11.Event | None:
        try:
            event = self.http.next_event()
        except h11.RemoteProtocolError:  # Its message may quote a header.
            raise ConnectionError("the connection was closed early, or did not carry HTTP") from None
        return event if isinstance(event, h11.Event) else None


def header(message: h11.Request | h11.Response, name: bytes) -> bytes:
    return next((value for found, value in message.headers if found == name), b"")


def end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """The headers that are about neither one connection nor the length of the body."""
    return [pair for pair in headers if pair[0] not in _HOP_BY_HOP + _FRAMING and not pair[0].startswith(b"proxy-")]


def framing(message: h11.Request | h11.Response) -> Headers:
    """One header at most, so that the next peer cannot take the body to end elsewhere than h11 did."""
    found = [(name, value) for name in _FRAMING if (value := header(message, name))]
    return found[-1:]
