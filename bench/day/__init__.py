"""A day in the life of 10,000 sessions: a simulated fleet, with the sizes that a sample of real sessions has."""

import itertools
import math
import statistics
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path

import yaml

from bench.day import sample
from bench.day.fleet import Platform, Tally, simulate
from bench.day.workload import HOUR, Session, calls_in, draw, open_span
from bench.figures import Figure
from turnpike_core.config.settings import Settings

_SESSIONS, _SEEDS, _SAMPLED = 10_000, 5, 12
_ARCHIVE_SECONDS = 2 * HOUR
_CHART = Path(__file__).resolve().parents[2] / "infra" / "chart" / "values.yaml"

Change = tuple[float, float]
"""A time, and what is added then."""


async def day() -> AsyncIterator[Figure]:
    sampled = draw(_SAMPLED, seed=0)
    costs = await sample.measure(sampled)
    turns, calls = sum(map(len, sampled)), sum(map(calls_in, sampled))
    yield Figure(f"A tool call, of {calls} in {turns} real turns: Redis", [costs.redis_bytes / 1000], note="KB")
    yield Figure("The same once it is archived", [costs.archived_redis_bytes / 1000], note="KB")
    yield Figure("Its share of packs", [costs.pack_bytes / 1000], note="KB")
    yield Figure("Its share of an archive", [costs.archive_bytes / 1000], note="KB")
    for part, seconds in costs.cpu_seconds.items():
        yield Figure(f"Its CPU: {part}", [seconds * 1000], note="ms")
    yield Figure("A CLI's memory after its session", [costs.process_bytes / 1e6], note="MB resident")

    scaling = yaml.safe_load(_CHART.read_bytes())["handler"]["autoscaling"]
    platform, settings = Platform(scaling["pollingSeconds"], scaling["cooldownSeconds"]), Settings()
    days = []
    for seed in range(_SEEDS):
        sessions = draw(_SESSIONS, seed)
        ours = _of_fleet(simulate(sessions, settings, platform))
        days.append(dict([*ours, *_of_storage(sessions, costs), *_of_always_on(sessions, settings)]))
    for name in days[0]:
        yield Figure(f"Simulated: {name}", [each[name] for each in days])


def _of_fleet(tally: Tally) -> Iterator[tuple[str, float]]:
    turns, counts = len(tally.waits), tally.counts
    yield "turns", turns
    yield "handler-hours", tally.handler_seconds / HOUR
    yield "hours of running processes", tally.slot_seconds / HOUR
    yield "the most handlers", tally.most_handlers
    yield "% of turns that queue", 100 * sum(map(bool, tally.waits)) / turns
    yield "seconds in the queue, 99th percentile", statistics.quantiles(tally.waits, n=100)[-1]
    for kind in ("warm", "resumed", "moved"):
        yield f"% of follow-ups {kind}", 100 * counts[kind] / (turns - counts["first"])
    for kind in ("parked", "handed over"):
        yield f"times that a turn is {kind}", counts[kind]


def _of_storage(sessions: list[Session], costs: sample.Costs) -> Iterator[tuple[str, float]]:
    """A session counts whole from its first prompt, and is archived only after its last, so the peak errs high."""
    calls, changes = sum(map(calls_in, sessions)), list[Change]()
    for session in sessions:
        (begins, ends), its_calls = open_span(session), calls_in(session)
        saved = its_calls * (costs.redis_bytes - costs.archived_redis_bytes)
        changes += [(begins, its_calls * costs.redis_bytes), (ends + _ARCHIVE_SECONDS, -saved)]
    yield "tool calls", calls
    yield "GB of Redis, with no archive", calls * costs.redis_bytes / 1e9
    yield "GB of Redis at the peak, with the archive", max(level for level, _ in levels(changes)) / 1e9
    yield "GB of Redis once all is archived", calls * costs.archived_redis_bytes / 1e9
    yield "GB of packs", calls * costs.pack_bytes / 1e9
    yield "GB of archives", calls * costs.archive_bytes / 1e9


def _of_always_on(sessions: list[Session], settings: Settings) -> Iterator[tuple[str, float]]:
    """Each process ends with its session's last reply, and at every moment they are packed on the fewest machines."""
    room = settings.slots + settings.warm_processes + settings.spare_processes
    spans = list(levels(change for session in sessions for change in zip(open_span(session), (1, -1), strict=True)))
    yield "always on: hours of processes", sum(level * seconds for level, seconds in spans) / HOUR
    yield "always on: the most processes", max(level for level, _ in spans)
    machine_seconds = sum(math.ceil(level / room) * seconds for level, seconds in spans)
    yield f"always on: hours of machines with room for {room}, as a handler has", machine_seconds / HOUR


def levels(changes: Iterable[Change]) -> Iterator[tuple[float, float]]:
    """The running total after each change but the last, and for how many seconds it stands."""
    level = 0.0
    for (time, added), (until, _) in itertools.pairwise(sorted(changes)):
        yield (level := level + added), until - time
