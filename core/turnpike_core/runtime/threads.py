"""Blocking work, kept off the loop that renews leases."""

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import IO, Literal, ParamSpec, TypeVar

from turnpike_core.runtime.tasks import uninterrupted

P = ParamSpec("P")
T = TypeVar("T")

# The pool grows whenever no thread is idle, so one session's slow disk work cannot use up the threads that others need.
_THREADS = ThreadPoolExecutor(sys.maxsize)


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a cancellation waits for the function, which may be changing files."""
    return await to_the_end(lambda: function(*args, **kwargs), hasten=lambda: None)


async def to_the_end(work: Callable[[], T], hasten: Callable[[], None]) -> T:
    """Run `work` in a thread. If the caller is cancelled, call `hasten` and wait for `work` to return."""
    return await uninterrupted(asyncio.get_running_loop().run_in_executor(_THREADS, work), hasten)


@asynccontextmanager
async def opened(path: Path, mode: Literal["rb", "wb"]) -> AsyncIterator[IO[bytes]]:
    """A file that is opened and closed in a thread. Reading and writing it belong in a thread too."""
    stack = ExitStack()
    try:
        yield await in_thread(lambda: stack.enter_context(path.open(mode)))
    finally:
        await in_thread(stack.close)


async def detached(work: Callable[[], T]) -> T:
    """Run `work` in a thread that nothing waits for: not a cancellation, not a shared pool, not the process's exit."""
    future = Future[T]()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
