"""Retrying with exponential backoff and jitter, so that processes which fail together do not retry in step."""

import asyncio
import math
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

E = TypeVar("E", bound=Exception)
T = TypeVar("T")

FOREVER = math.inf


class Backoff:
    """The pauses between the attempts at one thing.

    A ceiling doubles from `first` to `longest` seconds, and each pause is drawn from its upper half. `patience` counts
    from now, so it includes the time that the attempts take.
    """

    def __init__(self, first: float, longest: float, patience: float = FOREVER) -> None:
        self._ceiling, self._longest = min(first, longest), longest
        self._give_up = time.monotonic() + patience

    async def pause(self) -> bool:
        """Sleep until the next attempt is due. Returns False at once if the patience has run out."""
        if (left := self._give_up - time.monotonic()) <= 0:
            return False
        await asyncio.sleep(min(left, random.uniform(self._ceiling / 2, self._ceiling)))
        self._ceiling = min(2 * self._ceiling, self._longest)
        return True

    async def retry(
        self, attempt: Callable[[], Awaitable[T]], on: type[E], failed: Callable[[E], object] = lambda _: None
    ) -> T:
        """The result of the first attempt that does not raise `on`, or the last error. `failed` is told of each."""
        while True:
            try:
                return await attempt()
            except on as error:
                failed(error)
                if not await self.pause():
                    raise
