"""Making sure that a cancelled task ends.

Python 3.11's `asyncio.wait_for` drops a cancellation that arrives as its awaitable completes. The Redis and NATS
clients send every command through it, so a loop that uses them would often run on, and hold up a drain for ever.
"""

import asyncio
import sys
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

_standard_wait_for = asyncio.wait_for


def keep_cancellations() -> None:
    """Give Python 3.11 the `wait_for` of later versions. Each entry point calls this before it connects."""
    if sys.version_info < (3, 12):
        asyncio.wait_for = _wait_for  # type: ignore[assignment]


async def _wait_for(fut: Awaitable[T], timeout: float | None) -> T:
    if timeout is not None and timeout <= 0:
        return await _standard_wait_for(fut, timeout)
    async with asyncio.timeout(timeout):
        return await fut
