"""A day's sessions. The shapes are assumptions about people who work with agents, and no one's records."""

import math
import random
from dataclasses import dataclass

HOUR = 3600
DAY = 24 * HOUR

_OFFICE_SHARE, _NOON, _OFFICE_SPREAD = 0.9, 13 * HOUR, 3 * HOUR
_GOES_ON = 0.8  # A session has five turns on average.
_ASKS, _EDITS = 0.015, 1 / 3
_MOST_CALLS, _MOST_OUTPUT_BYTES = 100, 25_000


@dataclass(frozen=True)
class Call:
    """A request to the model, and the tool call that it answers with."""

    seconds: float
    output_bytes: int = 0
    edits: bool = False
    approval_seconds: float = 0


@dataclass(frozen=True)
class Turn:
    pause: float
    """How long after the last reply it is sent. For a session's first turn, that is the time of day."""
    calls: tuple[Call, ...]


Session = tuple[Turn, ...]


def draw(sessions: int, seed: int) -> list[Session]:
    chance = random.Random(seed)

    def around(median: float, sigma: float) -> float:
        return chance.lognormvariate(math.log(median), sigma)

    def call() -> Call:
        output_bytes = min(round(around(2000, 1.2)), _MOST_OUTPUT_BYTES)
        approval_seconds = min(around(60, 2), DAY) if chance.random() < _ASKS else 0
        return Call(around(6, 0.8), output_bytes, chance.random() < _EDITS, approval_seconds)

    def turn(pause: float) -> Turn:
        return Turn(pause, tuple(call() for _ in range(min(math.ceil(around(6, 1)), _MOST_CALLS))))

    def session() -> Session:
        is_in_office = chance.random() < _OFFICE_SHARE
        turns = [turn(chance.gauss(_NOON, _OFFICE_SPREAD) % DAY if is_in_office else chance.uniform(0, DAY))]
        while chance.random() < _GOES_ON:
            turns.append(turn(around(240, 1.5)))
        return tuple(turns)

    return [session() for _ in range(sessions)]


def calls_in(session: Session) -> int:
    return sum(len(turn.calls) for turn in session)


def open_span(session: Session) -> tuple[float, float]:
    """From the first prompt to the last reply, if no turn ever waits for a process."""
    work = sum(call.seconds + call.approval_seconds for turn in session for call in turn.calls)
    return session[0].pause, sum(turn.pause for turn in session) + work
