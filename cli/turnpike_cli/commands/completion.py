"""`turnpike completion`."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {kind.name: kind for kind in (BashComplete, ZshComplete, FishComplete)}


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script with which a shell completes commands, flags and ids.

    \b
    bash, in ~/.bashrc:  eval "$(turnpike completion bash)"
    zsh, in ~/.zshrc:    eval "$(turnpike completion zsh)"
    fish, once:          turnpike completion fish >~/.config/fish/completions/turnpike.fish
    """
    click.echo(_SHELLS[shell](context.find_root().command, {}, "turnpike", "_TURNPIKE_COMPLETE").source(), nl=False)
