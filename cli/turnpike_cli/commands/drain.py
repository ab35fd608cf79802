"""`turnpike drain`. It needs no engine or relay."""

import asyncio
import sys

import click

from turnpike_cli import completing
from turnpike_cli.messaging import announce
from turnpike_cli.options import SERVERS, json_option, with_settings
from turnpike_cli.servers import open_store
from turnpike_cli.terminal import err, line, out, print_json
from turnpike_cli.waiting import UNFINISHED, poll, wait_options
from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.queries import DrainRequest
from turnpike_core.contract.replies import DrainReply
from turnpike_core.queries import handlers
from turnpike_core.values.amounts import counted
from turnpike_core.values.text import quoted


@click.command()
@with_settings(SERVERS)
@click.argument("handler", shell_complete=completing.handlers)
@wait_options("the handler has left")
@json_option
def drain(configuration: Configuration, handler: str, wait: bool, timeout_ms: int | None, as_json: bool) -> None:
    """Have a handler take no more turns, finish or hand over those that it has, and exit.

    HANDLER is a name that `turnpike top` shows, or an id. Exits with 3 if it is still there after --timeout.
    """
    request, waits = DrainRequest.parse({"handler": handler}), wait or timeout_ms is not None

    async def run() -> DrainReply:
        async with open_store(configuration.settings) as store:
            asked = await handlers.drain(store, request.handler)
            await announce(configuration.settings, asked.effects, "The handler sees the request at its next heartbeat.")
            if not waits or asked.reply["left"]:
                return asked.reply

            async def again() -> DrainReply:
                # The name may pass to the process that replaces this one.
                return (await handlers.drain(store, asked.reply["id"])).reply

            err.print(line(_describe(asked.reply), "dim"), soft_wrap=True)
            return await poll(store, asked.reply, again, lambda reply: reply["left"], timeout_ms)

    reply = asyncio.run(run())
    is_overdue = waits and not reply["left"]
    if as_json:
        print_json(reply)
    elif is_overdue:
        err.print(line(f"It has not left yet, and has {counted(reply['running'], 'turn')}."), soft_wrap=True)
    else:
        out.print(line(_describe(reply)), soft_wrap=True)
    sys.exit(UNFINISHED if is_overdue else 0)


def _describe(reply: DrainReply) -> str:
    handler = f"Handler {quoted(reply['name'])} of pool {reply['pool']}"
    return (
        f"{handler} has left." if reply["left"] else f"{handler} is draining, with {counted(reply['running'], 'turn')}."
    )
