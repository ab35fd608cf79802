"""`turnpike top`."""

import asyncio
from datetime import datetime

import click
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from turnpike_cli.options import SERVERS, json_option, with_settings
from turnpike_cli.servers import open_store
from turnpike_cli.terminal import line, out, print_json, print_table, table
from turnpike_core.config.config_file import Configuration
from turnpike_core.errors import StoreUnavailable
from turnpike_core.queries.diagnosis import problems
from turnpike_core.store import Store
from turnpike_core.store.fleet import AccountLoad, Overview, PoolLoad, Presence
from turnpike_core.values.amounts import counted, duration

_ACCOUNTS = 5
_TURNS = 1000
_PROBLEMS = 3
_REFRESH_SECONDS = 1
_LAG_WORTH_SHOWING_MS = 5000


@click.command()
@with_settings(SERVERS)
@click.option("--once", is_flag=True, help="Print the fleet once and exit, as it does in a pipe.")
@json_option
def top(configuration: Configuration, once: bool, as_json: bool) -> None:
    """Show pools, handlers and running turns, live. Ctrl-C leaves.

    --json prints what turnpike::fleet returns, once.
    """

    async def watch() -> None:
        async with open_store(configuration.settings) as store:
            overview = await store.fleet.overview(_TURNS, accounts=True)
            if as_json:
                print_json(overview.model_dump())
            elif once or not out.is_terminal:
                print_table(_screen(overview))
            else:
                await _keep_showing(store, overview)

    try:
        asyncio.run(watch())
    except KeyboardInterrupt:
        return


async def _keep_showing(store: Store, overview: Overview) -> None:
    trouble = ""
    with Live(console=out, screen=True, auto_refresh=False) as live:
        while True:
            live.update(_screen(overview, trouble, out.height), refresh=True)
            await asyncio.sleep(_REFRESH_SECONDS)
            try:
                overview, trouble = await store.fleet.overview(_TURNS, accounts=True), ""
            except StoreUnavailable as error:
                trouble = f"These figures are old. {error}"


def _screen(overview: Overview, trouble: str = "", height: int | None = None) -> Group:
    """On a screen of `height` lines, handlers and turns share the room that the pools and accounts leave."""
    handlers, turns = len(overview.handlers), len(overview.turns)
    troubled_first = sorted(overview.handlers, key=lambda handler: not handler.problems)
    problem_rows = _problems(overview.handlers)
    accounts = [found for found in overview.accounts if found.name or found.listed or found.held]
    accounts.sort(key=lambda account: (-account.held, -account.running))
    shown = accounts[: _ACCOUNTS if height else None]
    more_accounts = _more(len(accounts) - len(shown), "account")
    if height:
        room = height - 10 - len(overview.pools) - 2 * bool(trouble) - len(problem_rows)
        room = max(2, room - (len(shown) + len(more_accounts) + 2 if shown else 0))
        handlers = min(handlers, max(room // 2, room - turns))
        turns = min(turns, room - handlers)
    running = sum(pool.running for pool in overview.pools)
    parts: list[Text | Table] = [_heading(overview), *([line(trouble, "red")] if trouble else [])]
    parts += [Text(), _pools(overview), Text()]
    parts += [_accounts(shown), *more_accounts, Text()] if shown else []
    parts += [_handlers(troubled_first[:handlers]) if handlers else line("No handlers.", "yellow")]
    parts += [*_more(len(overview.handlers) - handlers, "handler"), *problem_rows, Text()]
    parts += [_turns(overview, turns) if turns else line("No turns are running.", "dim")]
    return Group(*parts, *_more(running - turns, "turn"))


def _heading(overview: Overview) -> Text:
    relay = line(f"active relay: {overview.relay}", "green") if overview.relay else line("no active relay", "red")
    parts = [line("Turnpike", "bold"), line(f"{datetime.fromtimestamp(overview.now_ms / 1000):%H:%M:%S}", "dim"), relay]
    if overview.needing_input:
        parts.append(line(f"{counted(overview.needing_input, 'turn')} needing input", "magenta"))
    if overview.delivery_lag_ms > _LAG_WORTH_SHOWING_MS:
        parts.append(line(f"events are {duration(overview.delivery_lag_ms)} late", "yellow"))
    return Text("  ").join(parts)


def _pools(overview: Overview) -> Table:
    numbers = "HANDLERS", "SLOTS", "RUNNING", "QUEUED", "OLDEST"
    pools = table("POOL", *numbers, "LIMIT", numbers=numbers, ids=["POOL"])
    for pool in overview.pools or [PoolLoad(name="default")]:
        handlers = [handler for handler in overview.handlers if handler.pool == pool.name]
        slots = sum(handler.slots for handler in handlers if handler.agents and not handler.draining)
        pools.add_row(
            line(pool.name, "bold"),
            str(len(handlers)),
            str(slots),
            str(pool.running),
            line(pool.queued, "yellow" if pool.queued else ""),
            duration(pool.oldest_queued_ms) if pool.queued else "-",
            line("paused", "yellow") if pool.max_running == 0 else str(pool.max_running or "-"),
        )
    return pools


def _accounts(loads: list[AccountLoad]) -> Table:
    numbers = "RUNNING", "QUEUED", "HELD"
    accounts = table("ACCOUNT", *numbers, "LIMIT", "SPENT", numbers=numbers, ids=["ACCOUNT"])
    for account in loads:
        accounts.add_row(
            line(account.name, "bold") if account.name else line("(none)", "dim"),
            str(account.running),
            str(account.queued),
            line(account.held, "yellow" if account.held else ""),
            "-" if account.max_running is None else str(account.max_running),
            _spent(account),
        )
    return accounts


def _spent(account: AccountLoad) -> Text:
    spent, budget = account.spent_usd, account.budget_usd
    if spent is None or budget is None:
        return line("-")
    return line(f"${spent:,.2f} of ${budget:,.2f} this {account.per}", "red" if spent >= budget else "")


def _handlers(presences: list[Presence]) -> Table:
    handlers = table("HANDLER", "POOL", "RUNNING", "WARM", "TAKES", numbers=("RUNNING", "WARM"), ids=["HANDLER"])
    for handler in presences:
        takes = [
            line(f"{a} (failing)", "yellow") if a in handler.problems else line(a, "green") for a in handler.agents
        ]
        takes += [line(f"not {agent}", "red") for agent in handler.problems if agent not in handler.agents]
        handlers.add_row(
            line(handler.name, "bold"),
            line(handler.pool),
            f"{handler.running}/{handler.slots}",
            str(handler.warm),
            line("draining", "yellow") if handler.draining else Text(", ").join(takes),
        )
    return handlers


def _problems(presences: list[Presence]) -> list[Text]:
    """Each problem is cut to one row of the screen, since the layout counts rows."""
    found = problems(presences)
    rows = [line(problem, "yellow") for problem in found[:_PROBLEMS]] + _more(len(found) - _PROBLEMS, "problem")
    for row in rows:
        row.no_wrap, row.overflow = True, "ellipsis"
    return [*rows, line("`turnpike doctor` has each problem in full.", "dim")] if rows else []


def _turns(overview: Overview, count: int) -> Table:
    turns = table("SESSION", "AGENT", "HANDLER", "PHASE", "FOR", numbers=["FOR"], ids=("SESSION", "HANDLER"))
    for turn in overview.turns[:count]:
        session = line(turn.session_id[:200])
        turns.add_row(session, turn.agent, line(turn.handler), turn.phase, duration(overview.now_ms - turn.since_ms))
    return turns


def _more(count: int, noun: str) -> list[Text]:
    return [line(f"… and {counted(count, f'more {noun}')}", "dim")] if count > 0 else []
