"""Running things side by side, so that none of them dies silently."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from turnpike_core.boundaries import report

T = TypeVar("T")

_RESTART_SECONDS = 1


async def race(*contenders: Awaitable[T]) -> T:
    """The result, or the exception, of whichever ends first. The others are cancelled, and have ended on return.

    A loser that fails, at the same moment or while it is being cancelled, is logged.
    """
    tasks = [asyncio.ensure_future(contender) for contender in contenders]
    winner = None
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        winner = next(task for task in tasks if task in done)
    finally:
        try:
            await _end(tasks)
        except asyncio.CancelledError:
            winner = None
            raise
        finally:
            _report_losers(tasks, winner)
    return winner.result()


async def supervise(**duties: Coroutine[Any, Any, object]) -> None:
    """Run a service's tasks, each under its name, until one of them returns or fails."""
    await race(*(asyncio.create_task(work, name=name) for name, work in duties.items()))


async def restarting(loop: Callable[[], Awaitable[object]]) -> NoReturn:
    """Keep an endless loop going: a fault that got past its own boundaries is logged, and the loop begins again."""
    task = asyncio.current_task()
    assert task
    while True:
        try:
            await loop()
        except (Exception, asyncio.CancelledError) as error:
            if task.cancelling():  # without this, the CancelledError came from something that the loop awaited
                raise
            report(f"the task {task.get_name()}", error)
        await asyncio.sleep(_RESTART_SECONDS)


async def together(*work: Awaitable[T]) -> list[T]:
    """Run at once, and let all finish before raising the first failure."""
    results = []
    # With return_exceptions, a cancelled gather also waits for each of its tasks to clean up.
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


async def within(seconds: float | None, event: asyncio.Event) -> bool:
    """Whether the event is set before the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def forever() -> Any:
    await asyncio.Event().wait()


class Background:
    """Errands that nobody awaits one by one. Each is an error boundary: its failure is logged, and ends no other."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, name: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """`name` says what it does, as in "ending a warm agent"."""
        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def finished(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def cancel(self) -> None:
        await _end(list(self._tasks))

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if error := _failure(task):
            report(task.get_name(), error)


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


async def _end(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel the tasks and see them out. Being cancelled meanwhile is passed on to them, and raised afterwards."""
    cancelled = False
    while pending := [task for task in tasks if not task.done()]:
        for task in pending:
            task.cancel()
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError:
            cancelled = True
    if cancelled:
        raise asyncio.CancelledError


def _report_losers(tasks: Collection[asyncio.Future[Any]], winner: asyncio.Future[Any] | None) -> None:
    raised = type(winner and _failure(winner))
    for task in tasks:
        # One cause, such as a lost connection, often fails several at once, and the winner's exception tells of it.
        if (error := _failure(task)) and type(error) is not raised:
            report(f"the task {_name(task)}", error)


def _failure(task: asyncio.Future[Any]) -> BaseException | None:
    return None if task.cancelled() else task.exception()


def _name(task: asyncio.Future[Any]) -> str:
    if not isinstance(task, asyncio.Task):
        return "that was awaited"
    unnamed = task.get_name().startswith("Task-")
    return getattr(task.get_coro(), "__qualname__", task.get_name()) if unnamed else task.get_name()
