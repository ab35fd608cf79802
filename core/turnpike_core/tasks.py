"""Running things side by side, so that none of them dies silently."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


async def race(*contenders: Awaitable[T]) -> T:
    """The result, or the exception, of whichever ends first. The others are cancelled, and have ended on return."""
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await _end(tasks)
    return next(task for task in tasks if task in done).result()


async def within(seconds: float | None, event: asyncio.Event) -> bool:
    """Whether the event is set before the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def forever() -> Any:
    await asyncio.Event().wait()


class Background:
    """Tasks that nobody awaits one by one. `failure` raises the first exception of any, unwrapped."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failed = asyncio.Event()
        self._error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)

    async def failure(self) -> Any:
        await self._failed.wait()
        assert self._error
        raise self._error

    async def finished(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        await _end(list(self._tasks))

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._error = self._error or error
            self._failed.set()


class Shutdown:
    """The first SIGTERM or SIGINT starts the drain, and a second one hurries it."""

    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self.hurried = asyncio.Event()
        self._since = 0.0

    def on_signals(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.ask)

    def ask(self) -> None:
        if self.asked.is_set():
            self.hurried.set()
        else:
            self._since = time.monotonic()
            self.asked.set()

    async def after(self, seconds: float, *, hurried: float = 0) -> None:
        """Return `seconds` into the drain, or `hurried` seconds after the second signal if that is sooner."""
        await self.asked.wait()
        if await within(self._since + seconds - time.monotonic(), self.hurried):
            await asyncio.sleep(min(hurried, self._since + seconds - time.monotonic()))


async def _end(tasks: list[asyncio.Future[Any]] | list[asyncio.Task[Any]]) -> None:
    """Cancel the tasks and see them out. Being cancelled meanwhile is passed on to them, and raised afterwards."""
    cancelled = False
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            task.cancel()
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError:
            cancelled = True
    for task in tasks:
        if not task.cancelled():
            task.exception()  # seen, so that asyncio does not report a loser's failure
    if cancelled:
        raise asyncio.CancelledError
