"""The `turnpike` command. A subcommand is imported only when it is run, which keeps the services small."""

import atexit
import gc
import importlib
import sys
from typing import Any

import click
from click.shell_completion import CompletionItem

from turnpike_cli.importing import lean_imports
from turnpike_core.errors import ConfigError, TurnpikeError
from turnpike_core.values.text import printable

# Each command's name maps to its "module:attribute" under `turnpike_cli.commands`.
COMMANDS = {
    "demo": "demo:demo",
    "dev": "dev:dev",
    "run": "run:run",
    "batch": "batch:batch",
    "relay": "services:relay",
    "handler": "services:handler",
    "web": "web:web",
    "sessions": "sessions:sessions",
    "status": "sessions:status",
    "tail": "tail:tail",
    "result": "result:result",
    "stop": "control:stop",
    "inputs": "inputs:inputs",
    "respond": "respond:respond",
    "turns": "turns:turns",
    "fork": "history:fork",
    "rewind": "history:rewind",
    "diff": "workspace:diff",
    "workspace": "workspace:workspace",
    "delete": "delete:delete",
    "top": "top:top",
    "spend": "spend:spend",
    "doctor": "doctor:doctor",
    "pause": "control:pause",
    "resume": "control:resume",
    "drain": "drain:drain",
    "freeze": "control:freeze",
    "thaw": "control:thaw",
    "rotate-epochs": "control:rotate_epochs",
    "import": "migrate:import_",
    "export": "migrate:export",
    "completion": "completion:completion",
}

# The summaries are written out here, so that `--help` imports no command.
SUMMARIES = {
    "Try it": {
        "demo": "Watch a session move between handlers. Needs no key.",
        "dev": "Run all of Turnpike on this machine.",
        "run": "Run one turn, and show it as it happens.",
        "batch": "Run a turn for each row of a file, and collect the patches.",
    },
    "Services": {
        "relay": "Join the iii engine and forward its calls to the handlers.",
        "handler": "Run agents' turns on this machine.",
        "web": "Serve the web page.",
    },
    "Sessions": {
        "sessions": "List sessions.",
        "status": "Show a session and its live turn.",
        "tail": "Print a session's events, or follow them.",
        "result": "Print a turn's answer, or wait for it.",
        "stop": "Stop a session's turns, or one of them.",
        "inputs": "Show the approvals and questions that wait for a person.",
        "respond": "Answer one of them.",
        "turns": "List a session's turns.",
        "fork": "Start a new session from one of a session's turns.",
        "rewind": "Take a session back to one of its turns.",
        "diff": "Print what has changed in a session's files, as a patch.",
        "workspace": "Get a session's files out.",
        "delete": "Delete a session.",
        "import": "Bring in the sessions of a stock worker.",
        "export": "Hand sessions back to a stock worker.",
    },
    "The fleet": {
        "top": "Show pools, handlers and running turns, live.",
        "spend": "Show what was spent, by account, day or model.",
        "doctor": "Check the deployment, and say how to mend each fault.",
        "pause": "Let a pool start no more turns.",
        "resume": "Let a paused pool start turns again.",
        "drain": "Have a handler finish or hand over its turns, and exit.",
        "freeze": "Keep every blob in place, for a backup.",
        "thaw": "Let unused blobs be deleted again.",
        "rotate-epochs": "Mark every feed as rolled back, after restoring Redis.",
    },
    "Your shell": {
        "completion": "Print the script that completes commands and ids.",
    },
}

INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module, _, attribute = COMMANDS[cmd_name].partition(":")
        with lean_imports():
            command: click.Command = getattr(importlib.import_module(f"turnpike_cli.commands.{module}"), attribute)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, summaries in SUMMARIES.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Click's own would import every command for its summary."""
        summaries = (item for section in SUMMARIES.values() for item in section.items())
        commands = [CompletionItem(name, help=summary) for name, summary in summaries if name.startswith(incomplete)]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def main(self, *arguments: Any, **options: Any) -> Any:
        # With the default thresholds, collecting garbage takes a tenth of a busy service's time.
        gc.set_threshold(20_000, 10, 10)
        atexit.register(gc.freeze)  # On a busy machine, the collection at exit would run past a service's drain time.
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except TurnpikeError as error:
            click.echo(f"turnpike: {printable(str(error))}", err=True)
            sys.exit(2 if isinstance(error, ConfigError) else 1)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)


@click.group(
    cls=_Commands,
    name="turnpike",
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="New here? Start with `turnpike demo`.",
)
@click.version_option(package_name="iii-turnpike")
def main() -> None:
    """Coding agents' turns for the iii bus, on any number of machines."""
    from turnpike_core.runtime.cancellation import keep_cancellations  # asyncio would double the time of `--help`.

    keep_cancellations()
