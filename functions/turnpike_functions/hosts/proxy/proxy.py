"""Serving the listeners that sandboxes have opened."""

import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial
from http import HTTPStatus
from typing import NoReturn, Self

import h11

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.tasks import race
from turnpike_functions.hosts.grant import ENGINE_PORT, PROXY_PORT, Grant
from turnpike_functions.hosts.proxy import engine, git, models
from turnpike_functions.hosts.proxy.clients import Clients, make_room
from turnpike_functions.hosts.proxy.domains import DomainRoute
from turnpike_functions.hosts.proxy.forwarding import Unreachable
from turnpike_functions.hosts.proxy.outside import Outside
from turnpike_functions.hosts.proxy.peer import Peer
from turnpike_functions.hosts.proxy.visit import Refused, Visit, named

_ADDRESS = f"http://127.0.0.1:{PROXY_PORT}"
_LOOPBACK = "localhost,127.0.0.1,::1"  # That is the sandbox's own, where its tests start their servers.


class Proxy:
    def __init__(self, settings: Settings, outside: Outside, max_connections: int) -> None:
        self.settings, self.outside, self.max_connections = settings, outside, max_connections
        self.domains = DomainRoute(settings, outside)
        self.ports = tuple({PROXY_PORT, ENGINE_PORT, *self.domains.loopback_ports})
        """Where each sandbox is to listen."""

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, environment: Mapping[str, str] = os.environ) -> AsyncIterator[Self]:
        with closing(Outside(environment)) as outside:
            yield cls(settings, outside, make_room(settings))

    def variables(self) -> dict[str, str]:
        """The variables that lead a sandbox's programs to the proxy, even if only to have their refusal noted."""
        found = {"http_proxy": _ADDRESS, "https_proxy": _ADDRESS, "no_proxy": _LOOPBACK}
        for_node = {"NODE_USE_ENV_PROXY": "1"} if self.settings.allowed_domains else {}  # This slows Node's start.
        return found | {name.upper(): value for name, value in found.items()} | for_node

    async def git_configuration(self, grant: Grant) -> bytes:
        """What leads a sandbox's git to the proxy. It is no variable, since Codex hides those from its commands."""
        if not grant.repo:
            return b""
        has_others = bool(self.settings.allowed_domains)
        return await git.configuration(grant.repo, self.outside.environment, spares_neighbours=has_others)

    async def serve(self, listeners: Mapping[int, socket.socket], grant: Callable[[], Grant]) -> NoReturn:
        """Serve one sandbox, whose listeners are given by port, until this is cancelled.

        A warm agent has another grant for each turn, and between turns one that does not hold.
        """
        router = _Router(self, grant)
        accepting = (router.clients.accept(at, partial(router.converse, port)) for port, at in listeners.items())
        try:
            await race(*accepting)
        finally:
            await router.clients.close()


class _Router:
    """One sandbox's."""

    def __init__(self, proxy: Proxy, grant: Callable[[], Grant]) -> None:
        self.clients = Clients(proxy.max_connections)
        self._proxy, self._grant = proxy, grant
        self._models, self._git = models.ModelRoute(proxy.outside), git.GitRoute(proxy.settings, proxy.outside)

    async def converse(self, port: int, client: Peer) -> None:
        if port not in (PROXY_PORT, ENGINE_PORT):
            visit = Visit(client, self._grant)
            return await self._attend(visit, partial(self._proxy.domains.pass_through, visit, port), _say_nothing)
        with self.clients.idle(client):
            start = await client.reader.read(1)
        if start == b"0" and port == PROXY_PORT:  # Git's own protocol begins with a length, and HTTP with a word.
            visit = Visit(client, self._grant)
            serve, refuse = partial(self._git.serve_daemon, visit, start), partial(git.answer_daemon, visit)
            return await self._attend(visit, serve, lambda status, message: refuse(message))
        client.http.receive_data(start)
        while True:
            with self.clients.idle(client):
                request = await client.receive()
            if not isinstance(request, h11.Request):
                return None
            await self._route(port, Visit(client, self._grant, wants_body=request.method != b"HEAD"), request)
            if not client.next_cycle():
                return None

    async def _route(self, port: int, visit: Visit, request: h11.Request) -> None:
        proxy, target = self._proxy, request.target
        if target.startswith(f"{_ADDRESS}/".encode()):  # The client has ignored `no_proxy`.
            target = target[len(_ADDRESS) :]

        async def tell(status: int, message: str) -> None:
            await visit.answer(status, f"{message}\n".encode())

        async def unknown() -> None:
            raise Refused(f"{named(target)} is not a route of the proxy, and no setting allows it")

        if port == ENGINE_PORT:
            await self._attend(visit, partial(engine.serve, visit, request, proxy.settings, proxy.outside), tell)
        elif request.method == b"CONNECT":
            await self._attend(visit, partial(proxy.domains.tunnel, visit, request), tell)
        elif target.startswith(models.PREFIX):
            # The CLIs retry after most errors, but stop at once on this one.
            refuse = partial(models.answer_error, visit, HTTPStatus.BAD_REQUEST)
            await self._attend(visit, partial(self._models.serve, visit, request, target), lambda _, why: refuse(why))
        elif target.startswith(git.PREFIX):
            await self._attend(visit, partial(self._git.serve_http, visit, request, target), tell)
        elif target.startswith(b"http://"):
            await self._attend(visit, partial(proxy.domains.fetch, visit, request), tell)
        else:
            await self._attend(visit, unknown, tell)

    async def _attend(
        self, visit: Visit, serve: Callable[[], Awaitable[None]], tell: Callable[[int, str], Awaitable[None]]
    ) -> None:
        # A turn whose model falls silent is to end as `agent_idle`, and not by a connection that was dropped first.
        async with visit.limited(2 * self._proxy.settings.idle_seconds):
            try:
                if visit.is_over:
                    raise Refused("the proxy serves a sandbox only during its turn")
                await serve()
            except Refused as refusal:
                visit.grant.on_refusal(str(refusal))
                await tell(HTTPStatus.FORBIDDEN, str(refusal))
            except Unreachable as error:
                await tell(HTTPStatus.BAD_GATEWAY, str(error))


async def _say_nothing(status: int, message: str) -> None:
    """For a connection whose protocol is not known."""
