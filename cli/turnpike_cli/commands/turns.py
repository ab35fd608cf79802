"""`turnpike turns`. It needs no engine, relay or handler."""

import asyncio
import sys
import time

import click

from turnpike_cli import completing
from turnpike_cli.options import SERVERS, agent_option, json_option, with_settings
from turnpike_cli.servers import agent_of_session, open_store
from turnpike_cli.terminal import line, note, print_json, print_table, table
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.queries import TurnsQuery
from turnpike_core.contract.replies import ListedTurn
from turnpike_core.queries.turns import list_turns
from turnpike_core.values.amounts import dollars, duration

_PROMPT_CHARACTERS = 60


@click.command()
@with_settings(SERVERS)
@completing.session_argument
@agent_option
@json_option
def turns(configuration: Configuration, session: str, agent: str | None, as_json: bool) -> None:
    """List a session's turns, oldest first. With --json, each is a line with its whole prompt and outcome."""
    listed = asyncio.run(_turns(configuration.settings, session, agent))
    if as_json:
        for turn in listed:
            print_json(turn)
    elif not listed:
        note("The session has no turns on record.")
    else:
        columns = "TURN", "ENDING", "COST", "AGO", "POINT", "PROMPT"
        listing = table(*columns, numbers=("COST", "AGO"), ids=("TURN", "PROMPT"))
        for turn in listed:
            listing.add_row(*map(line, _row(turn)))
        print_table(listing)


async def _turns(settings: Settings, session_id: str, agent: str | None) -> list[ListedTurn]:
    async with open_store(settings) as store:
        contract = AGENTS[await agent_of_session(store, session_id, agent)].contract
        listed: list[ListedTurn] = []
        cursor: str | None = "0"
        while cursor:
            query = TurnsQuery.parse({"session_id": session_id, "cursor": cursor})
            page = await list_turns(store, contract, query, sys.maxsize)
            listed, cursor = listed + page["turns"], page["next_cursor"]
        return listed


def _row(turn: ListedTurn) -> tuple[str, ...]:
    outcome, prompt = turn["outcome"], " ".join((turn["prompt"] or "")[:1000].split())
    ending = outcome.get("error_code", outcome["stop_reason"]) if outcome else turn["state"]
    return (
        turn["turn_id"],
        f"{ending}, rewound" if turn.get("rewound") else ending,
        "-" if turn["cost_usd"] is None else dollars(turn["cost_usd"]),
        duration(time.time() * 1000 - turn["admitted_at_ms"]),
        "yes" if turn["restorable"] else "no",
        prompt if len(prompt) <= _PROMPT_CHARACTERS else f"{prompt[: _PROMPT_CHARACTERS - 1]}…",
    )
