"""One request from a sandbox, under the grant that the sandbox had when it came."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus

import h11

from turnpike_core.runtime.tasks import forever
from turnpike_functions.hosts.grant import Grant
from turnpike_functions.hosts.proxy.peer import PIECE_BYTES, Peer

_LATE_POLL_SECONDS = 0.05
_NAMED_CHARACTERS = 200


class Refused(Exception):
    """The message goes to the sandbox, and to the turn's warnings."""


def named(target: bytes) -> str:
    """What a sandbox asked for, without the parts that may be secret."""
    text = target.partition(b"?")[0].rpartition(b"@")[2][:_NAMED_CHARACTERS].decode("ascii", "replace")
    return "".join(character if character.isprintable() else "?" for character in text)


class Visit:
    def __init__(self, client: Peer, current: Callable[[], Grant], *, wants_body: bool = True) -> None:
        self.client, self.grant, self._current = client, current(), current
        self._wants_body, self._moved_at = wants_body, time.monotonic()

    @property
    def is_over(self) -> bool:
        return self._current() is not self.grant or not (self.grant.holds() or self.grant.is_late())

    def moved(self) -> None:
        """Call this before passing anything inwards. That need not wait for a late lease: the guard has the agent."""
        if self.is_over:
            raise ConnectionAbortedError("the turn is over")
        self._moved_at = time.monotonic()

    async def holding(self) -> None:
        """Await this before passing anything outwards. A late lease is either renewed, or ends the sandbox."""
        self.moved()
        while not self.grant.holds():
            await asyncio.sleep(_LATE_POLL_SECONDS)
            self.moved()

    @asynccontextmanager
    async def limited(self, silent_seconds: float) -> AsyncIterator[None]:
        """Raises `TimeoutError` once nothing has moved for so long, or when the grant is taken away."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def review() -> None:
            nonlocal timer
            timer.cancel()
            if self.grant.is_late():
                self._moved_at = time.monotonic()
            if not self.is_over and (left := self._moved_at + silent_seconds - time.monotonic()) > 0:
                timer = loop.call_later(left, review)
            elif not timeout.expired():
                timeout.reschedule(0)

        async with asyncio.timeout(None) as timeout:
            timer = loop.call_later(silent_seconds, review)
            self.grant.watchers.add(review)
            try:
                yield
            finally:
                self.grant.watchers.discard(review)
                timer.cancel()

    async def body(self) -> AsyncIterator[bytes]:
        async for piece in self.client.body():
            await self.holding()
            yield piece

    async def left(self) -> None:
        """Raises `OSError` when a client that has sent its whole request goes away."""
        if not self.client.http.trailing_data[0]:  # Requests that are sent ahead must not pile up.
            if not (data := await self.client.reader.read(PIECE_BYTES)):
                raise ConnectionResetError("the client has left")
            self.client.http.receive_data(data)
        await forever()

    async def answer(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        """Answer in the proxy's own words."""
        client, unsent = self.client, self.client.http.they_are_waiting_for_100_continue
        headers = [("content-type", content_type), ("content-length", str(len(body)))]
        head = h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=headers)
        await client.send(head, *([h11.Data(body)] if self._wants_body else []), h11.EndOfMessage())
        if client.http.their_state is h11.SEND_BODY and not unsent:
            async for _ in client.body():  # Closing with unread bytes would reset the connection, and lose the answer.
                pass
