"""The layout of a stacked bar chart. Places are percentages of the plot, so that it fits any screen."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

SERIES = 6
"""The style sheet has so many colours, and a grey for all the rest."""
_TICKS = 4
_LABELS = 4


@dataclass(frozen=True)
class Piece:
    series: int
    top: float
    height: float


@dataclass(frozen=True)
class Bar:
    name: str
    left: float
    width: float
    pieces: list[Piece]
    values: Mapping[str, float]
    is_labelled: bool


@dataclass(frozen=True)
class Chart:
    series: list[str]
    """The largest first. Any others are drawn as one, with the number `SERIES`."""
    has_others: bool
    bars: list[Bar]
    ticks: list[tuple[float, float]]
    """Each line's value, and its distance from the top."""
    limit_top: float | None


def stacked(names: Sequence[str], values: Mapping[str, Mapping[str, float]], limit: float | None = None) -> Chart:
    """`values` has each bar's value for each series. `limit` is a line to draw across them."""
    totals = sum(map(Counter, values.values()), Counter[str]())
    series = [name for name, _ in totals.most_common(SERIES)]
    highest = max([limit or 0, *(sum(bar.values()) for bar in values.values())]) or 1
    step = _round_step(highest / _TICKS)
    steps = math.ceil(highest / step - 1e-9)
    scale, slot, every = 100 / (steps * step), 100 / len(names), math.ceil(len(names) / _LABELS)
    bars = []
    for at, name in enumerate(names):
        own = values.get(name, {})
        amounts = [own.get(each, 0) for each in series], sum(own[each] for each in own.keys() - series)
        pieces, top = [], 100.0
        for number, amount in [*enumerate(amounts[0]), (SERIES, amounts[1])]:
            if amount > 0:
                top -= amount * scale
                pieces.append(Piece(number, top, amount * scale))
        bars.append(Bar(name, (at + 0.15) * slot, 0.7 * slot, pieces, own, at % every == every // 2))
    ticks = [(at * step, 100 - at * step * scale) for at in range(steps + 1)]
    return Chart(series, len(totals) > SERIES, bars, ticks, None if limit is None else 100 - limit * scale)


def _round_step(least: float) -> float:
    magnitude = 10.0 ** math.floor(math.log10(least))
    return next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= least)
