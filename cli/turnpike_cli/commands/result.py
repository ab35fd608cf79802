"""`turnpike result`. It needs no engine or relay."""

import asyncio
import sys

import click

from turnpike_cli import frames
from turnpike_cli.commands.sessions import why_held_up
from turnpike_cli.options import SERVERS, json_option, with_settings
from turnpike_cli.servers import only_agent, open_store
from turnpike_cli.terminal import err, line, note, out, print_json
from turnpike_cli.waiting import UNFINISHED, poll, wait_options
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.queries import ResultQuery
from turnpike_core.contract.replies import ResultReply
from turnpike_core.errors import UnknownTurn
from turnpike_core.queries.turns import result_reply
from turnpike_core.store import Store
from turnpike_core.store.keys import turn_key
from turnpike_core.values.amounts import dollars
from turnpike_core.values.text import quoted


@click.command()
@with_settings(SERVERS)
@click.argument("turn")
@wait_options("the turn has settled")
@click.option(
    "--agent", type=click.Choice(list(AGENTS)), help="The turn's agent; needed only if several have such a turn."
)
@json_option
def result(
    configuration: Configuration, turn: str, wait: bool, timeout_ms: int | None, agent: str | None, as_json: bool
) -> None:
    """Print a turn's answer, and how it ended. Ctrl-C ends only the waiting, and not the turn.

    Exits with 1 if the turn failed, was stopped or failed its check, and with 3 if it has not settled.
    """
    turn_id = ResultQuery.parse({"turn_id": turn}).turn_id

    async def find() -> tuple[str, ResultReply]:
        async with open_store(configuration.settings) as store:
            owner, told = await _agent_of_turn(store, turn_id, agent), ""

            async def read() -> ResultReply:
                nonlocal told
                found = await _read(store, owner, turn_id)
                if not found["outcome"] and told != (state := await _state(store, owner, found)):
                    err.print(line(told := state, "dim"), soft_wrap=True)
                return found

            found = await read()
            if wait or timeout_ms is not None:
                found = await poll(store, found, read, lambda latest: latest["outcome"] is not None, timeout_ms)
            return owner, found

    owner, found = asyncio.run(find())
    if as_json:
        print_json({"agent": owner, **found})
    if (outcome := found["outcome"]) is None:
        note("It has not settled." if wait or timeout_ms is not None else "It has not settled; --wait waits for that.")
        sys.exit(UNFINISHED)
    if as_json:
        frames.show_warnings(outcome, to=err)
    else:
        if outcome["result"] and not outcome["is_error"]:
            frames.show_words(outcome["result"], to=out)
        frames.show_end(outcome, _facts(found), to=err)
    sys.exit(0 if frames.has_succeeded(outcome) else 1)


async def _agent_of_turn(store: Store, turn_id: str, agent: str | None) -> str:
    found = [name for name in ([agent] if agent else AGENTS) if await store.turns.read(turn_key(name, turn_id))]
    if not found:
        raise _unknown(turn_id)
    return only_agent(found, f"a turn {quoted(turn_id)}")


async def _read(store: Store, agent: str, turn_id: str) -> ResultReply:
    if (view := await store.turns.read(turn_key(agent, turn_id))) is None:
        raise _unknown(turn_id)
    return result_reply(AGENTS[agent].contract, view)


def _unknown(turn_id: str) -> UnknownTurn:
    return UnknownTurn(
        f"there is no turn {quoted(turn_id)}: it was never admitted, or has expired or been deleted; "
        "`turnpike turns SESSION` lists a session's turns"
    )


async def _state(store: Store, agent: str, turn: ResultReply) -> str:
    state = {
        "waiting": "waits behind its session's live turn",
        "queued": f"is queued in pool {turn['pool']}",
        "needs_input": "waits for a person",
    }.get(turn["state"], f"is running on handler {turn['handler']}")
    why = await why_held_up(store, agent, turn["session_id"], turn)
    return f"The turn {state}: {why}." if why else f"The turn {state}."


def _facts(turn: ResultReply) -> list[str]:
    facts = [f"session {quoted(turn['session_id'])}"]
    if turn["handler"]:
        facts.append(f"handler {turn['handler']}")
    if turn["cost_usd"]:
        facts.append(dollars(turn["cost_usd"]))
    return facts
