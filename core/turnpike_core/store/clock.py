"""Noticing when Redis's clock steps, by comparing its readings with this process's steady clock."""

import time
from dataclasses import dataclass
from typing import TypedDict


class ExpectedTime(TypedDict):
    """Where Redis's clock should be now, in milliseconds. `lua/_clock.lua` takes any other time for a step."""

    earliest: int
    latest: int
    slack: int


@dataclass(frozen=True)
class _Reading:
    now_ms: int
    asked_at: float
    answered_at: float


class Clock:
    def __init__(self, lease_seconds: float) -> None:
        # A lease is renewed with two thirds of it left, so a step of less than a third costs nothing.
        self._slack_ms = round(lease_seconds * 1000 / 3)
        self._last: _Reading | None = None

    def note(self, now_ms: int, asked_at: float) -> None:
        """Take a reading that has just arrived. `asked_at` is by `time.monotonic()`."""
        self._last = _Reading(now_ms, asked_at, time.monotonic())

    def expected(self) -> ExpectedTime | None:
        """None before the first reading."""
        if (last := self._last) is None:
            return None
        earliest, latest = (
            last.now_ms + round((time.monotonic() - since) * 1000) for since in (last.answered_at, last.asked_at)
        )
        return {"earliest": earliest, "latest": latest, "slack": self._slack_ms}
