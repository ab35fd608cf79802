"""Bytes in both directions, unread."""

from turnpike_core.runtime.tasks import forever, race
from turnpike_functions.hosts.proxy.peer import GONE, PIECE_BYTES, Peer
from turnpike_functions.hosts.proxy.visit import Visit


async def splice(visit: Visit, server: Peer, *, unsent: bytes = b"", unreceived: bytes = b"") -> None:
    """Carry on until the server has no more to say. The other arguments are what each side has said already."""

    async def outwards() -> None:
        piece = unsent
        while piece := piece or await visit.client.reader.read(PIECE_BYTES):
            await visit.holding()
            await server.write(piece)
            piece = b""
        if server.writer.can_write_eof():
            server.writer.write_eof()
            await forever()

    async def inwards() -> None:
        piece = unreceived
        while piece := piece or await server.reader.read(PIECE_BYTES):
            visit.moved()
            await visit.client.write(piece)
            piece = b""

    await race(outwards(), inwards(), expected=GONE)
