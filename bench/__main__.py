"""`make bench`, or `make bench ARGS="noop events"` for some groups. docs/performance.md has these figures."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable

import click

from bench import (
    agent_turns,
    codex_turns,
    day,
    events,
    forks,
    growth,
    overhead,
    page,
    sandbox,
    scale,
    sharing,
    snapshots,
    starts,
    storage,
    waiting,
)
from bench.figures import Figure
from turnpike_core.runtime.cancellation import keep_cancellations

GROUPS: dict[str, Callable[[], AsyncIterator[Figure]]] = {
    "agent": agent_turns.agent_turns,
    "codex": codex_turns.codex_turns,
    "starts": starts.starts,
    "repositories": sharing.repositories,
    "sandbox": sandbox.sandbox,
    "noop": overhead.noop_turns,
    "events": events.events,
    "handlers": scale.handlers,
    "sessions": scale.sessions,
    "footprint": scale.footprint,
    "waiting": waiting.waiting,
    "snapshots": snapshots.snapshots,
    "forks": forks.forks,
    "storage": storage.storage,
    "sharing": sharing.sharing,
    "growth": growth.growth,
    "page": page.page,
    "day": day.day,
}


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
def main(groups: tuple[str, ...]) -> None:
    async def measure() -> None:
        for group in groups or GROUPS:
            async for figure in GROUPS[group]():
                click.echo(figure.row())

    for name in [name for name in os.environ if name.startswith(("TURNPIKE_", "III_", "OTEL_"))]:
        del os.environ[name]  # a developer's own deployment is not what is measured
    click.echo("| Measure | Median (range) | Target | |\n|---|---|---|---|")
    keep_cancellations()
    asyncio.run(measure())


main()
