"""Tokens and their prices.

Agents count tokens in different ways. The *common* way, which the ledger and the prices use, is Anthropic's:
`input_tokens` leaves out `cache_read_tokens` and `cache_write_tokens`, and `output_tokens` includes `reasoning_tokens`.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import Field, NonNegativeFloat

from turnpike_core.contract.base import Section

Usage = dict[str, int]
"""Counts of tokens, by kind."""

BILLED_KINDS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
KINDS = (*BILLED_KINDS, "reasoning_tokens")
INPUT_KINDS = ("input_tokens", "cache_read_tokens", "cache_write_tokens")

_DATE = re.compile(r"-20\d\d-?\d\d-?\d\d$")


class Price(Section):
    """US dollars for a million tokens."""

    input: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    # An earlier release would refuse this key, so it is stored only once it is set.
    cache_write: NonNegativeFloat | None = Field(None, exclude_if=lambda price: price is None)
    output: NonNegativeFloat

    def of(self, tokens: Usage) -> float:
        """The cost of tokens that are counted in the common way."""
        rates = (self.input, self.output, self.cached_input, self.cache_write)
        priced = zip(BILLED_KINDS, rates, strict=True)
        return sum(tokens.get(kind, 0) * (self.input if rate is None else rate) for kind, rate in priced) / 1e6


def price_of(model: str, prices: Mapping[str, Price]) -> Price | None:
    """An API that is asked for a model answers with the name of its release, which ends in a date."""
    return prices.get(model) or prices.get(_DATE.sub("", model)) or prices.get("*")


@dataclass(frozen=True)
class Counting:
    """How an agent's own `usage` differs from the common way."""

    input_has_cached: bool = False
    output_lacks_reasoning: bool = False

    def to_common(self, own: Usage) -> Usage:
        return self._shifted(own, 1)

    def to_own(self, common: Usage) -> Usage:
        return self._shifted(common, -1)

    def _shifted(self, tokens: Usage, sign: int) -> Usage:
        shifts = {
            "input_tokens": -tokens.get("cache_read_tokens", 0) * self.input_has_cached,
            "output_tokens": tokens.get("reasoning_tokens", 0) * self.output_lacks_reasoning,
        }
        return {kind: max(0, count + sign * shifts.get(kind, 0)) for kind, count in tokens.items()}


def summed(usages: Iterable[Usage]) -> Usage:
    total: Usage = {}
    for usage in usages:
        for kind, count in usage.items():
            total[kind] = total.get(kind, 0) + count
    return total


def beyond(tokens: Usage, others: Usage) -> Usage:
    """What `tokens` has more of than `others`."""
    return {kind: max(0, count - others.get(kind, 0)) for kind, count in tokens.items()}


def billed(tokens: Usage) -> int:
    """How many tokens these are in all, if they are counted in the common way."""
    return sum(tokens.get(kind, 0) for kind in BILLED_KINDS)
