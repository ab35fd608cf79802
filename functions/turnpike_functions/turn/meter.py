"""What one attempt at a turn has spent, from its CLI's reports and a proxy's. Nothing here does I/O."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping

from turnpike_core.contract.spending import INPUT_KINDS, KINDS, Counting, Price, Usage, beyond, billed, price_of, summed
from turnpike_core.contract.turns import Outcome
from turnpike_core.store.ledger import DOLLAR, Amounts, Reading
from turnpike_core.values.text import printable
from turnpike_functions.agents.protocol import Recount, Spent

_MAX_MODELS = 16
_NAME_CHARACTERS = 100
_OTHER = "(other)"
_ROUNDING_USD = 1e-7


class Meter:
    def __init__(self, counting: Counting, prices: Mapping[str, Price]) -> None:
        self.changed = asyncio.Event()
        self._counting, self._prices = counting, prices
        self._priced: dict[str, Amounts] = {}
        """The calls whose cost the CLI has given."""
        self._unpriced: dict[str, Usage] = {}
        """The CLI's other calls."""
        self._proxied: dict[str, Usage] = {}
        self._models: set[str] = set()
        self._latest_model = ""
        self._own_kinds: Usage = {}
        """The kinds of token that the CLI names, each with 0."""

    def proxied(self, model: str, tokens: Usage) -> None:
        """Count a call that a proxy has seen end or break off, with its tokens counted in the common way.

        The CLI may report the same call, sooner or later and under another name. It counts once.
        """
        self._add(self._proxied, model, {kind: max(0, tokens.get(kind, 0)) for kind in KINDS})

    def reported(self, report: Spent | Recount) -> None:
        """Count what the agent's CLI says."""
        if isinstance(report, Recount):
            self._priced, self._unpriced = {}, {}
            self.changed.set()
        for spent in report.totals if isinstance(report, Recount) else (report,):
            self._latest_model = spent.model
            self._own_kinds |= dict.fromkeys(spent.tokens, 0)
            tokens = self._counting.to_common(spent.tokens)
            if spent.cost_usd is None:
                self._add(self._unpriced, spent.model, tokens)
            else:
                self._add_priced(spent.model, Amounts.known(spent.cost_usd, tokens))

    def conclude(self, outcome: Outcome, model: str) -> None:
        """Count what the CLI's own figures for the turn have beyond its reports. `model` is whose that is, if known."""
        self._own_kinds |= dict.fromkeys(outcome.own_tokens, 0)
        model = model or self._latest_model
        if any((missed := beyond(self._counting.to_common(outcome.own_tokens), self._reported_tokens())).values()):
            self._add(self._unpriced, model, missed)
        if (rest_usd := outcome.cost_usd - self.cli_cost_usd) > _ROUNDING_USD:
            calls, self._unpriced = self._unpriced or {model: {}}, {}
            weights = {name: max(1, billed(tokens)) for name, tokens in calls.items()}
            for name, tokens in calls.items():
                self._add_priced(name, Amounts.known(rest_usd * weights[name] / sum(weights.values()), tokens))

    @property
    def cli_cost_usd(self) -> float:
        """The part of the cost that the CLI itself knows of."""
        return sum(amounts.cost for amounts in self._priced.values()) / DOLLAR

    def reading(self) -> Reading:
        by_model = dict(self._priced)
        for model, tokens in (*self._unpriced.items(), *self._seen_by_proxy_alone()):
            price = price_of(model, self._prices)
            estimate = Amounts.estimate(price.of(tokens) if price else 0, tokens)
            by_model[model] = by_model.get(model, Amounts()) + estimate
        own = self._counting.to_own(summed(amounts.tokens for amounts in by_model.values()))
        return Reading(by_model, self._own_kinds | {kind: count for kind, count in own.items() if count})

    def _seen_by_proxy_alone(self) -> Iterator[tuple[str, Usage]]:
        """The two may name a model differently, so the totals say how much this is, and the names only whose."""
        left = _unreported(summed(self._proxied.values()), self._reported_tokens())
        unmatched = {model: beyond(tokens, self._reported_tokens([model])) for model, tokens in self._proxied.items()}
        # A name that the CLI uses too is no alias, so what the proxy has more of under it is surely more.
        for model in sorted(unmatched, key=lambda name: name not in self._priced and name not in self._unpriced):
            if billed(tokens := {kind: min(count, left[kind]) for kind, count in unmatched[model].items()}):
                left = beyond(left, tokens)
                yield model, tokens

    def _reported_tokens(self, models: Iterable[str] | None = None) -> Usage:
        models = list(self._models if models is None else models)
        priced = (self._priced[model].tokens for model in models if model in self._priced)
        return summed((*priced, *(self._unpriced.get(model, {}) for model in models)))

    def _add(self, calls: dict[str, Usage], model: str, tokens: Usage) -> None:
        name = self._name(model)
        calls[name] = summed((calls.get(name, {}), tokens))
        self.changed.set()

    def _add_priced(self, model: str, amounts: Amounts) -> None:
        name = self._name(model)
        self._priced[name] = self._priced.get(name, Amounts()) + amounts
        self.changed.set()

    def _name(self, model: str) -> str:
        """A model's name comes from outside, and is kept for long. So names are short, plain and few."""
        name = " ".join(printable(model[:_NAME_CHARACTERS]).split())[:_NAME_CHARACTERS]
        if name not in self._models and len(self._models) >= _MAX_MODELS:
            name = _OTHER
        self._models.add(name)
        return name


def _unreported(proxied: Usage, reported: Usage) -> Usage:
    """Providers name cached input in many ways, so the two may count the same input as different kinds."""
    left = beyond(proxied, reported)
    classed_otherwise = sum(beyond(reported, proxied).get(kind, 0) for kind in INPUT_KINDS)
    for kind in INPUT_KINDS:
        matched = min(left.get(kind, 0), classed_otherwise)
        left[kind], classed_otherwise = left.get(kind, 0) - matched, classed_otherwise - matched
    return left
