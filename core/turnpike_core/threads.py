"""Blocking work, kept off the loop that renews leases."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a cancellation waits for the function, which may be changing files."""
    return await to_the_end(lambda: function(*args, **kwargs), hasten=lambda: None)


async def to_the_end(work: Callable[[], T], hasten: Callable[[], None]) -> T:
    """Run `work` in a thread. If the caller is cancelled, call `hasten` and wait for `work` to return."""
    # Each call has its own thread, so that one session's slow disk work cannot use up the loop's few shared ones.
    executor = ThreadPoolExecutor(1)
    future = asyncio.get_running_loop().run_in_executor(executor, work)
    executor.shutdown(wait=False)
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
