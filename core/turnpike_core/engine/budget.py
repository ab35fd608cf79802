"""What keeps the relay's memory bounded, whatever it is asked.

1. A call is let in while the calls in flight fit in `max_bytes_in_flight`. Until its work begins it is only bytes.
2. It waits for a place in its function's lane, so a flood of one kind of call holds up no other kind.
3. If its work needs much memory, for a large request or a large read, it moves to the lane's heavy side, so that it
   holds up no light call, and waits there for a share of `WORK_BYTES`.

A call that is held until its turn settles keeps only its share of the first.
"""

import asyncio
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

from turnpike_core.config.settings import Settings
from turnpike_core.errors import Overloaded, RequestTooLarge
from turnpike_core.runtime.room import Room, Share
from turnpike_core.values import jsonio
from turnpike_core.values.units import KiB, MiB

WORK_BYTES = 96 * MiB
LIST_BYTES = WORK_BYTES // 2  # A list is not measured before it is read.
SPEND_BYTES = WORK_BYTES // 4  # Summing the ledger can take long, so its whole lane leaves room for a list.
CALL_BYTES = 6 * KiB  # This covers a waiting call's task, its stack frames and its ids.
_LIGHT_WORK_BYTES = 256 * KiB  # Only the lanes' widths bound work of this size.
_HEAVY_WIDTH = 4  # The heavy side is narrow, so that no one kind of call fills the queue for memory.
_GAP_SECONDS = 0.1
_URGENT_RESERVE_BYTES = 16 * MiB
_URGENT_REQUEST_BYTES = 16 * KiB
# What one byte and one value of JSON take while they are parsed, copied and written out again.
_REQUEST_COPIES, _STORED_COPIES, _VALUE_BYTES = 12, 6, 130
# A request with more values than this is too costly to parse beside a full budget, so the rest count as in flight.
_VALUES_IN_WORK, _EXCESS_VALUE_BYTES = 1_000_000, 100


@dataclass(frozen=True, eq=False)
class Lane:
    name: str
    width: int
    """How many of the lane's calls are worked on at once."""
    patience: float | None = 20
    """How long a call waits for a place before it is refused. Callers give up after 30 s, unless told otherwise."""


URGENT = Lane("status and stop", 32)
TURNS = Lane("new turns", 64, patience=120)
HELD = Lane("held calls", 64, patience=None)
RESULTS = Lane("results", 16)
EVENTS = Lane("replays of events", 8)
LISTS = Lane("lists", 2)
SPEND = Lane("reads of the ledger", 2)
DIFFS = Lane("diffs", 2)
FILES = Lane("reads of workspaces", 4)
DELETIONS = Lane("deletions", 16)
RESTORES = Lane("forks and rewinds", 16)
OTHER = Lane("other calls", 64)


def parsed_bytes(data: bytes) -> int:
    """Estimate the memory that JSON text takes once it is parsed."""
    return len(data) + _VALUE_BYTES * jsonio.count_values(data)


def reading_bytes(stored: int) -> int:
    """Estimate the memory that it takes to read so many bytes from Redis and to send them on."""
    return _STORED_COPIES * stored


class Budget:
    def __init__(
        self, max_bytes: int = sys.maxsize, max_request_bytes: int = sys.maxsize, max_values: int = sys.maxsize
    ) -> None:
        self.max_values = max_values
        self.refusals = 0
        """Calls that were refused as `overloaded`."""
        self.calls = 0
        self._max_request_bytes = max_request_bytes
        self._in_flight, self._urgent_reserve = Room(max_bytes), Room(_URGENT_RESERVE_BYTES)
        self._work = Room(WORK_BYTES)
        self._lanes: dict[tuple[Lane, bool], Room] = {}

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.max_bytes_in_flight, settings.max_request_bytes, settings.max_request_values)

    @property
    def bytes_in_flight(self) -> int:
        return self._in_flight.used + self._urgent_reserve.used

    def check(self, frame: bytes) -> int:
        """Returns the number of JSON values in a request. Raises `RequestTooLarge`."""
        if len(frame) > self._max_request_bytes:
            raise RequestTooLarge(
                f"the request has {len(frame)} bytes, and max_request_bytes is {self._max_request_bytes}; "
                "put large content in the workspace, or raise the limit"
            )
        if (values := jsonio.count_values(frame)) > self.max_values:
            raise RequestTooLarge(
                f"the request has {values} JSON values and keys, and max_request_values is {self.max_values}; "
                "send large data as text, put it in the workspace, or raise the limit"
            )
        return values

    def let_in(self, size: int, lane: Lane) -> Share:
        share = self._urgent_reserve.take_now(size) if lane is URGENT else None
        if share := share or self._in_flight.take_now(size):
            return share
        raise _overloaded(f"its calls in flight fill max_bytes_in_flight ({self._in_flight.capacity})")

    async def place_in(self, lane: Lane, *, heavy: bool = False) -> Share:
        if (room := self._lanes.get((lane, heavy))) is None:
            room = self._lanes[lane, heavy] = Room(min(lane.width, _HEAVY_WIDTH) if heavy else lane.width)
        if place := room.take_now(1):
            return place
        try:
            async with asyncio.timeout(lane.patience):
                return await room.take()
        except TimeoutError:
            raise _overloaded(f"this call waited {lane.patience:g} s behind other {lane.name}") from None

    async def work(self, size: int) -> AbstractContextManager[object, None]:
        """Wait for the memory that a piece of work needs. Whoever has a share must not wait for a second."""
        return await self._work.take(size) if size > _LIGHT_WORK_BYTES else nullcontext()


class Ticket(AbstractContextManager["Ticket", None]):
    """What one call has of the budget, from its arrival until its reply has been sent."""

    __slots__ = ("_budget", "_in_flight", "_lane", "_place", "_work", "_work_bytes")

    def __init__(self, budget: Budget) -> None:
        self._budget, self._lane = budget, OTHER
        self._in_flight: Share | None = None
        self._place: Share | None = None
        self._work: AbstractContextManager[object, None] | None = None
        self._work_bytes = 0

    async def begin(self, frame: bytes, lane: Lane, added_bytes: int = 0) -> None:
        """Wait until the call may be parsed. `added_bytes` is what its function will add to the request."""
        budget = self._budget
        if lane is URGENT and len(frame) > _URGENT_REQUEST_BYTES:
            lane = OTHER
        values = budget.check(frame)
        excess = _EXCESS_VALUE_BYTES * max(0, values - _VALUES_IN_WORK)
        self._in_flight = budget.let_in(CALL_BYTES + len(frame) + excess, lane)
        budget.calls += 1
        await self._move_to(lane)
        await self.need(_REQUEST_COPIES * (len(frame) + added_bytes) + 2 * _VALUE_BYTES * values)
        if self._work_bytes > WORK_BYTES:
            # Such a request takes the event loop for up to a second. Without a gap between two of them, the socket
            # would hardly be read, and a `status` that arrived behind a flood would wait for most of it.
            await asyncio.sleep(_GAP_SECONDS)

    async def need(self, size: int) -> None:
        """Wait until the call may use this much memory."""
        if size <= max(self._work_bytes, _LIGHT_WORK_BYTES):
            return
        if self._work:
            self._stop_work()
        else:
            await self._move_to(self._lane, heavy=True)
        self._work, self._work_bytes = await self._budget.work(size), size

    async def need_to_read(self, stored: int) -> None:
        await self.need(reading_bytes(stored))

    def hold(self, kept_bytes: int) -> None:
        """The call has let go of its request, but for `kept_bytes`, and now only waits."""
        if self._in_flight:
            self._in_flight.resize(CALL_BYTES + kept_bytes)
        self.rest()

    def rest(self) -> None:
        self._stop_work()
        if self._place:
            self._place.release()
            self._place = None

    async def resume(self) -> None:
        """Wait until a held call may work again. This is never refused, since its turn has been admitted."""
        await self._move_to(HELD)

    async def _move_to(self, lane: Lane, *, heavy: bool = False) -> None:
        self.rest()
        self._lane, self._place = lane, await self._budget.place_in(lane, heavy=heavy)

    def _stop_work(self) -> None:
        if self._work:
            self._work.__exit__(None, None, None)
        self._work, self._work_bytes = None, 0

    def __exit__(self, *details: object) -> None:
        self.rest()
        if self._in_flight:
            self._in_flight.release()
            self._budget.calls -= 1


def _overloaded(cause: str) -> Overloaded:
    return Overloaded(f"the relay is overloaded: {cause}. Nothing was changed; repeat the call after a pause")
