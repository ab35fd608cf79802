"""The connections that one sandbox has to the proxy. Their number bounds its share of descriptors and memory."""

import asyncio
import resource
import socket
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NoReturn

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.tasks import Background, within
from turnpike_functions.hosts.proxy.peer import Peer

_MOST, _FEWEST = 128, 8
_DESCRIPTORS = 1 << 16
_IDLE_SECONDS = 1  # How long a connection may wait for its next request while others wait for its place.
_FLUSH_SECONDS = 60


def make_room(settings: Settings) -> int:
    """Raise this process's limit on descriptors, and give the connections that each sandbox may have.

    All sandboxes together get half of the descriptors. A connection takes two, or one while its agent is paused.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (wanted := min(hard, _DESCRIPTORS)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := wanted, hard))
    return max(_FEWEST, min(_MOST, soft // 2 // (2 * settings.slots + settings.warm_processes)))


class Clients:
    def __init__(self, limit: int) -> None:
        self._limit, self._tasks = limit, Background()
        self._idle_since: dict[Peer, float] = {}  # The oldest is first.
        self._one_ended = asyncio.Event()

    async def accept(self, listener: socket.socket, serve: Callable[[Peer], Awaitable[None]]) -> NoReturn:
        """A connection beyond the limit waits for a place."""
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # The handler has no descriptor to spare until another is closed.
                await asyncio.sleep(_IDLE_SECONDS)
                continue
            try:
                await self._place()
            except BaseException:
                connection.close()
                raise
            task = self._tasks.start("serving a sandbox's connection", _serve(connection, serve))
            task.add_done_callback(partial(self._ended, connection))

    @contextmanager
    def idle(self, client: Peer) -> Iterator[None]:
        """Such a connection is closed only to make room, since a warm agent would find that out by a failed call."""
        self._idle_since[client] = time.monotonic()
        try:
            yield
        finally:
            del self._idle_since[client]

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _place(self) -> None:
        while len(self._tasks) >= self._limit:
            for client, since in list(self._idle_since.items())[:1]:
                if time.monotonic() - since >= _IDLE_SECONDS:
                    client.abort()
            self._one_ended.clear()
            await within(_IDLE_SECONDS / 4, self._one_ended)

    def _ended(self, connection: socket.socket, _: object) -> None:
        connection.close()  # A task that is cancelled before it begins has not done this.
        self._one_ended.set()


async def _serve(connection: socket.socket, serve: Callable[[Peer], Awaitable[None]]) -> None:
    with suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client = Peer(*await asyncio.open_connection(sock=socket.socket(fileno=connection.detach())), is_client=True)
        try:
            await serve(client)
            client.writer.close()
            async with asyncio.timeout(_FLUSH_SECONDS):
                await client.writer.wait_closed()
        finally:
            client.abort()
