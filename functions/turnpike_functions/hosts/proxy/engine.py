"""The route to the engine, which is a WebSocket with a port of its own, as the `iii` command needs."""

import re
from urllib.parse import urlsplit

import h11

from turnpike_core.config.settings import Settings
from turnpike_functions.hosts.proxy.forwarding import connection, pass_back
from turnpike_functions.hosts.proxy.masking import Mask
from turnpike_functions.hosts.proxy.outside import Origin, Outside, addressed
from turnpike_functions.hosts.proxy.peer import end_to_end, header
from turnpike_functions.hosts.proxy.tunnels import splice
from turnpike_functions.hosts.proxy.visit import Refused, Visit

_UPGRADE = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]
# The engine may share its server with others, and a path must not lead to those.
_TARGET = re.compile(rb"(?P<path>(/\w[\w-]*)*)/?(?P<query>\?[^#]*)?")


async def serve(visit: Visit, request: h11.Request, settings: Settings, outside: Outside) -> None:
    if not (settings.allow_engine and visit.grant.engine_url):
        raise Refused("a connection to the engine was refused; the operator can set allow_engine")
    if header(request, b"upgrade").lower() != b"websocket" or not (asked := _TARGET.fullmatch(request.target)):
        raise Refused("the engine's port takes only a WebSocket to the engine, and no setting allows more")
    async for _ in visit.body():
        pass
    origin = Origin.of(url := urlsplit(visit.grant.engine_url))
    origin = outside.routed(origin) if origin.tls else origin
    path = url.path.rstrip("/").encode() + asked["path"] if asked["path"] else url.path.encode() or b"/"
    await visit.holding()
    async with connection(outside, origin, for_http=False) as server:
        headers = end_to_end(request.headers) + _UPGRADE
        await server.send(addressed(origin, b"GET", path + (asked["query"] or b""), headers), h11.EndOfMessage())
        answer = await server.receive()
        if isinstance(answer, h11.Response):
            await pass_back(visit, answer, server, end_to_end(answer.headers), Mask())
        elif isinstance(answer, h11.InformationalResponse) and server.http.their_state is h11.SWITCHED_PROTOCOL:
            await visit.client.send(answer)
            unsent, unreceived = visit.client.http.trailing_data[0], server.http.trailing_data[0]
            await splice(visit, server, unsent=unsent, unreceived=unreceived)
