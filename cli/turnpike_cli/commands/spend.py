"""`turnpike spend`. It needs no engine, relay or handler."""

import asyncio
import sys
from datetime import UTC, datetime, timedelta
from typing import get_args

import click

from turnpike_cli.options import SERVERS, json_option, with_settings
from turnpike_cli.servers import open_store
from turnpike_cli.terminal import line, note, print_json, print_table, say, table
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.queries import SpendKey, SpendQuery
from turnpike_core.contract.replies import SpendReply
from turnpike_core.queries.spend import read_spend
from turnpike_core.values.amounts import dollars

_DAY = click.DateTime(["%Y-%m-%d"])
_TOKENS = {
    "INPUT": "input_tokens",
    "OUTPUT": "output_tokens",
    "CACHE READ": "cache_read_tokens",
    "CACHE WRITE": "cache_write_tokens",
}


@click.command()
@with_settings(SERVERS)
@click.option("--since", type=_DAY, metavar="YYYY-MM-DD", help="The first day, in UTC.")
@click.option("--until", type=_DAY, metavar="YYYY-MM-DD", help="The last day, in UTC.")
@click.option("--account", help="Only this account; '' for the sessions that name none.")
@click.option(
    "--by",
    "keys",
    type=click.Choice(get_args(SpendKey)),
    multiple=True,
    default=["account"],
    show_default=True,
    help="Give a row for each of these. Repeatable.",
)
@json_option
def spend(
    configuration: Configuration,
    since: datetime | None,
    until: datetime | None,
    account: str | None,
    keys: tuple[SpendKey, ...],
    as_json: bool,
) -> None:
    """Show what was spent, in the last 400 days or between two of them.

    --json prints what turnpike::spend returns.
    """
    period = {"since_ms": since and _start_ms(since), "until_ms": until and _start_ms(until, days_later=1)}
    query = SpendQuery.parse(period | {"account": account, "group_by": list(dict.fromkeys(keys))})
    spent = asyncio.run(_read(configuration.settings, query))
    if as_json:
        print_json(spent)
    elif spent["rows"]:
        _show(spent, query.group_by)
    else:
        note("Nothing was spent.")


def _start_ms(day: datetime, days_later: int = 0) -> int:
    return max(0, int(day.replace(tzinfo=UTC).timestamp() + timedelta(days_later).total_seconds()) * 1000)


async def _read(settings: Settings, query: SpendQuery) -> SpendReply:
    async with open_store(settings) as store:
        return await read_spend(store, query, sys.maxsize)


def _show(spent: SpendReply, keys: list[SpendKey]) -> None:
    numbers = (*_TOKENS, "COST")
    listing = table(*(key.upper() for key in keys), *numbers, numbers=numbers, ids=("ACCOUNT", "POOL", "MODEL"))
    for row in spent["rows"]:
        names = (line(row[key] or "-") for key in keys)
        tokens = (f"{row['usage'][kind]:,}" for kind in _TOKENS.values())
        listing.add_row(*names, *tokens, "~" * row["estimated"] + dollars(row["cost_usd"]))
    print_table(listing)
    say(f"{dollars(spent['total_cost_usd'])} in all", "bold")
    if any(row["estimated"] for row in spent["rows"]):
        note("~ is at least in part an estimate from the live setting `prices`. A model with no price counts as $0.")
