"""What the commands with `--wait` have in common."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import click

from turnpike_cli.options import milliseconds
from turnpike_cli.servers import outlast_failover
from turnpike_core.runtime.retries import Backoff
from turnpike_core.store import Store

UNFINISHED = 3
"""The exit status if what was asked about is still under way."""

T = TypeVar("T")
Command = TypeVar("Command", bound=Callable[..., Any])


def wait_options(until: str) -> Callable[[Command], Command]:
    wait = click.option("--wait", is_flag=True, help=f"Wait until {until}.")
    timeout = click.option(
        "--timeout", "timeout_ms", metavar="TIME", callback=milliseconds, help="Wait, but no longer than this: 15m."
    )
    return lambda command: wait(timeout(command))


async def poll(
    store: Store, first: T, again: Callable[[], Awaitable[T]], is_over: Callable[[T], bool], timeout_ms: int | None
) -> T:
    """The first answer that `is_over`, or the last that came in time."""
    latest, backoff = first, Backoff(0.05, 0.5)
    outlast_failover(store)
    with suppress(TimeoutError):
        async with asyncio.timeout(None if timeout_ms is None else timeout_ms / 1000):
            while not is_over(latest):
                await backoff.pause()
                latest = await again()
    return latest
