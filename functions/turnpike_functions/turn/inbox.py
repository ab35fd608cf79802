"""The one way into a running turn. The handler, the turn's limits and its own errands all send it messages."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from turnpike_core.errors import LeaseLost, TurnFailed


@dataclass(frozen=True)
class Stop:
    """A caller has stopped the turn."""


@dataclass(frozen=True)
class HandOver:
    """The handler is draining, and leaves the rest of the turn to another."""

    at_once: bool = False
    """The agent is interrupted, where otherwise it leaves off between two tool calls."""


@dataclass(frozen=True)
class Fail:
    """A limit is exceeded, or the turn's events or checkpoints cannot be stored."""

    error: TurnFailed


@dataclass(frozen=True)
class LeaseRevoked:
    """The turn is no longer this handler's."""


Cut = Stop | HandOver | Fail
"""A reason to end a turn early."""


def interrupts(cut: Cut) -> bool:
    """Whether a prompted agent is to be interrupted, and not just asked to leave off between two tool calls."""
    return not isinstance(cut, HandOver) or cut.at_once


class CutShort(Exception):
    """The turn was cut before its agent was prompted."""

    def __init__(self, cut: Cut) -> None:
        self.cut = cut


class Inbox:
    def __init__(self) -> None:
        self.cut: Cut | None = None
        """Why the agent is to be interrupted. The first reason stands, except that any other beats a hand-over."""
        self.has_mail = asyncio.Event()
        """Redis has a steering message or an answer for the turn. Those are read once the agent is prompted."""
        self._unread = asyncio.Queue[Cut]()
        self._lease, self._start = _CancelScope(), _CancelScope()

    def put(self, message: Cut | LeaseRevoked) -> None:
        if isinstance(message, LeaseRevoked):
            self._lease.cancel()
            return
        if interrupts(message) and not isinstance(self.cut, Stop | Fail):
            self.cut = message
        self._unread.put_nowait(message)
        self._start.cancel()

    async def get(self) -> Cut:
        return await self._unread.get()

    @asynccontextmanager
    async def while_leased(self) -> AsyncIterator[None]:
        """Cancel the block and raise `LeaseLost` if the lease is revoked."""
        async with self._lease.active():
            yield
        if self._lease.cancelled:
            raise LeaseLost("the turn's lease was revoked")

    @asynccontextmanager
    async def unless_cut(self) -> AsyncIterator[None]:
        """Cancel the block and raise `CutShort` at any message. Before the prompt, no hand-over needs to wait."""
        async with self._start.active():
            yield
        if self._start.cancelled:
            raise CutShort(self.cut or HandOver())


class _CancelScope:
    """A block that others can cancel, even before it begins. It is a timeout whose deadline is then set to now."""

    def __init__(self) -> None:
        self.cancelled = False
        self._timeout: asyncio.Timeout | None = None

    def cancel(self) -> None:
        if self._timeout and not self.cancelled:
            self._timeout.reschedule(0)
        self.cancelled = True

    @asynccontextmanager
    async def active(self) -> AsyncIterator[None]:
        timeout = asyncio.timeout_at(0 if self.cancelled else None)
        try:
            async with timeout as self._timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
        finally:
            self._timeout = None
