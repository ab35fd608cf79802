"""Passing a request out and its answer back. Each side is read only as fast as the other takes it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import h11

from turnpike_core.runtime.tasks import race
from turnpike_functions.hosts.proxy.masking import Mask
from turnpike_functions.hosts.proxy.outside import Origin, Outside, addressed
from turnpike_functions.hosts.proxy.peer import GONE, Headers, Peer, framing, header
from turnpike_functions.hosts.proxy.visit import Refused, Visit


class Unreachable(OSError):
    def __init__(self, origin: Origin, error: OSError) -> None:
        super().__init__(f"{origin.authority} cannot be reached: {str(error) or 'it did not answer in time'}")


class Call(NamedTuple):
    origin: Origin
    method: bytes
    target: bytes
    headers: Headers
    body: bytes | None = None
    """None for the client's, as it comes."""


Take = Callable[[h11.Response, Peer], Awaitable[None]]


async def forward(
    visit: Visit, outside: Outside, call: Call, take: Take, on_sent: Callable[[bool], None] = lambda sent: None
) -> None:
    """Make the call, and have `take` deal with its answer. The server's connection is closed if the client leaves.

    `on_sent` is told whether the server has the request. Raises `Unreachable` if the server gives no answer.
    """
    if call.body is None:
        async with connection(outside, call.origin) as server:
            await _stream_request(visit, call, server)
            await race(_take_answer(call, server, take), visit.left(), expected=GONE)
    else:
        await race(_exchange(visit, outside, call, take, on_sent), visit.left(), expected=GONE)


async def pass_back(
    visit: Visit,
    response: h11.Response,
    server: Peer,
    headers: Headers,
    mask: Mask,
    on_piece: Callable[[bytes], None] = lambda piece: None,
) -> None:
    headers = [(name, mask.whole(value)) for name, value in headers] + framing(response)
    client = visit.client
    await client.send(
        h11.Response(status_code=response.status_code, reason=mask.whole(response.reason), headers=headers)
    )
    async for piece in server.body():
        on_piece(piece)
        visit.moved()
        if shown := mask.piece(piece):
            await client.send(h11.Data(shown))
    await client.send(*([h11.Data(mask.held)] if mask.held else []), h11.EndOfMessage())


def is_encoded(message: h11.Request | h11.Response) -> bool:
    return header(message, b"content-encoding").lower() not in (b"", b"identity")


async def _exchange(visit: Visit, outside: Outside, call: Call, take: Take, on_sent: Callable[[bool], None]) -> None:
    body = call.body or b""
    length = [(b"content-length", b"%d" % len(body))] if body or call.method == b"POST" else []
    request = _request(call, length)
    while True:
        kept = outside.reuse(call.origin)
        async with connection(outside, call.origin, kept) as server:
            await visit.holding()
            on_sent(True)
            try:
                await server.send(request, h11.Data(body), h11.EndOfMessage())
                response = await server.response()
            except OSError as error:
                on_sent(False)
                if kept:  # A server may close an idle connection just as it is used again.
                    continue
                raise Unreachable(call.origin, error) from None
            return await take(response, server)


async def _stream_request(visit: Visit, call: Call, server: Peer) -> None:
    await visit.holding()
    # A server that left the body unread would take it for requests, and their answers would go to the next session.
    await server.send(_request(call, [(b"connection", b"close")]))
    async for piece in visit.body():
        with suppress(OSError):  # A server that refuses a request need not read it all, and its answer says why.
            await server.send(h11.Data(piece))
    with suppress(OSError):
        await server.send(h11.EndOfMessage())


def _request(call: Call, more: Headers) -> h11.Request:
    try:
        return addressed(call.origin, call.method, call.target, call.headers + more)
    except OSError as error:
        raise Refused(f"the call to {call.origin.authority} cannot be made: {error}") from None


async def _take_answer(call: Call, server: Peer, take: Take) -> None:
    try:
        response = await server.response()
    except OSError as error:
        raise Unreachable(call.origin, error) from None
    await take(response, server)


@asynccontextmanager
async def connection(
    outside: Outside, origin: Origin, kept: Peer | None = None, *, for_http: bool = True
) -> AsyncIterator[Peer]:
    try:
        server = kept or await outside.connect(origin, for_http=for_http)
    except OSError as error:
        raise Unreachable(origin, error) from None
    try:
        yield server
    finally:
        outside.release(origin, server)
