"""The `turnpike` command. Each subcommand is imported only when it is run, so a service carries no other's weight."""

import importlib
import sys
from typing import Any

import click

from turnpike_core.errors import ConfigError, TurnpikeError
from turnpike_core.text import printable

# name: "module:attribute" under `turnpike_cli.commands`
COMMANDS = {
    "relay": "services:relay",
    "handler": "services:handler",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, attribute = COMMANDS[cmd_name].partition(":")
        command: click.Command = getattr(importlib.import_module(f"turnpike_cli.commands.{module}"), attribute)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TurnpikeError as error:
            click.echo(f"turnpike: {printable(str(error))}", err=True)
            sys.exit(2 if isinstance(error, ConfigError) else 1)


@click.group(cls=_Commands, name="turnpike", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="iii-turnpike")
def main() -> None:
    """Claude Code and Codex turns for the iii bus, on any number of machines."""
