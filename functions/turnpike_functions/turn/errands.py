"""Work that runs beside a turn's steps."""

from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from turnpike_core.errors import LeaseLost, TurnFailed
from turnpike_core.runtime.tasks import Background
from turnpike_functions.turn.inbox import Fail, Inbox, LeaseRevoked
from turnpike_functions.turn.report import as_turn_failure


async def or_cut(errand: Awaitable[None], inbox: Inbox) -> TurnFailed | None:
    """An errand's failure ends the turn."""
    try:
        await errand
    except LeaseLost:
        inbox.put(LeaseRevoked())
    except Exception as error:
        inbox.put(Fail(failure := as_turn_failure(error)))
        return failure
    return None


@asynccontextmanager
async def watching(name: str, watch: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    watcher = Background()
    watcher.start(name, watch())
    try:
        yield
    finally:
        await watcher.cancel()
