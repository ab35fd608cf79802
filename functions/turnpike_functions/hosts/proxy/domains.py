"""The route to `allowed_domains`: a tunnel for HTTPS, and plain HTTP for an entry that names its port."""

import socket
from http import HTTPStatus
from urllib.parse import urlsplit

import h11
import psutil

from turnpike_core.config.settings import Settings
from turnpike_core.net.destinations import HTTPS_PORT, Address, Destination, as_address, may_dial
from turnpike_core.runtime.threads import detached
from turnpike_functions.hosts.proxy.forwarding import Call, Unreachable, connection, forward, pass_back
from turnpike_functions.hosts.proxy.masking import Mask
from turnpike_functions.hosts.proxy.outside import Origin, Outside, look_up, proxy_for
from turnpike_functions.hosts.proxy.peer import Peer, end_to_end, framing
from turnpike_functions.hosts.proxy.tunnels import splice
from turnpike_functions.hosts.proxy.visit import Refused, Visit, named

_UNPRIVILEGED_PORT = 1024


class DomainRoute:
    def __init__(self, settings: Settings, outside: Outside) -> None:
        self._allowed, self._outside = list(map(Destination.parse, settings.allowed_domains)), outside

    @property
    def loopback_ports(self) -> dict[int, str]:
        """The allowed ports of the handler's loopback. Programs ask no proxy for those, so a sandbox gets them too."""
        found = ((entry.port or HTTPS_PORT, str(entry.hosts).removesuffix("/32")) for entry in self._allowed)
        return {port: host for port, host in found if host in ("localhost", "127.0.0.1") and port >= _UNPRIVILEGED_PORT}

    async def pass_through(self, visit: Visit, port: int) -> None:
        origin = await self._checked(visit, f"https://{self.loopback_ports[port]}:{port}".encode(), is_plain=False)
        async with connection(self._outside, origin, for_http=False) as server:
            await splice(visit, server)

    async def tunnel(self, visit: Visit, request: h11.Request) -> None:
        origin = await self._checked(visit, b"https://" + request.target, is_plain=False)
        async for _ in visit.body():
            pass
        async with connection(self._outside, origin, for_http=False) as server:
            await visit.client.send(h11.Response(status_code=HTTPStatus.OK, reason="OK", headers=[]))
            await splice(visit, server, unsent=visit.client.http.trailing_data[0])

    async def fetch(self, visit: Visit, request: h11.Request) -> None:
        origin = await self._checked(visit, request.target, is_plain=True)
        url = urlsplit(request.target)
        target = (url.path or b"/") + (b"?" + url.query if url.query else b"")

        async def take(response: h11.Response, server: Peer) -> None:
            await pass_back(visit, response, server, end_to_end(response.headers), Mask())

        headers = end_to_end(request.headers) + framing(request)
        await forward(visit, self._outside, Call(origin, request.method, target, headers), take)

    async def _checked(self, visit: Visit, url: bytes, *, is_plain: bool) -> Origin:
        """The server, with those of its addresses that may be dialled."""
        try:
            host, port, *_ = Origin.of(urlsplit(url.decode("ascii")))
        except ValueError:
            raise Refused("a program asked the proxy for something that is not a host and a port") from None
        origin = Origin(host.removesuffix("."), port)
        what = named(origin.authority.encode())
        if not any(entry.admits(origin.host, port, is_plain=is_plain) for entry in self._allowed):
            entry = what if is_plain else what.removesuffix(f":{HTTPS_PORT}")
            kind = "plain HTTP" if is_plain else "a connection"
            raise Refused(f'{kind} to {what} was refused; the operator can add "{entry}" to allowed_domains')
        await visit.holding()  # A lookup leaves the machine too.
        origin = origin._replace(via=proxy_for(origin.host, port, self._outside.environment, secure=not is_plain))
        try:
            found = await look_up(origin.host, port)
        except OSError as error:
            if origin.via:  # Often only that proxy can look up names.
                return origin
            raise Unreachable(origin, error) from None
        own = await detached(_own_addresses)
        passed = [at for at in found if (ip := as_address(at)) and may_dial(origin.host, ip, port, self._allowed, own)]
        if not passed or (origin.via and passed != found):
            address = Origin(next(at for at in found if at not in passed), port).authority
            raise Refused(
                f"{what} was refused, since its address is private or the handler's own; "
                f'the operator can add "{address}" to allowed_domains'
            )
        return origin._replace(addresses=passed)


def _own_addresses() -> set[Address | None]:
    families = (socket.AF_INET, socket.AF_INET6)
    return {as_address(at.address) for card in psutil.net_if_addrs().values() for at in card if at.family in families}
