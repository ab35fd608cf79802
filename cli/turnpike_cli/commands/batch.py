"""`turnpike batch`."""

import asyncio
import json
import sys
from pathlib import Path
from typing import Any, Literal, get_args

import click

from turnpike_cli.batch import report
from turnpike_cli.batch.bus import Bus
from turnpike_cli.batch.jobs import Job, Order, plan
from turnpike_cli.batch.output import Output
from turnpike_cli.batch.progress import Progress
from turnpike_cli.batch.rows import COLUMNS, read_sheet, tidy
from turnpike_cli.batch.runner import Batch
from turnpike_cli.main import INTERRUPTED
from turnpike_cli.options import ENGINE, json_option, with_settings
from turnpike_cli.running_dev import with_dev_engine
from turnpike_cli.terminal import print_json
from turnpike_cli.turn_options import (
    PERMISSION_CAVEATS,
    check_flags,
    input_timeout_option,
    on_signals,
    permission_mode_option,
    read_prompt,
    set_option,
)
from turnpike_core.agents import AGENTS, DEFAULT_AGENT
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.inputs import OnInput
from turnpike_core.runtime.tasks import race
from turnpike_core.values.amounts import counted
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted

Action = Literal["run", "look", "stop"]


def _encoding(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
    except LookupError:
        raise click.BadParameter(f"{quoted(name or '')} is not an encoding like cp1252 or shift_jis") from None
    return name


@click.command(epilog=PERMISSION_CAVEATS)
@with_settings(ENGINE)
@click.argument("file", type=click.Path(path_type=Path))
@click.option("-p", "--prompt", metavar="TEXT", help="What to ask; - reads it from stdin.")
@click.option("--check", metavar="COMMAND", help="Run this in the workspace after the turn. It must exit with 0.")
@click.option("--repo", metavar="URL", help="The git repository to start from.")
@click.option("--ref", metavar="REF", help="Its branch, tag or commit.")
@click.option("--setup", metavar="COMMAND", help="Run this in the workspace before the turn.")
@click.option(
    "-j", "--jobs", "limit", type=click.IntRange(1), metavar="N", default=4, help="Rows at once. [default: 4]"
)
@click.option("-o", "--out", type=click.Path(path_type=Path), metavar="DIR", help="Write here. [default: ./FILE.out]")
@click.option("--round", "round_", metavar="NAME", default="", help="Do every row anew, once for each new name.")
@click.option("--dry-run", is_flag=True, help="Show where each row stands. Start nothing, and write nothing.")
@click.option("--stop", is_flag=True, help="Stop the rows that still run, and start none.")
@click.option("--encoding", metavar="NAME", callback=_encoding, help="The file's, if it is not UTF-8 or UTF-16.")
@click.option("--agent", type=click.Choice(list(AGENTS)), default=DEFAULT_AGENT, show_default=True)
@click.option("--model", metavar="MODEL", help="The model to use.")
@click.option("--pool", metavar="POOL", help="The pool of handlers to run in.")
@click.option("--account", metavar="NAME", help="Whose money the rows spend.")
@permission_mode_option
@click.option(
    "--on-input",
    type=click.Choice(get_args(OnInput)),
    help="What to do with a call that needs a person. [default: as configured, or else deny]",
)
@input_timeout_option
@set_option
@json_option
def batch(
    configuration: Configuration,
    file: Path,
    limit: int,
    out: Path | None,
    round_: str,
    dry_run: bool,
    stop: bool,
    encoding: str | None,
    agent: str,
    more: JsonObject,
    as_json: bool,
    **flags: Any,
) -> None:
    """Run a turn for each row of FILE, and write their patches and a table of outcomes and cost.

    FILE is CSV, YAML, or a repository on each line. Its columns are repo, ref, prompt, check, setup, model, pool,
    account and name. The flag of the same name fills a column's empty cells.

    Run it again to repeat the rows that failed, each from a fresh clone. Ctrl-C leaves the running turns to go on,
    and the next run collects them.

    Progress goes to stderr and the outcomes to stdout. Exits with 1 unless every row has succeeded.
    """
    if dry_run and stop:
        raise click.UsageError("give --dry-run or --stop, not both")
    if refused := more.keys() & {"cwd", "messages"}:
        raise click.UsageError(f"--set cannot give a batch {min(refused)}: each row has a workspace and a prompt")
    check_flags(agent, flags["permission_mode"], more)
    if flags["prompt"] is not None:
        flags["prompt"] = read_prompt(flags["prompt"])
    fields = {name: value for name, value in flags.items() if value is not None} | more
    given = {name: fields.pop(name) for name in COLUMNS if name in fields}  # `--set check=true` was read as JSON.
    cells = {name: tidy(value if isinstance(value, str) else json.dumps(value)) for name, value in given.items()}
    if empty := [name for name, cell in cells.items() if not cell]:  # An unset variable must not switch the check off.
        raise click.UsageError(f"--{empty[0]} is empty")

    settings, dev = with_dev_engine(configuration.settings)
    sheet, scripted = read_sheet(file, encoding), bool(dev and dev.scripted)
    jobs = plan(file, sheet, Order(agent, cells, fields, round_, scripted))
    progress, output = Progress(), Output(out or Path(f"{file.name}.out"), read_only=dry_run)
    for remark in sheet.remarks:
        progress.tell(remark)
    if scripted:
        progress.tell("The model is scripted, as `turnpike dev --scripted` asked.")
    action: Action = "look" if dry_run else "stop" if stop else "run"
    with output.claimed():
        sys.exit(asyncio.run(_batch(settings, agent, jobs, output, progress, action, limit, as_json=as_json)))


async def _batch(
    settings: Settings,
    agent: str,
    jobs: list[Job],
    output: Output,
    progress: Progress,
    action: Action,
    limit: int,
    *,
    as_json: bool,
) -> int:
    async with Bus(settings, agent, progress.tell) as bus:
        work = Batch(jobs, bus, output, progress)
        try:
            interrupted = await race(_act(work, progress, action, limit), on_signals().asked.wait())
        finally:
            if work.surveyed:  # Before that, the table would show rows as pending that are not.
                _conclude(work, output, progress, as_json=as_json)
    if interrupted:
        return INTERRUPTED
    outcomes = {standing.outcome for standing in work.standings}
    return int(outcomes != {"succeeded"} if action == "run" else "unknown" in outcomes)


async def _act(work: Batch, progress: Progress, action: Action, limit: int) -> None:
    await work.survey()
    if action == "stop":
        await work.stop()
        return
    due = sum(standing.is_due for standing in work.standings)
    progress.tell(f"{report.tally(work.standings)}. {'Starting' if action == 'run' else 'It would start'} {due:,}.")
    if action == "run":
        await work.run(limit)


def _conclude(work: Batch, output: Output, progress: Progress, *, as_json: bool) -> None:
    if running := sum(standing.outcome == "running" for standing in work.standings):
        left = counted(running, "row")
        progress.tell(f"Still running: {left}. The same command collects them, or with --stop stops them.")
    for attempt in work.former:
        if attempt.verdict == "running":
            progress.tell(f"Session {attempt.id} still runs for a row that was edited or removed; --stop stops it.")
    work.publish()
    if as_json:
        print_json(report.as_json(work.standings, work.former, output))
    else:
        report.show(work.standings, work.former, output)
