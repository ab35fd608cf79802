"""`python -m tests.chaos`."""

import logging
import random
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import click

from tests.chaos.checker import check
from tests.chaos.history import History
from tests.chaos.nemesis import KINDS_FOR
from tests.chaos.plan import SESSION_TURNS, draw
from tests.chaos.run import run
from tests.chaos.summary import summary, untested
from tests.harness import sandbox
from tests.harness.tools import installed_agents


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=int, help="Chooses the turns and the faults.  [default: a random one]")
@click.option("--turns", type=click.IntRange(1), default=200)
@click.option("--faults", type=click.IntRange(0), default=20)
@click.option("--only", multiple=True, metavar="FAULT", help="Use only these. Repeatable.")
@click.option(
    "--servers",
    type=click.Choice(list(KINDS_FOR)),
    default="single",
    help="One Redis and one NATS, or three NATS nodes and a Redis with Sentinel or in cluster mode.",
)
@click.option("--agent", "agents", multiple=True, type=click.Choice(installed_agents()), help="Use only these agents.")
@click.option("--callers", type=click.IntRange(1), default=8, help="Sessions under way at once.")
@click.option(
    "--session-turns",
    type=(click.IntRange(1), click.IntRange(1)),
    default=SESSION_TURNS,
    metavar="LEAST MOST",
    help="Short sessions have more first turns, and so take spare processes.",
)
@click.option("--handlers", type=click.IntRange(2), default=3)
@click.option(
    "--isolation",
    type=click.Choice(["none", "sandbox", "mixed"]),
    default="none",
    help="The handlers' host. With mixed, every second handler is sandboxed.",
)
@click.option("--keep", is_flag=True, help="Keep the history and the logs of a run that passes, too.")
@click.option("--check", "saved", type=click.File(), help="Run nothing, and check this history again.")
def main(seed, turns, faults, only, servers, agents, callers, session_turns, handlers, isolation, keep, saved):
    """Run Turnpike under faults and check its promises. Exits with 1 if one was broken, or 3 if P11 went untested."""
    if saved:
        sys.exit(_report(History.model_validate_json(saved.read())))
    kinds = KINDS_FOR[servers]
    if unknown := set(only) - set(kinds):
        raise click.BadParameter(f"{min(unknown)!r} is not one of {', '.join(kinds)}", param_hint="--only")
    if isolation != "none" and sandbox.problem():
        raise click.BadParameter(f"this machine makes no sandboxes: {sandbox.problem()}", param_hint="--isolation")
    logging.getLogger("iii").setLevel(logging.CRITICAL)  # the SDK reports each try to reach a dead engine
    warnings.filterwarnings("ignore", "register_trigger is deprecated")
    seed = random.randrange(1_000_000) if seed is None else seed
    directory = Path(tempfile.mkdtemp(prefix="chaos-"))
    click.echo(f"Seed {seed}, in {directory}", err=True)
    plan = draw(seed, turns, faults, only or kinds, callers, agents or installed_agents(), sorted(session_turns))
    shape = {"callers": callers, "handlers": handlers, "servers": servers, "isolation": isolation}
    history = run(plan, directory, **shape, progress=_show_progress)
    status = _report(history)
    if status or keep:
        click.echo(f"The history is {directory / 'history.json'}, with each process's log in a folder beside it.")
    else:
        shutil.rmtree(directory)
    sys.exit(status)


def _show_progress(history):
    if sys.stderr.isatty():
        click.echo(f"{len(history.turns)} turns, {len(history.faults)} faults\r", nl=False, err=True)


def _report(history):
    violations = check(history)
    click.echo(summary(history, violations))
    return 1 if violations else 3 if untested(history) else 0


if __name__ == "__main__":
    main()
