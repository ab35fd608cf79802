"""Making sure that a cancelled task ends, and cleans up.

Python 3.11's `asyncio.wait_for` drops a cancellation that arrives as its awaitable completes. The Redis and NATS
clients send every command through it, so a loop that uses them would often run on, and hold up a drain for ever.

Before 3.11.3, and so in Debian 12, a timeout in a cancelled task's clean-up is raised as another cancellation, which
skips the rest of that clean-up.
"""

import asyncio
import sys
from collections.abc import Awaitable
from typing import Any, TypeVar, cast

T = TypeVar("T")

_standard_wait_for = asyncio.wait_for


def keep_cancellations() -> None:
    """Give Python 3.11 the `wait_for` and timeouts of later versions. Each entry point calls this first."""
    if sys.version_info < (3, 12):
        asyncio.wait_for = _wait_for  # type: ignore[assignment]
    if sys.version_info < (3, 11, 3):
        asyncio.timeouts.Timeout = _Timeout  # type: ignore[misc]


async def _wait_for(fut: Awaitable[T], timeout: float | None) -> T:
    if timeout is not None and timeout <= 0:
        return await _standard_wait_for(fut, timeout)
    async with asyncio.timeout(timeout):
        return await fut


class _Timeout(asyncio.Timeout):  # type: ignore[misc]
    async def __aenter__(self) -> asyncio.Timeout:
        self._owner = cast(asyncio.Task[Any], asyncio.current_task())
        self._earlier_cancellations = self._owner.cancelling()
        return await super().__aenter__()

    async def __aexit__(self, kind: type[BaseException] | None, *details: Any) -> None:
        await super().__aexit__(kind, *details)
        cancelled_again = self._owner.cancelling() > self._earlier_cancellations
        if kind is asyncio.CancelledError and self.expired() and not cancelled_again:
            raise TimeoutError
