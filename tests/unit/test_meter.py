"""What a turn has spent, from what its CLI and a proxy say of the same calls."""

from itertools import permutations

import pytest

from turnpike_core.contract.spending import Counting, Price
from turnpike_core.contract.turns import Outcome
from turnpike_functions.agents.protocol import Recount, Spent
from turnpike_functions.turn.meter import Meter

CALL = {"input_tokens": 100, "output_tokens": 10}
PRICES = {"big": Price(input=1e4, output=1e5), "*": Price(input=1e3, output=1e4)}  # $2 and $0.20 for a CALL.


def shown(meter):
    """Each model's dollars, input tokens, and whether the dollars are an estimate."""
    by_model = meter.reading().by_model.items()
    return {model: (one.cost / 1e9, one.tokens.get("input_tokens", 0), bool(one.estimated)) for model, one in by_model}


def test_a_call_has_the_cost_that_its_cli_gives_or_else_an_estimate():
    priced, unpriced = Meter(Counting(), PRICES), Meter(Counting(), {})
    for meter in (priced, unpriced):
        for spent in (Spent("big", CALL), Spent("small", CALL), Spent("told", CALL, 7)):
            meter.reported(spent)
    assert shown(priced) == {"big": (2, 100, True), "small": (0.2, 100, True), "told": (7, 100, False)}
    assert shown(unpriced) == {"big": (0, 100, True), "small": (0, 100, True), "told": (7, 100, False)}


def test_a_recount_replaces_the_calls_before_it_and_not_those_after():
    meter = Meter(Counting(), PRICES)
    meter.reported(Spent("alias", CALL))
    meter.reported(Recount((Spent("big", CALL, 1.5),)))
    assert shown(meter) == {"big": (1.5, 100, False)}
    meter.reported(Spent("big", CALL))
    assert shown(meter) == {"big": (3.5, 200, True)}


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([], {"default": (1, 200, False)}),
        ([Spent("big", CALL)], {"big": (1, 200, False)}),
        ([Spent("big", CALL), Spent("small", CALL)], {"big": (0.5, 100, False), "small": (0.5, 100, False)}),
        ([Spent("big", CALL, 0.5)] * 2, {"big": (1, 200, False)}),
        ([Spent("big", CALL, 0.5)] * 2 + [Spent("big", CALL)], {"big": (3, 300, True)}),
    ],
)
def test_the_figures_at_the_end_of_a_turn_correct_its_estimates_and_count_nothing_twice(reports, expected):
    meter = Meter(Counting(), PRICES)
    for report in reports:
        meter.reported(report)
    meter.conclude(Outcome(cost_usd=1, tokens={"input_tokens": 200, "output_tokens": 20}), "" if reports else "default")
    assert shown(meter) == expected


@pytest.mark.parametrize("name", ["big", "the-alias-of-big"])
def test_calls_that_both_report_count_once_in_any_order_and_the_rest_is_an_estimate(name):
    steps = [
        lambda meter: meter.proxied("big", CALL),
        lambda meter: meter.proxied("big", CALL),
        lambda meter: meter.reported(Spent(name, CALL, 1.5)),
    ]
    for order in permutations(steps):
        meter = Meter(Counting(), PRICES)
        for step in order:
            step(meter)
        meter.conclude(Outcome(cost_usd=1.5, tokens=CALL), name)
        assert (meter.reading().cost_usd, meter.reading().tokens) == (3.5, {"input_tokens": 200, "output_tokens": 20})
        assert shown(meter)["big"][2]


def test_a_proxy_that_sees_only_the_clis_calls_leaves_no_estimate():
    meter = Meter(Counting(), PRICES)
    meter.proxied("big", CALL)
    meter.reported(Spent("big", {"input_tokens": 100, "output_tokens": 1}))
    assert meter.reading().cost_usd == 2
    meter.reported(Recount((Spent("big", CALL, 1.5),)))
    assert shown(meter) == {"big": (1.5, 100, False)}


@pytest.mark.parametrize("kind", ["cache_read_tokens", "cache_write_tokens"])
def test_input_that_the_cli_and_the_proxy_class_differently_counts_once(kind):
    """pi knows more providers' fields for cached input than the proxy does."""
    meter = Meter(Counting(), PRICES)
    meter.reported(Spent("big", {"input_tokens": 20, kind: 80, "output_tokens": 10}, 1.5))
    meter.proxied("big", CALL)
    assert shown(meter) == {"big": (1.5, 20, False)}
    meter.proxied("big", CALL)
    assert shown(meter) == {"big": (3.5, 120, True)}


@pytest.mark.parametrize(("name", "cost"), [("big-2026-04-23", 2), ("big-20260423", 2), ("big-2", 0.2)])
def test_a_model_that_the_api_answers_for_with_a_date_has_its_price(name, cost):
    meter = Meter(Counting(), PRICES)
    meter.proxied(name, CALL)
    assert meter.reading().cost_usd == cost


def test_a_commands_call_to_another_model_is_counted_under_that_model():
    meter = Meter(Counting(), PRICES)
    meter.reported(Spent("big", CALL, 1.5))
    meter.proxied("big", CALL)
    meter.proxied("small", {"input_tokens": 100})  # This call was cut.
    assert shown(meter) == {"big": (1.5, 100, False), "small": (0.1, 100, True)}


@pytest.mark.parametrize(
    ("counting", "own"),
    [
        (Counting(input_has_cached=True), {"input_tokens": 100, "output_tokens": 10}),
        (Counting(output_lacks_reasoning=True), {"input_tokens": 60, "output_tokens": 6}),
    ],
)
def test_an_agents_own_way_of_counting_is_kept_for_its_turn_and_not_for_prices_or_the_proxy(counting, own):
    parts = {"cache_read_tokens": 40, "reasoning_tokens": 4}
    meter = Meter(counting, {"m": Price(input=1e4, cached_input=1e3, output=1e5)})
    meter.reported(Spent("m", own | parts))
    meter.proxied("m", {"input_tokens": 60, "output_tokens": 10} | parts)
    assert (shown(meter), meter.reading().tokens) == ({"m": (1.64, 60, True)}, own | parts)


def test_cached_tokens_cost_as_input_unless_they_have_a_price():
    tokens = {"cache_read_tokens": 10**6, "cache_write_tokens": 10**6}
    assert Price(input=2, output=9).of(tokens) == 4
    assert Price(input=2, cached_input=0, cache_write=3, output=9).of(tokens) == 3


def test_the_names_of_models_are_short_plain_and_few_and_no_token_is_lost():
    meter = Meter(Counting(), {})
    for number in range(1000):
        meter.proxied(f"{number}\n\x1b[2J\ud800" + "x" * 1000, CALL)
    names = list(meter.reading().by_model)
    assert len(names) == 17
    assert all(len(name) <= 100 and name.isprintable() for name in names)
    assert meter.reading().tokens["input_tokens"] == 100_000
