"""Calls that the relay holds until their turn settles."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from turnpike_core.engine.budget import Ticket, reading_bytes
from turnpike_core.errors import RelayDraining, StoreUnavailable, UnknownTurn
from turnpike_core.runtime.tasks import within
from turnpike_core.store import Store
from turnpike_core.store.keys import TurnKey
from turnpike_core.store.turns import TurnView
from turnpike_core.values.text import quoted

_POLL_SECONDS = 1  # for news that was lost


class Waiting:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._bells: dict[TurnKey, set[asyncio.Event]] = {}
        self._nudged = asyncio.Event()
        self._abandoned = False

    def __len__(self) -> int:
        return sum(map(len, self._bells.values()))

    @contextmanager
    def bell(self, turn: TurnKey) -> Iterator[asyncio.Event]:
        """Rings when the turn may have settled. Hang it up before anything that could settle the turn."""
        bell = asyncio.Event()
        self._bells.setdefault(turn, set()).add(bell)
        try:
            yield bell
        finally:
            self._bells[turn].discard(bell)
            if not self._bells[turn]:
                del self._bells[turn]

    async def settled(
        self,
        turn: TurnKey,
        turn_id: str,
        bell: asyncio.Event,
        ticket: Ticket,
        before_reading: Callable[[], Awaitable[None]] | None = None,
    ) -> TurnView:
        while True:
            ticket.rest()
            if not self._abandoned:
                await bell.wait()
                bell.clear()
            with suppress(StoreUnavailable):
                await ticket.resume()
                if (stored := await self._store.sizes.turn(turn)).over:
                    if before_reading:
                        ticket.rest()
                        await before_reading()
                        await ticket.resume()
                    await ticket.need(reading_bytes(stored.size))
                    if (view := await self._store.turns.read(turn)) is None:
                        raise unknown_turn(turn_id)
                    if view.closing:
                        return view
            if self._abandoned:
                raise RelayDraining(
                    f"the relay is shutting down, and turn {quoted(turn_id)} goes on without it; "
                    "ask `result` for that turn_id to get its outcome"
                )

    def ring(self, turns: Iterable[TurnKey]) -> None:
        for turn in turns:
            for bell in self._bells.get(turn, ()):
                bell.set()

    def poll_now(self) -> None:
        self._nudged.set()

    def abandon(self) -> None:
        self._abandoned = True
        self.ring(self._bells)

    async def poll(self) -> NoReturn:
        while True:
            await within(_POLL_SECONDS, self._nudged)
            self._nudged.clear()
            if self._bells:
                with suppress(StoreUnavailable):
                    self.ring(await self._store.turns.over(list(self._bells)))


def unknown_turn(turn_id: str) -> UnknownTurn:
    return UnknownTurn(f"there is no turn {quoted(turn_id)}: it was never admitted, or has expired or been deleted")
