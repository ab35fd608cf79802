"""Files and calls that may be slow or may never answer, kept off the loop that renews leases."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import IO, Literal, TypeVar

from turnpike_core.threads import in_thread

T = TypeVar("T")


@asynccontextmanager
async def opened(path: Path, mode: Literal["rb", "wb"]) -> AsyncIterator[IO[bytes]]:
    """A file that is opened and closed in a thread. Reading and writing it belong in one too."""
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
