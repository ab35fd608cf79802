"""`turnpike inputs`. It needs no engine or relay."""

import asyncio
import time

import click

from turnpike_cli import completing, frames
from turnpike_cli.options import SERVERS, json_option, with_settings
from turnpike_cli.servers import agent_of_session, open_inputs, open_store
from turnpike_cli.terminal import line, note, out, print_json
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.replies import ListedInput
from turnpike_core.values.amounts import duration


@click.command()
@with_settings(SERVERS)
@click.argument("session", required=False, shell_complete=completing.sessions)
@click.option("--agent", type=click.Choice(list(AGENTS)), help="Only this agent's inputs.")
@json_option
def inputs(configuration: Configuration, session: str | None, agent: str | None, as_json: bool) -> None:
    """Show the approvals, questions and plans that wait for a person: agent by agent, oldest first.

    With --json, each is a line.
    """

    async def show() -> int:
        count = 0
        async with open_store(configuration.settings) as store:
            chosen = agent if session is None else await agent_of_session(store, session, agent)
            for name in [chosen] if chosen else AGENTS:
                async for found in open_inputs(store, name, session):
                    if as_json:
                        print_json({"agent": name, **found})
                    else:
                        _show(name, found, is_first=not count)
                    count += 1
        return count

    if not asyncio.run(show()) and not as_json:
        note("Nothing waits for an answer.")


def _show(agent: str, found: ListedInput, *, is_first: bool) -> None:
    now = time.time() * 1000
    times = f"asked {duration(now - found['since_ms'])} ago · denied in {duration(found['expires_at_ms'] - now)}"
    if not is_first:
        out.print()
    out.print(line(found["session_id"], "bold") + line(f" · {agent} · {times}", "dim"), soft_wrap=True)
    frames.show_input(found, to=out)
    frames.show_how_to_answer(found, to=out)
