"""A measured figure with its spread, and measuring two things side by side."""

import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

Trial = Callable[[], Awaitable[float]]


@dataclass(frozen=True)
class Figure:
    name: str
    samples: list[float]
    at_most: float | None = None
    at_least: float | None = None
    note: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def row(self) -> str:
        """As a row of a Markdown table."""
        target = ""
        if self.at_most is not None:
            target = f"≤ {self.at_most:.3g}: {'met' if self.median <= self.at_most else '**missed**'}"
        if self.at_least is not None:
            target = f"≥ {self.at_least:.3g}: {'met' if self.median >= self.at_least else '**missed**'}"
        spread = f" ({_shown(min(self.samples))} to {_shown(max(self.samples))})" if len(self.samples) > 1 else ""
        return f"| {self.name} | {_shown(self.median)}{spread} | {target} | {self.note} |"


@dataclass(frozen=True)
class Pairs:
    ours: list[float]
    theirs: list[float]

    def figure(self, name: str, unit: str, *, at_most: float | None = None, at_least: float | None = None) -> Figure:
        ratios = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        sides = " against ".join(_shown(statistics.median(side)) for side in (self.ours, self.theirs))
        return Figure(name, ratios, at_most, at_least, f"{sides} {unit}")


async def interleaved(ours: Trial, theirs: Trial, rounds: int) -> Pairs:
    """The two take turns to go first, so that a machine that slows down slows both. A first round is thrown away."""
    pairs = Pairs([], [])
    for number in range(rounds + 1):
        for trial, samples in [(ours, pairs.ours), (theirs, pairs.theirs)][:: -1 if number % 2 else 1]:
            value = await trial()
            if number:
                samples.append(value)
    return pairs


def median_ms(step: Callable[[], Awaitable[object]], times: int) -> Trial:
    async def trial() -> float:
        durations = []
        for _ in range(times):
            started = time.perf_counter()
            await step()
            durations.append(time.perf_counter() - started)
        return statistics.median(durations) * 1000

    return trial


def _shown(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
