"""`turnpike fork` and `rewind`. They need no engine, relay or handler."""

import asyncio
import uuid
from contextlib import suppress

import click

from turnpike_cli import completing
from turnpike_cli.messaging import BrokerUnavailable, open_broker
from turnpike_cli.options import SERVERS, agent_option, json_option, with_settings
from turnpike_cli.servers import agent_of_session, open_store
from turnpike_cli.terminal import note, print_json, say
from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.queries import ForkRequest, RewindRequest
from turnpike_core.store.keys import session_key
from turnpike_core.store.unmirrored import Change
from turnpike_core.values.text import quoted


@click.command()
@with_settings(SERVERS)
@completing.session_argument
@click.argument("new_session", required=False)
@click.option(
    "--after",
    metavar="TURN",
    shell_complete=completing.turns,
    help="The last turn that the fork has; by default the last not undone.",
)
@agent_option
@json_option
def fork(
    configuration: Configuration,
    session: str,
    new_session: str | None,
    after: str | None,
    agent: str | None,
    as_json: bool,
) -> None:
    """Start a new session with the conversation and the files that a session had after one of its turns."""
    request = ForkRequest.parse({"session_id": session, "after_turn_id": after})
    fork_id = str(uuid.uuid4()) if new_session is None else new_session

    async def run() -> bool:
        async with open_store(configuration.settings) as store:
            found = await agent_of_session(store, session, agent)
            files = await store.history.fork(found, session, fork_id, request.after_turn_id)
            await store.unmirrored.add(found, Change(fork_id))
            return files

    _report(f"Forked session {quoted(session)} as {quoted(fork_id)}.", fork_id, asyncio.run(run()), as_json)


@click.command()
@with_settings(SERVERS)
@completing.session_argument
@click.option(
    "--after",
    metavar="TURN",
    shell_complete=completing.turns,
    required=True,
    help="The last turn that the session keeps.",
)
@agent_option
@json_option
def rewind(configuration: Configuration, session: str, after: str, agent: str | None, as_json: bool) -> None:
    """Take a session's conversation and files back to how one of its turns left them."""
    request = RewindRequest.parse({"session_id": session, "after_turn_id": after})

    async def run() -> bool:
        async with open_store(configuration.settings) as store:
            found = await agent_of_session(store, session, agent)
            files = await store.history.rewind(found, session, request.after_turn_id)
            await store.unmirrored.add(found, Change(session))
        with suppress(BrokerUnavailable):  # Without the news, handlers drop their copies when they next look.
            async with open_broker(configuration.settings, seconds=1) as broker:
                await broker.announce_removal(session_key(found, session))
        return files

    _report(f"Rewound session {quoted(session)} to turn {quoted(after)}.", session, asyncio.run(run()), as_json)


def _report(done: str, session_id: str, files: bool, as_json: bool) -> None:
    if as_json:
        print_json({"session_id": session_id, "files": files})
        return
    say(done)
    if not files:
        note("It works in a cwd, whose files are as they were.")
