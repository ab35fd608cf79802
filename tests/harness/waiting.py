"""Waiting for conditions, with one variable that stretches every limit for a slow machine."""

import asyncio
import inspect
import os
import time

TIME_SCALE = float(os.environ.get("TEST_TIME_SCALE", "1"))
TIMEOUT = 30


def scaled(seconds):
    return seconds * TIME_SCALE


def eventually(condition, what=None, *, timeout=TIMEOUT):
    """The first true value of `condition()`. An assertion that fails inside it counts as "not yet"."""
    __tracebackhide__ = True
    deadline = time.monotonic() + scaled(timeout)
    pause = 0.005
    while True:
        try:
            if last := condition():
                return last
        except AssertionError as failure:
            last = failure
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {scaled(timeout):g} s for {what or _source(condition)}; last saw {last!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)


async def until(condition, timeout=TIMEOUT):
    """`eventually` for a test that must keep its event loop running. The condition may be a coroutine function."""
    began = time.monotonic()
    async with asyncio.timeout(scaled(timeout)):
        while not (value := await found if inspect.isawaitable(found := condition()) else found):
            await asyncio.sleep(min(max(0.01, (time.monotonic() - began) / 20), 0.05))
    return value


def _source(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
