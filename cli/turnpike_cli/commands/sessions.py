"""`turnpike sessions` and `turnpike status`."""

import asyncio
import re
import shlex
import sys
import time
from typing import Any

import click
from rich.table import Table
from rich.text import Text

from turnpike_cli import completing
from turnpike_cli.options import SERVERS, agent_option, json_option, milliseconds, with_settings
from turnpike_cli.servers import agent_of_session, open_inputs, open_store
from turnpike_cli.terminal import STATUS_STYLES, facts, line, note, print_json, print_table, table
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.queries import MAX_PAGE, SessionsQuery
from turnpike_core.contract.replies import ResultReply, TurnStatus
from turnpike_core.errors import UnknownCursor
from turnpike_core.queries import sessions as queries
from turnpike_core.queries.describing import what_waits
from turnpike_core.queries.diagnosis import HELD_BY_ACCOUNT, why_queued
from turnpike_core.store import Store
from turnpike_core.store.keys import session_key
from turnpike_core.store.missing import expired, unknown_pool
from turnpike_core.values.amounts import dollars, duration
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted


def _time_ago(context: click.Context, parameter: click.Parameter, text: str | None) -> int | None:
    ago = milliseconds(context, parameter, text)
    return None if ago is None else max(0, int(time.time() * 1000) - ago)


@click.command()
@with_settings(SERVERS)
@click.option("--agent", type=click.Choice(list(AGENTS)), help="Only this agent's sessions.")
@click.option("--status", type=click.Choice(list(STATUS_STYLES)), help="Only sessions with this status.")
@click.option("--pool", metavar="POOL", shell_complete=completing.pools, help="Only sessions of this pool.")
@click.option("--account", metavar="NAME", help="Only sessions of this account.")
@click.option("--starting-with", metavar="TEXT", help="Only sessions whose id starts with this.")
@click.option(
    "--parent",
    "parent_session_id",
    metavar="SESSION",
    shell_complete=completing.sessions,
    help="Only children of this session.",
)
@click.option("--since", "updated_since_ms", metavar="TIME", callback=_time_ago, help="Only those changed within: 2h.")
@click.option("--limit", type=click.IntRange(min=1), default=100, metavar="N", help="The page's size. [default: 100]")
@click.option("--all", "everything", is_flag=True, help="Every page.")
@click.option("--cursor", metavar="CURSOR", help="Go on where the page before ended.")
@json_option
def sessions(
    configuration: Configuration,
    agent: str | None,
    starting_with: str | None,
    limit: int,
    everything: bool,
    cursor: str | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """List sessions: agent by agent, oldest first."""
    query = SessionsQuery.parse(filters | {"prefix": starting_with})

    async def read() -> tuple[list[JsonObject], str | None]:
        async with open_store(configuration.settings) as store:
            agents = [agent] if agent else list(AGENTS)
            records, following = await _page(store, agents, query, sys.maxsize if everything else limit, cursor)
            if query.pool is not None and not records:
                pools = [*configuration.live.pools, *(pool.name for pool in (await store.fleet.overview()).pools)]
                if query.pool not in ("default", *pools):
                    raise unknown_pool(query.pool, pools)
            for record in records:
                if record["status"] == "working" and await _needs_input(store, record):
                    record["needs_input"] = True
            return records, following

    records, following = asyncio.run(read())
    if as_json:
        print_json({"sessions": records, "next_cursor": following})
    elif not records:
        note("No sessions match." if agent or query.model_fields_set else "There are no sessions.")
    else:
        print_table(_listing(records))
        if following:
            note(f"There are more: add --cursor {following}, or --all.")


async def _page(
    store: Store, agents: list[str], query: SessionsQuery, limit: int, cursor: str | None
) -> tuple[list[JsonObject], str | None]:
    """A page of records from several agents, and the next cursor, which has the form `<agent>:<its own cursor>`."""
    first, _, start = (cursor or f"{agents[0]}:0").partition(":")
    if first not in agents or not re.fullmatch(r"[0-9]{1,14}", start):
        raise UnknownCursor(f"cursor {quoted(cursor or '')} is not from a page of this list; omit it to start again")
    records: list[JsonObject] = []
    for agent in agents[agents.index(first) :]:
        position: str | None = start if agent == first else "0"
        while position is not None:
            room = limit - len(records)
            asked = query.model_copy(update={"cursor": position, "limit": min(max(room, 1), MAX_PAGE)})
            page = await queries.list_sessions(store, AGENTS[agent].contract, asked, sys.maxsize)
            if page["sessions"] and not room:
                return records, f"{agent}:{position}"
            records += ({"agent": agent, **record} for record in page["sessions"])
            position = page["next_cursor"]
    return records, None


async def _needs_input(store: Store, record: JsonObject) -> bool:
    live = (await store.sessions.read(session_key(record["agent"], record["session_id"]))).live
    return live is not None and live.state == "needs_input"


def _shown_status(record: JsonObject, *, needs_input: bool) -> Text:
    return line("needs_input", "magenta") if needs_input else line(record["status"], STATUS_STYLES[record["status"]])


def _listing(records: list[JsonObject]) -> Table:
    has_accounts = any("account" in record for record in records)
    columns = "SESSION", "AGENT", "STATUS", "POOL", *["ACCOUNT"] * has_accounts, "TURNS", "COST", "AGO"
    listing = table(*columns, numbers=("TURNS", "COST", "AGO"), ids=("SESSION", "POOL"))
    listing.padding = (0, 1, 0, 0)  # With this padding, a row with a UUID fits in 80 columns.
    for record in records:
        listing.add_row(
            line(record["session_id"]),
            record["agent"],
            _shown_status(record, needs_input="needs_input" in record),
            line(record["pool"]),
            *[line(record.get("account", "-"))] * has_accounts,
            str(record["turns"]),
            _cost(record),
            _since(record["updated_at_ms"]),
        )
    return listing


@click.command()
@with_settings(SERVERS)
@completing.session_argument
@agent_option
@json_option
def status(configuration: Configuration, session: str, agent: str | None, as_json: bool) -> None:
    """Show a session's record and its live turn."""
    found, why = asyncio.run(_status(configuration.settings, session, agent))
    if as_json:
        print_json(found)
        return
    record, turn, last = found["record"], found.get("turn"), found.get("last_turn")
    rows: dict[str, str | Text | None] = {
        "Session": session,
        "Agent": AGENTS[found["agent"]].contract.title,
        "Status": _shown_status(record, needs_input=turn is not None and turn["state"] == "needs_input"),
        "Live turn": turn and turn["turn_id"],
        "": turn and _turn_state(turn),
        "Held up": why,
        "Waiting": str(found["waiting"]) if found.get("waiting") else None,
        "Last turn": last and last["turn_id"],
        "Failed": last and last.get("error"),
        "Pool": record["pool"],
        "Account": record.get("account"),
        "Works in": record["cwd"] or "its workspace",
        "Model": record["model"] or "the agent's default",
        "Parent": record.get("parent_session_id"),
        "Turns": str(record["turns"]),
        "Cost": _cost(record),
        "Updated": f"{_since(record['updated_at_ms'])} ago",
    }
    print_table(facts(rows))


async def _status(settings: Settings, session_id: str, agent: str | None) -> tuple[JsonObject, str | None]:
    """What `<agent>::status` returns, and what holds the live turn up, if anything does."""
    async with open_store(settings) as store:
        agent = await agent_of_session(store, session_id, agent)
        found = await queries.status(store, AGENTS[agent].contract, session_id)
        why = await why_held_up(store, agent, session_id, found["turn"]) if "turn" in found else None
    if not found["record"]:
        raise expired(session_id, found.get("expired_at_ms") or int(time.time() * 1000))
    return {"agent": agent, **found}, why


async def why_held_up(store: Store, agent: str, session_id: str, turn: TurnStatus | ResultReply) -> str | None:
    if turn.get("held_by") == "account":
        return HELD_BY_ACCOUNT
    if turn["state"] == "queued":
        return why_queued(await store.fleet.overview(), turn["pool"], agent)
    if turn["state"] == "needs_input":
        async for asked in open_inputs(store, agent, session_id):
            return f"{what_waits(asked)}; `turnpike inputs {shlex.quote(session_id)}` shows how to answer"
    return None


def _turn_state(turn: JsonObject) -> str:
    where = f"on {turn['handler']}" if turn["state"] == "running" else f"in pool {turn['pool']}"
    if turn["state"] == "needs_input":
        where = f"on {turn['handler'] or 'no handler'}"
    return f"{turn['state']} {where} for {_since(turn['since_ms'])}"


def _cost(record: JsonObject) -> str:
    return dollars(record["total_cost_usd"]) if "total_cost_usd" in record else "-"


def _since(at_ms: int) -> str:
    return duration(time.time() * 1000 - at_ms)
