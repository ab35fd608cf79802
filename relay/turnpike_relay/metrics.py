"""The deployment's figures, for Prometheus and for autoscalers."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from turnpike_core.engine.budget import Budget
from turnpike_core.errors import TurnFailed
from turnpike_core.snapshots.cache import PackCache
from turnpike_core.store.archives import ArchiveTotals
from turnpike_core.store.fleet import PHASE_BUCKETS, Overview, Total
from turnpike_core.values.jsonio import JsonObject

_COUNTERS = {
    "turns": ("turnpike_turns", "Settled turns, by outcome: success, aborted, error or an error code", ["outcome"]),
    "cost": ("turnpike_cost_usd", "What turns have cost", []),
    "tokens": ("turnpike_tokens", "Tokens that turns have used", ["kind"]),
    "lost": ("turnpike_leases_lost", "Leases revoked because their handler did not renew them", []),
}


def load(overview: Overview, pool: str | None) -> JsonObject:
    """Turns that a pause or `max_running` holds back are left out: more handlers would do nothing for them."""
    pools = [found for found in overview.pools if pool in (None, found.name)]
    queued, running = sum(found.queued - found.held for found in pools), sum(found.running for found in pools)
    return {"queued": queued, "running": running, "load": queued + running}


def relay_metrics(*, active: bool, serving: bool, held_calls: int) -> list[Metric]:
    return [
        GaugeMetricFamily("turnpike_relay_active", "Whether this relay is the active one", active),
        GaugeMetricFamily("turnpike_relay_serving", "Whether this relay has its functions on the engine", serving),
        GaugeMetricFamily("turnpike_relay_held_calls", "Calls that wait here for their turn to settle", held_calls),
    ]


def budget_metrics(budget: Budget) -> list[Metric]:
    refused = CounterMetricFamily("turnpike_relay_overloaded", "Calls that were refused as overloaded")
    refused.add_metric([], budget.refusals)
    text = "What the calls in flight take of max_bytes_in_flight"
    return [refused, GaugeMetricFamily("turnpike_relay_bytes_in_flight", text, budget.bytes_in_flight)]


def cache_metrics(packs: PackCache) -> list[Metric]:
    fetched = CounterMetricFamily("turnpike_relay_cache_fetched_bytes", "Packs downloaded for reads of workspaces")
    fetched.add_metric([], packs.fetched_bytes)
    text = "What cached packs take of max_relay_cache_bytes"
    return [fetched, GaugeMetricFamily("turnpike_relay_cache_bytes", text, packs.layers.size)]


def archive_failures(failures: dict[str, int]) -> Metric:
    return _counter("turnpike_relay_archive_failures", "Failures in archiving or waking a session", "work", failures)


def archive_metrics(totals: ArchiveTotals) -> list[Metric]:
    moves = {"archived": totals.archived, "woken": totals.woken}
    return [
        GaugeMetricFamily("turnpike_archived_sessions", "Sessions that are in the archive", totals.sessions),
        GaugeMetricFamily("turnpike_archived_bytes", "The size of the archived sessions' blobs", totals.size),
        _counter("turnpike_archive_moves", "Sessions that were archived or woken", "direction", moves),
        GaugeMetricFamily("turnpike_frozen", "Whether archiving and the deletion of blobs are held off", totals.frozen),
    ]


def _counter(name: str, text: str, label: str, values: dict[str, int]) -> Metric:
    family = CounterMetricFamily(name, text, labels=[label])
    for kind, value in values.items():
        family.add_metric([kind], value)
    return family


def readiness(problems: list[str]) -> Metric:
    return GaugeMetricFamily("turnpike_relay_ready", "Whether this relay's /readyz finds nothing wrong", not problems)


def fleet_metrics(overview: Overview, counts: list[Total], queues: Iterable[tuple[str, str]]) -> list[Metric]:
    """Only the active relay reports these, so that they can be summed over relays. A queue is an agent and a pool."""
    lag = overview.delivery_lag_ms / 1000
    return [
        *_pool_gauges(overview),
        *_account_gauges(overview),
        GaugeMetricFamily("turnpike_turns_needing_input", "Turns that wait for a person", overview.needing_input),
        GaugeMetricFamily("turnpike_delivery_lag_seconds", "The longest that a feed has waited for a sink", lag),
        *_counters(counts, queues),
        _phases(counts),
    ]


def _pool_gauges(overview: Overview) -> list[Metric]:
    texts = {
        "turns_queued": "Queued turns",
        "turns_held": "Queued turns that the pool's max_running holds back",
        "turns_running": "Running turns",
        "queue_age_seconds": "The age of the oldest queued turn",
        "pool_paused": "Whether the pool is paused",
        "handlers": "Handlers that are alive",
        "handlers_broken": "Handlers that can run no agent",
        "slots": "Slots of the handlers that take turns",
    }
    gauges = {name: GaugeMetricFamily(f"turnpike_{name}", text, labels=["pool"]) for name, text in texts.items()}
    for pool in overview.pools:
        handlers = [handler for handler in overview.handlers if handler.pool == pool.name]
        values = {
            "turns_queued": pool.queued,
            "turns_held": pool.held,
            "turns_running": pool.running,
            "queue_age_seconds": pool.oldest_queued_ms / 1000,
            "pool_paused": pool.max_running == 0,
            "handlers": len(handlers),
            "handlers_broken": sum(not handler.agents for handler in handlers),
            "slots": sum(handler.slots for handler in handlers if handler.agents and not handler.draining),
        }
        for name, value in values.items():
            gauges[name].add_metric([pool.name], value)
    return list(gauges.values())


def _account_gauges(overview: Overview) -> Iterator[Metric]:
    """Only listed accounts have series, since callers can make up any number of others."""
    for name, field, text in (
        ("turns_running", "running", "An account's running turns"),
        ("turns_held", "held", "Turns that an account's max_running holds back"),
        ("budget_usd", "budget_usd", "What an account may spend in each period"),
        ("spent_usd", "spent_usd", "What an account with a budget has spent in this period"),
    ):
        gauge = GaugeMetricFamily(f"turnpike_account_{name}", text, labels=["account"])
        for account in overview.accounts:
            if account.listed and (value := getattr(account, field)) is not None:
                gauge.add_metric([account.name], value)
        yield gauge


def _counters(counts: list[Total], queues: Iterable[tuple[str, str]]) -> list[Metric]:
    families = {
        key: CounterMetricFamily(name, text, labels=["agent", "pool", *labels])
        for key, (name, text, labels) in _COUNTERS.items()
    }
    # Prometheus sees no increase in a series' first sample, so each series that an alert reads must begin at zero.
    outcomes = dict.fromkeys(["success", "aborted", "error", *_error_codes(TurnFailed)])
    values: dict[tuple[str, ...], float] = {}
    for queue in dict.fromkeys([*queues, *((count.agent, count.pool) for count in counts)]):
        values |= {(name, *queue): 0 for name in ("lost", "cost")}
        values |= {("turns", *queue, outcome): 0 for outcome in outcomes}
    values |= {(count.name, count.agent, count.pool, *count.labels): count.value for count in counts}
    for (name, *labels), value in values.items():
        if name in families:
            families[name].add_metric(labels, value)
    return list(families.values())


def _error_codes(kind: type[TurnFailed]) -> Iterator[str]:
    yield kind.code
    for subclass in kind.__subclasses__():
        yield from _error_codes(subclass)


def _phases(counts: list[Total]) -> Metric:
    family = HistogramMetricFamily(
        "turnpike_phase_seconds",
        "The time that turns spend waiting, queued, starting, running and parked for an input",
        labels=["agent", "pool", "phase"],
    )
    series: dict[tuple[str, str, str], dict[str, float]] = defaultdict(dict)
    for count in counts:
        if count.name == "phase":
            series[count.agent, count.pool, count.labels[0]][count.labels[1]] = count.value
    for labels, found in series.items():
        totals = accumulate(found.get(bound, 0) for bound in PHASE_BUCKETS)
        family.add_metric(labels, list(zip(PHASE_BUCKETS, totals, strict=True)), found.get("sum", 0))
    return family
