"""Blocking work, kept off the loop that renews leases."""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# It grows whenever no thread is idle, so one session's slow disk work cannot use up the threads that others need.
_THREADS = ThreadPoolExecutor(sys.maxsize)


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a cancellation waits for the function, which may be changing files."""
    return await to_the_end(lambda: function(*args, **kwargs), hasten=lambda: None)


async def to_the_end(work: Callable[[], T], hasten: Callable[[], None]) -> T:
    """Run `work` in a thread. If the caller is cancelled, call `hasten` and wait for `work` to return."""
    future = asyncio.get_running_loop().run_in_executor(_THREADS, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if not future.done():
            hasten()
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # work that was cut short is expected to fail
        raise
