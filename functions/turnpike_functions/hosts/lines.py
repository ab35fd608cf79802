"""A program's output, line by line."""

import asyncio
from collections import deque

from turnpike_core.errors import LineTooLong
from turnpike_functions.hosts.base import Child

_LINES_AT_ONCE = 100


class Lines:
    def __init__(self, child: Child, title: str, max_bytes: int) -> None:
        self._child, self._title, self._max_bytes = child, title, max_bytes
        self._whole: deque[bytes] = deque()
        self._unfinished = bytearray()
        self._count = 0

    @property
    def are_waiting(self) -> bool:
        return bool(self._whole or self._child.unread_bytes)

    async def next(self) -> bytes | None:
        """None once the program has exited. Raises `LineTooLong`. Cancelling this loses no line."""
        self._count += 1
        if self._count % _LINES_AT_ONCE == 0:
            await asyncio.sleep(0)  # A program that prints without end must not hold up the other turns.
        while not self._whole:
            self._check(len(self._unfinished))
            piece = await self._child.read()
            if not (piece or self._unfinished):
                return None
            *whole, rest = (piece or b"\n").split(b"\n")
            if whole:
                whole[0] = bytes(self._unfinished + whole[0])
                self._unfinished.clear()
            self._whole += whole
            self._unfinished += rest
        self._check(len(self._whole[0]))
        return self._whole.popleft()

    def _check(self, length: int) -> None:
        if length > self._max_bytes:
            raise LineTooLong(
                f"{self._title} printed a line of more than {self._max_bytes:,} bytes; raise max_line_bytes"
            )
