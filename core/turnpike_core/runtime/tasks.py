"""Running things side by side, so that none of them dies silently."""

import asyncio
import signal
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from turnpike_core.errors import TurnpikeError
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.retries import Backoff

T = TypeVar("T")

_RESTART_SECONDS = 1
_SIGNALS = (signal.SIGTERM, signal.SIGINT)


async def race(*contenders: Awaitable[T], expected: tuple[type[Exception], ...] = ()) -> T:
    """The result, or the exception, of whichever ends first. The others are cancelled, and have ended on return.

    A loser that fails, at the same moment or while it is being cancelled, is logged unless its error is `expected`.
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
            _report_others([task for task in tasks if not isinstance(_failure(task), expected)], winner)
    return winner.result()


async def supervise(**duties: Coroutine[Any, Any, T]) -> T:
    """Run a service's tasks, each under its name, until one of them returns or fails."""
    return await race(*(asyncio.create_task(work, name=name) for name, work in duties.items()))


async def restarting(loop: Callable[[], Awaitable[object]]) -> NoReturn:
    """Keep an endless loop going: a fault that got past its own boundaries is logged, and the loop begins again."""
    task = asyncio.current_task()
    assert task
    backoff = Backoff(_RESTART_SECONDS, _RESTART_SECONDS)
    while True:
        try:
            await loop()
        except (Exception, asyncio.CancelledError) as error:
            if task.cancelling():  # Otherwise a CancelledError came from something that the loop awaited.
                raise
            report(f"the task {task.get_name()}", error)
        await backoff.pause()


async def together(*work: Awaitable[T]) -> list[T]:
    """Run at once, and let all finish before raising the first failure. The other failures are logged."""
    tasks = [asyncio.ensure_future(each) for each in work]
    # With return_exceptions, a cancelled gather also waits for each of its tasks to clean up.
    await asyncio.gather(*tasks, return_exceptions=True)
    _report_others(tasks, next((task for task in tasks if task.cancelled() or task.exception()), None))
    return [task.result() for task in tasks]


async def within(seconds: float | None, event: asyncio.Event) -> bool:
    """Whether the event is set before the time is up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def forever() -> NoReturn:
    """Wait until cancelled."""
    await asyncio.Future[None]()
    raise AssertionError("nothing can complete that future")


class Background:
    """Errands that nobody awaits one by one. Each is an error boundary: its failure is logged, and ends no other."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, name: str, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """`name` says what the errand does, as in "ending a warm agent"."""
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
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self.ask)

    def ignore_signals(self) -> None:
        """The drain is over. Once the loop has closed, a late signal would turn a clean exit into a death."""
        for number in _SIGNALS:
            asyncio.get_running_loop().remove_signal_handler(number)
            signal.signal(number, signal.SIG_IGN)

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
    """Cancel the tasks and wait for them. A cancellation of the caller is passed on to them, and raised afterwards."""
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


def _report_others(tasks: Collection[asyncio.Future[Any]], told: asyncio.Future[Any] | None) -> None:
    """Log the tasks' failures, except that of `told`, which the caller raises."""
    raised = _failure(told) if told else None
    for task in tasks:
        if (error := _failure(task)) and not _have_one_cause(error, raised):
            report(f"the task {_name(task)}", error)


def _have_one_cause(error: BaseException, other: BaseException | None) -> bool:
    """A lost connection or a full disk fails several tasks at once, each in its own words."""
    return type(error) is type(other) and (isinstance(error, TurnpikeError | OSError) or str(error) == str(other))


def _failure(task: asyncio.Future[Any]) -> BaseException | None:
    return None if task.cancelled() else task.exception()


def _name(task: asyncio.Future[Any]) -> str:
    if not isinstance(task, asyncio.Task):
        return "that was awaited"
    unnamed = task.get_name().startswith("Task-")
    return getattr(task.get_coro(), "__qualname__", task.get_name()) if unnamed else task.get_name()


async def uninterrupted(work: Awaitable[T], hasten: Callable[[], None] = lambda: None) -> T:
    """Await `work`. If the caller is cancelled, call `hasten`, and pass the cancellation on once `work` is done."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        if not future.done():
            hasten()
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # Work that was cut short is expected to fail.
        raise
