"""Serving the listeners that sandboxes have opened."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from http import HTTPStatus
from typing import NoReturn, Self

import h11

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.tasks import Background
from turnpike_functions.hosts.grant import PROXY_PORT, Grant
from turnpike_functions.hosts.proxy import models
from turnpike_functions.hosts.proxy.outside import Outside
from turnpike_functions.hosts.proxy.peer import Peer
from turnpike_functions.hosts.proxy.visit import Refused, Visit, named


class Proxy:
    def __init__(self, settings: Settings, outside: Outside) -> None:
        self._settings, self._outside = settings, outside

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings, environment: Mapping[str, str] = os.environ) -> AsyncIterator[Self]:
        with closing(Outside(environment)) as outside:
            yield cls(settings, outside)

    def variables(self, grant: Grant) -> dict[str, str]:
        """The variables that lead a sandbox's programs to the proxy."""
        return {}

    async def serve(self, listeners: Mapping[int, socket.socket], grant: Callable[[], Grant]) -> NoReturn:
        """Serve one sandbox, whose listeners are given by port, until this is cancelled.

        A warm agent has another grant for each turn, and between turns one that does not hold.
        """
        clients, route = Background(), models.ModelRoute(self._outside)
        listeners[PROXY_PORT].setblocking(False)
        try:
            while True:
                connection, _ = await asyncio.get_running_loop().sock_accept(listeners[PROXY_PORT])
                clients.start("serving a sandbox's connection", self._converse(connection, grant, route))
        finally:
            await clients.cancel()

    async def _converse(self, connection: socket.socket, grant: Callable[[], Grant], route: models.ModelRoute) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client = Peer(*await asyncio.open_connection(sock=connection), is_client=True)
        with suppress(OSError), closing(client.writer):
            while isinstance(request := await client.receive(), h11.Request):
                visit = Visit(client, grant)
                async with visit.limited(self._settings.idle_seconds):
                    try:
                        if visit.is_over:
                            raise Refused("the proxy serves a sandbox only during a turn")
                        if not request.target.startswith(models.PREFIX):
                            raise Refused(f"{named(request.target)} is not a route of the proxy")
                        await route.serve(visit, request, request.target)
                    except Refused as refusal:
                        visit.grant.on_refusal(str(refusal))
                        await models.answer_error(visit, HTTPStatus.BAD_REQUEST, str(refusal))
                if not client.next_cycle():
                    return
