"""`turnpike delete`. It goes over the bus, since the relay also removes the console's copies and the snapshots."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import click
from rich.prompt import Confirm

from turnpike_cli import completing
from turnpike_cli.caller import NOT_FOUND, START_DEV, CallFailed, ask, open_bus
from turnpike_cli.options import ENGINE, agent_option, json_option, with_settings
from turnpike_cli.running_dev import with_dev_engine
from turnpike_cli.servers import only_agent, unknown_session
from turnpike_cli.terminal import err, line, print_json, say
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.replies import DeleteReply, StatusReply
from turnpike_core.engine import EngineError, Link
from turnpike_core.errors import SessionBusy
from turnpike_core.values.text import quoted


@click.command()
@with_settings(ENGINE)
@completing.session_argument
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@agent_option
@json_option
def delete(configuration: Configuration, session: str, yes: bool, agent: str | None, as_json: bool) -> None:
    """Delete a session, with its conversation, events and workspace. On a terminal it asks first.

    Exits with 1 if nothing was deleted.
    """
    settings = with_dev_engine(configuration.settings)[0]
    agent = asyncio.run(_agent_of_idle_session(settings, session, agent))
    named = f"{agent} session {quoted(session)}"
    question = line(f"Delete {named} for good, with its conversation, events and workspace?")
    if yes or not sys.stdin.isatty() or Confirm.ask(question, console=err, default=False, case_sensitive=False):
        reply = asyncio.run(_delete(settings, agent, session))
    else:
        reply = DeleteReply(session_id=session, deleted=False)
    if as_json:
        print_json(reply)
    elif reply["deleted"]:
        say(f"Deleted {named}.")
    else:
        say("Nothing was deleted.", to=err)
    sys.exit(0 if reply["deleted"] else 1)


async def _agent_of_idle_session(settings: Settings, session_id: str, agent: str | None) -> str:
    served: dict[str, StatusReply] = {}
    async with _bus(settings) as link:
        for name in [agent] if agent else AGENTS:
            try:
                served[name] = await ask(link, f"{name}::status", {"session_id": session_id})
            except EngineError as error:
                if error.code != NOT_FOUND:
                    raise
    if not served:
        raise CallFailed(f"no relay serves {agent or 'any agent'}; start `turnpike relay`, or see `turnpike doctor`")
    if not (found := [name for name, status in served.items() if status["record"] or status.get("expired")]):
        raise unknown_session(session_id, agent)
    owner = only_agent(found, f"a session {quoted(session_id)}")
    if served[owner]["live"]:
        raise SessionBusy(f"session {quoted(session_id)} has a live turn; `turnpike stop` it first")
    return owner


async def _delete(settings: Settings, agent: str, session_id: str) -> DeleteReply:
    async with _bus(settings) as link:
        reply: DeleteReply = await ask(link, f"{agent}::sessions::delete", {"session_id": session_id})
        return reply


@asynccontextmanager
async def _bus(settings: Settings) -> AsyncIterator[Link]:
    async with open_bus(settings, START_DEV) as link:
        try:
            yield link
        except EngineError as error:
            raise CallFailed(error.message) from None
