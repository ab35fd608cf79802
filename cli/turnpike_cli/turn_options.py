"""What the commands that start turns have in common: the flags that become request fields, and the signals."""

import asyncio
import json
import signal
import sys

import click

from turnpike_cli.options import milliseconds
from turnpike_cli.terminal import note
from turnpike_core.agents import AGENTS
from turnpike_core.runtime.tasks import Shutdown
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted


def _fields(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> JsonObject:
    fields: JsonObject = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"{quoted(pair)} is not FIELD=VALUE")
        try:
            fields[name] = json.loads(text, parse_constant=str)  # NaN stays text, since JSON would send it as null.
        except ValueError:
            fields[name] = text
    return fields


def _permission_modes() -> list[str]:
    contracts = (entry.contract for entry in AGENTS.values() if entry.contract.permission_field == "permission_mode")
    return list(dict.fromkeys(mode for contract in contracts for mode in contract.permission_modes))


PERMISSION_CAVEATS = " ".join(filter(None, (entry.contract.permission_caveat for entry in AGENTS.values())))

permission_mode_option = click.option(
    "--permission-mode", type=click.Choice(_permission_modes()), help="What the agent may do unasked."
)
input_timeout_option = click.option(
    "--input-timeout",
    "input_timeout_ms",
    metavar="TIME",
    callback=milliseconds,
    help="Deny what nobody has answered after this long: 15m. [default: as configured]",
)
set_option = click.option(
    "--set", "more", metavar="FIELD=VALUE", multiple=True, callback=_fields, help="Any other field, as JSON or text."
)


def check_flags(agent: str, permission_mode: str | None, more: JsonObject) -> None:
    """Refuse, or remark on, the flags that this agent would ignore."""
    contract = AGENTS[agent].contract
    if own := more.keys() & {"session_id", "turn_id"}:
        raise click.UsageError(f"--set cannot give {min(own)}, which this command sets itself")
    # The relay ignores fields that it does not know, and a typing error would go unnoticed.
    if unknown := more.keys() - contract.request_model.model_fields.keys():
        raise click.UsageError(f"--set cannot give {agent}::run a field {quoted(min(unknown))}")
    if permission_mode and contract.permission_field != "permission_mode":
        note(f"--permission-mode does not limit {contract.title}; use --set {contract.permission_field}=...")
        if contract.permission_caveat:
            note(contract.permission_caveat)


def read_prompt(given: str) -> str:
    """A prompt of `-` is read from stdin."""
    prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace") if given == "-" else given
    if not prompt.strip():
        raise click.UsageError("the prompt is empty")
    return prompt


def on_signals() -> Shutdown:
    shutdown = Shutdown()
    shutdown.on_signals()
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, shutdown.ask)
    return shutdown
