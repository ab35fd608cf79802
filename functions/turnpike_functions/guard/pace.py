"""When a tree is worth measuring.

A look costs far more than a waiting agent does, and the machine's totals cost next to nothing. A tree that grows moves
those totals, unless something else shrinks by as much at that moment.
"""

_STALE_SECONDS = 15


class Pace:
    """For one limit. Amounts are in its unit, and a machine's total is None where the system does not tell it."""

    def __init__(self, limit: int, total: int | None, now: float) -> None:
        self._limit, self._used = limit, 0
        self._lowest = self._highest = total or 0
        self._looked_at = now
        self.is_rising = True
        """Whether the tree would soon reach the limit, if it went on as between the last two looks."""

    def is_due(self, total: int | None, now: float) -> bool:
        was_rising, self.is_rising = self.is_rising and self._used > 0, False
        if total is None:
            return True
        self._lowest, self._highest = min(self._lowest, total), max(self._highest, total)
        has_moved = self._highest - self._lowest > (self._limit - self._used) / 2
        return total > self._limit and (was_rising or has_moved or now - self._looked_at > _STALE_SECONDS)

    def looked(self, used: int, total: int | None, now: float) -> None:
        self.is_rising = used - self._used > abs(self._limit - used) / 4
        self._used, self._looked_at = used, now
        self._lowest = self._highest = total or 0
