"""Serving the listeners that sandboxes have opened."""

import socket
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import NoReturn, Self

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.tasks import forever
from turnpike_functions.hosts.grant import Grant


class Proxy:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @classmethod
    @asynccontextmanager
    async def open(cls, settings: Settings) -> AsyncIterator[Self]:
        yield cls(settings)

    def variables(self, grant: Grant) -> dict[str, str]:
        """The variables that lead a sandbox's programs to the proxy."""
        return {}

    async def serve(self, listeners: Mapping[int, socket.socket], grant: Callable[[], Grant]) -> NoReturn:
        """Serve one sandbox, whose listeners are given by port, until this is cancelled.

        A warm agent has another grant for each turn, and between turns one that does not hold.
        """
        await forever()
