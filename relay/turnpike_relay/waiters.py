"""Calls that the relay holds until their turn settles."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from turnpike_core.engine.budget import Ticket
from turnpike_core.errors import RelayDraining, StoreUnavailable, UnknownTurn
from turnpike_core.runtime.tasks import within
from turnpike_core.store import Store
from turnpike_core.store.keys import TurnKey
from turnpike_core.store.turns import TurnView
from turnpike_core.values.text import quoted

_POLL_SECONDS = 1  # The poll finds the settled turns whose news was lost.


class Waiters:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiters: dict[TurnKey, set[asyncio.Event]] = {}
        self._nudged = asyncio.Event()
        self._abandoned = False

    def __len__(self) -> int:
        return sum(map(len, self._waiters.values()))

    @contextmanager
    def register(self, turn: TurnKey) -> Iterator[asyncio.Event]:
        """The waiter is set when the turn may have settled. Register it before anything can settle the turn."""
        waiter = asyncio.Event()
        self._waiters.setdefault(turn, set()).add(waiter)
        try:
            yield waiter
        finally:
            self._waiters[turn].discard(waiter)
            if not self._waiters[turn]:
                del self._waiters[turn]

    async def settled(
        self,
        turn: TurnKey,
        turn_id: str,
        waiter: asyncio.Event,
        ticket: Ticket,
        before_reading: Callable[[], Awaitable[None]] | None = None,
    ) -> TurnView:
        """Wait until the turn has settled. The call holds almost none of the memory budget meanwhile."""
        while True:
            ticket.rest()
            if not self._abandoned:
                await waiter.wait()
                waiter.clear()
            if before_reading and not self._abandoned:
                await before_reading()
            with suppress(StoreUnavailable):
                await ticket.resume()
                if (view := await self._store.turns.read(turn, ticket.need_to_read)) is None:
                    raise unknown_turn(turn_id)
                if view.closing:
                    return view
                del view  # It has the session's id, which may be long.
            if self._abandoned:
                raise RelayDraining(
                    f"the relay is shutting down, and turn {quoted(turn_id)} goes on without it; "
                    "ask `result` for that turn_id to get its outcome"
                )

    def wake(self, turns: Iterable[TurnKey]) -> None:
        for turn in turns:
            for waiter in self._waiters.get(turn, ()):
                waiter.set()

    def poll_now(self) -> None:
        self._nudged.set()

    def abandon(self) -> None:
        """Fail the calls whose turns have not settled, now and from now on."""
        self._abandoned = True
        self.wake(self._waiters)

    async def poll(self) -> NoReturn:
        while True:
            await within(_POLL_SECONDS, self._nudged)
            self._nudged.clear()
            if self._waiters:
                with suppress(StoreUnavailable):
                    self.wake(await self._store.turns.over(list(self._waiters)))


def unknown_turn(turn_id: str) -> UnknownTurn:
    return UnknownTurn(f"there is no turn {quoted(turn_id)}: it was never admitted, or has expired or been deleted")
