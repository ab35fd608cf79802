"""Blocking work, kept off the loop that renews leases."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, Literal, NoReturn, ParamSpec, TypeVar

from turnpike_core.runtime.tasks import uninterrupted

P = ParamSpec("P")
T = TypeVar("T")

_idle: list["_Worker"] = []
os.register_at_fork(after_in_child=_idle.clear)


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `asyncio.to_thread`, but a cancellation waits for the function, which may be changing files."""
    return await to_the_end(lambda: function(*args, **kwargs), hasten=lambda: None)


async def to_the_end(work: Callable[[], T], hasten: Callable[[], None]) -> T:
    """Run `work` in a thread. If the caller is cancelled, call `hasten` and wait for `work` to return."""
    return await uninterrupted(_begin(work), hasten)


@asynccontextmanager
async def opened(path: Path, mode: Literal["rb", "wb"]) -> AsyncIterator[IO[bytes]]:
    """A file that is opened and closed in a thread. Reading and writing it belong in a thread too."""
    stack = ExitStack()
    try:
        yield await in_thread(lambda: stack.enter_context(path.open(mode)))
    finally:
        await in_thread(stack.close)


async def detached(work: Callable[[], T]) -> T:
    """Run `work` in a thread that nothing waits for: not a cancellation, not other work, not the process's exit."""
    return await _begin(work)


def _begin(work: Callable[[], T]) -> asyncio.Future[T]:
    """A thread is added whenever none is idle, so one session's slow disk cannot use up those that others need."""
    try:
        worker = _idle.pop()
    except IndexError:
        (worker := _Worker()).start()
    worker.jobs.put((work, future := asyncio.get_running_loop().create_future()))
    return future


class _Worker(threading.Thread):
    """The process's exit would wait for the threads of a `ThreadPoolExecutor`, even for one on a dead mount."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.jobs = SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]]()

    def run(self) -> NoReturn:
        while True:
            self._do(*self.jobs.get())

    def _do(self, work: Callable[[], T], future: asyncio.Future[T]) -> None:
        try:
            finish = partial(future.set_result, work())
        except BaseException as error:
            finish = partial(future.set_exception, error)
        _idle.append(self)
        with suppress(RuntimeError):  # The loop may have closed.
            future.get_loop().call_soon_threadsafe(lambda: future.cancelled() or finish())
