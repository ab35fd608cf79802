"""`turnpike import` and `turnpike export`."""

import asyncio
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
from pydantic import TypeAdapter, ValidationError

from turnpike_cli.migrate.mover import Mover, MoveReport
from turnpike_cli.migrate.records import StateRecords, read_file
from turnpike_cli.options import ENGINE, SERVERS, json_option, with_settings
from turnpike_cli.running_dev import with_dev_servers
from turnpike_cli.servers import open_store
from turnpike_cli.terminal import line, print_json, print_table, say, table
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.errors import UnknownSession
from turnpike_core.store import Store
from turnpike_core.values.text import quoted
from turnpike_core.values.units import Name
from turnpike_functions.agents import Drivers

_HOMES = f"The agents' homes: {', '.join(entry.home_variable for entry in AGENTS.values())}."

_sessions = click.argument("sessions", metavar="[SESSION]...", nargs=-1)
_agent = click.option("--agent", type=click.Choice(list(AGENTS)), help="Only this agent's sessions.")
_dry_run = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")


class _SessionRow(NamedTuple):
    agent: str
    session_id: str | None
    report: MoveReport


def _pool_name(context: click.Context, parameter: click.Parameter, name: str | None) -> str | None:
    try:
        return None if name is None else TypeAdapter(Name).validate_python(name)
    except ValidationError:
        raise click.BadParameter("a pool's name has up to 40 lower-case letters, digits, - and _") from None


@click.command("import", epilog=_HOMES)
@with_settings((*SERVERS, *ENGINE))
@_sessions
@_agent
@click.option(
    "--records",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="A saved reply of sessions::list, to read in place of the engine's state.",
)
@click.option("--pool", metavar="NAME", callback=_pool_name, help="The pool that has these sessions' directories.")
@click.option("--workspaces", is_flag=True, help="Give sessions that have no cwd an empty workspace.")
@_dry_run
@json_option
def import_(
    configuration: Configuration,
    sessions: tuple[str, ...],
    agent: str | None,
    records: Path | None,
    pool: str | None,
    workspaces: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Bring in a stock worker's sessions: all of them, or those named.

    Run it as the stock worker's user, or point the variables below at that user's agent homes. It can be repeated,
    and never overwrites a session that has gone further. Exits with 1 if a session needs attention.
    """
    settings = with_dev_servers(configuration.settings)[0]

    async def run() -> list[_SessionRow]:
        async with open_store(settings) as store:
            movers = _movers(store, settings, agent, dry_run)
            found = read_file(records) if records else await _records_in_state(settings, list(movers))
            named = [(name, _id_of(value), value) for name in movers for value in found[name]]
            _check_known(sessions, [session_id for _, session_id, _ in named], "the stock workers have")
            return [
                _SessionRow(
                    name, session_id, await movers[name].import_session(value, pool=pool, workspaces=workspaces)
                )
                for name, session_id, value in named
                if not sessions or session_id in sessions
            ]

    _print_reports(asyncio.run(run()), dry_run, as_json)


@click.command(epilog=_HOMES)
@with_settings((*SERVERS, *ENGINE))
@_sessions
@_agent
@_dry_run
@json_option
def export(
    configuration: Configuration, sessions: tuple[str, ...], agent: str | None, dry_run: bool, as_json: bool
) -> None:
    """Hand sessions back to a stock worker: all of them, or those named.

    Records go to the engine's state, and transcripts to this user's agent homes, or to those that the variables below
    name. Turnpike keeps its copies. It can be repeated, and never overwrites a session that has gone further.
    Exits with 1 if a session needs attention.
    """
    settings = with_dev_servers(configuration.settings)[0]

    async def run() -> list[_SessionRow]:
        async with open_store(settings) as store, StateRecords.open(settings) as state:
            movers = _movers(store, settings, agent, dry_run)
            named = [(name, record.session_id) for name in movers async for _, record in store.sessions.scan(name)]
            _check_known(sessions, [session_id for _, session_id in named], "Turnpike has")
            return [
                _SessionRow(name, session_id, await movers[name].export_session(session_id, state))
                for name, session_id in named
                if not sessions or session_id in sessions
            ]

    _print_reports(asyncio.run(run()), dry_run, as_json)


def _movers(store: Store, settings: Settings, agent: str | None, dry_run: bool) -> dict[str, Mover]:
    agents, limit = Drivers(settings), settings.max_transcript_bytes
    return {name: Mover(store, agents[name], limit, dry_run) for name in ([agent] if agent else settings.agents)}


async def _records_in_state(settings: Settings, agents: list[str]) -> dict[str, list[object]]:
    async with StateRecords.open(settings) as state:
        return {name: await state.all(AGENTS[name].contract) for name in agents}


def _id_of(record: object) -> str | None:
    session_id = record.get("session_id") if isinstance(record, dict) else None
    return session_id if isinstance(session_id, str) else None


def _check_known(asked: Sequence[str], known: Sequence[str | None], who_has: str) -> None:
    if unknown := set(asked).difference(known):
        raise UnknownSession(f"{who_has} no session {quoted(min(unknown))}; nothing was copied")


def _print_reports(rows: list[_SessionRow], dry_run: bool, as_json: bool) -> None:
    if as_json:
        listed = [{"agent": row.agent, "session_id": row.session_id, **vars(row.report)} for row in rows]
        print_json({"dry_run": dry_run, "sessions": listed})
    else:
        if changed := [row for row in rows if row.report.result != "same"]:
            made = table("AGENT", "SESSION", "RESULT", "NOTE", ids=("SESSION", "NOTE"))
            for agent, session_id, report in changed:
                result = line(report.result, "red" if report.needs_attention else "")
                made.add_row(agent, line("?" if session_id is None else session_id), result, line(report.note))
            print_table(made)
        counts = Counter(row.report.result for row in rows)
        summary = ", ".join(f"{count:,} {result}" for result, count in counts.items()) or "There are no sessions"
        say(f"{summary}.{' This was a dry run: nothing was changed.' if dry_run else ''}")
    sys.exit(1 if any(row.report.needs_attention for row in rows) else 0)
