"""`turnpike run`."""

import asyncio
import base64
import os
import shlex
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

import click

from turnpike_cli import completing, frames, keyboard
from turnpike_cli.caller import START_DEV, open_bus
from turnpike_cli.conversation import Conversation
from turnpike_cli.display import Display
from turnpike_cli.main import INTERRUPTED
from turnpike_cli.options import ENGINE, json_option, with_settings
from turnpike_cli.running_dev import RunningDev, with_dev_engine
from turnpike_cli.terminal import err, note, print_json, say
from turnpike_cli.turn_call import TurnCall, Withdrawn
from turnpike_cli.turn_options import (
    PERMISSION_CAVEATS,
    check_flags,
    input_timeout_option,
    on_signals,
    permission_mode_option,
    read_prompt,
    set_option,
)
from turnpike_core.agents import AGENTS, DEFAULT_AGENT
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.attachments import Attachment
from turnpike_core.contract.inputs import OnInput
from turnpike_core.contract.names import meant, spelled
from turnpike_core.contract.requests import RunRequest
from turnpike_core.engine import EngineError, Link
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object
from turnpike_core.values.text import quoted

_CONFIGURATION_SECONDS = 5


def _files(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> list[JsonObject] | None:
    files = []
    for name in names:
        path, equals, source = name.partition("=")
        if not equals or Path(name).is_file():
            local = Path(source := name)
            named = os.fsencode(local.name if local.is_absolute() or ".." in local.parts else local.as_posix())
        else:
            named = meant(path)
        files.append({"path": spelled(named), "base64": base64.b64encode(_read(source)).decode()})
    return files or None


def _images(context: click.Context, parameter: click.Parameter, names: tuple[str, ...]) -> list[str] | None:
    urls = []
    for name in names:
        try:
            urls.append(Attachment.of_bytes(_read(name), name, "image").data_url)
        except ValueError as error:
            raise click.BadParameter(f"{quoted(name)}: {error}") from None
    return urls or None


def _read(name: str) -> bytes:
    try:
        return Path(name).read_bytes()
    except OSError as error:
        raise click.BadParameter(f"{quoted(name)}: {error.strerror}") from None


@click.command(epilog=PERMISSION_CAVEATS)
@with_settings(ENGINE)
@click.argument("prompt")
@click.option(
    "-s",
    "--session",
    metavar="ID",
    shell_complete=completing.sessions,
    help="Continue this session, or begin it under this id.",
)
@click.option("--agent", type=click.Choice(list(AGENTS)), default=DEFAULT_AGENT, show_default=True)
@click.option("--model", metavar="MODEL", help="The model to use.")
@click.option("--cwd", metavar="DIR", help="Work in this directory of the handler's.")
@click.option("--workspace", is_flag=True, help="Work in a new, empty workspace, also under `turnpike dev`.")
@click.option("--repo", metavar="URL", help="Work in a workspace that starts from this git repository.")
@click.option("--ref", metavar="REF", help="The branch, tag or commit of --repo.")
@click.option(
    "--file", "files", metavar="[PATH=]FILE", multiple=True, callback=_files, help="Copy a file into the workspace."
)
@click.option("--image", "images", metavar="FILE", multiple=True, callback=_images, help="Attach an image.")
@click.option("--pool", metavar="POOL", shell_complete=completing.pools, help="The pool of handlers to run in.")
@click.option("--account", metavar="NAME", help="Whose money the session spends. Its first turn fixes this.")
@permission_mode_option
@click.option(
    "--on-busy",
    type=click.Choice(get_args(RunRequest.model_fields["on_busy"].annotation)),
    help="What to do if the session has a live turn. [default: reject]",
)
@click.option(
    "--on-input",
    type=click.Choice(get_args(OnInput)),
    help="What to do with a call that needs a person. [default: as configured, or else wait on a terminal]",
)
@input_timeout_option
@click.option("--check", metavar="CMD", help="Run this command after the turn. It must exit with 0.")
@set_option
@click.option("-d", "--detach", is_flag=True, help="Print the turn's id once it is admitted, and leave it to run.")
@json_option
def run(
    configuration: Configuration,
    prompt: str,
    session: str | None,
    agent: str,
    workspace: bool,
    repo: str | None,
    ref: str | None,
    more: JsonObject,
    detach: bool,
    as_json: bool,
    **fields: Any,
) -> None:
    """Run one turn, and show it as it happens. Ctrl-C stops the turn.

    It calls <agent>::run over the bus, as any caller would. A PROMPT of - is read from stdin. Under
    `turnpike dev` a new session works in the current directory.

    On a terminal it asks you about each call that needs a person, and a line that you type steers the turn.

    The agent's words go to stdout and all else to stderr; with --json, stdout has only the reply. Exits with 1 if the
    turn or its --check fails.
    """
    if ref and not repo:
        raise click.UsageError("--ref needs --repo")
    if fields["cwd"] and (workspace or repo):
        raise click.UsageError("give --cwd or a workspace, not both")
    check_flags(agent, fields["permission_mode"], more)
    prompt = read_prompt(prompt)

    settings, dev = with_dev_engine(configuration.settings)
    if dev and fields["cwd"]:  # Dev's handlers are on this machine, but have other working directories.
        fields["cwd"] = str(Path(fields["cwd"]).absolute())
    fields |= {"prompt": prompt, "workspace": repo and {"repo": repo, "ref": ref}}
    request = {name: value for name, value in fields.items() if value is not None} | more
    here = dev is not None and not (dev.sandboxed or workspace or request.keys() & {"cwd", "workspace", "files"})
    sys.exit(asyncio.run(_run(settings, dev, agent, session, request, here=here, detach=detach, as_json=as_json)))


async def _run(
    settings: Settings,
    dev: RunningDev | None,
    agent: str,
    session: str | None,
    request: JsonObject,
    *,
    here: bool,
    detach: bool,
    as_json: bool,
) -> int:
    async with open_bus(settings, START_DEV) as link:
        turn = TurnCall(link, agent, session or f"run-{uuid.uuid4().hex[:12]}")
        await turn.prepare(may_wait=request.get("on_busy") not in (None, "reject"))
        if here and turn.record is None:
            request["cwd"] = str(Path.cwd())
        if dev and dev.scripted:
            note("The model is scripted, as `turnpike dev --scripted` asked.")
        if detach:
            _report_start(await turn.start(request), agent, as_json=as_json)
            return 0
        contract, shutdown = AGENTS[agent].contract, on_signals()
        try:
            with Display(agent, silent=as_json) as display, ExitStack() as stack:
                if display.animated:
                    request = contract.with_drafts(request)
                keys, offers_to_wait = None, False
                if display.animated and keyboard.is_at_hand():
                    keys = stack.enter_context(keyboard.Keyboard(display))
                    display.hint = "type to steer" if contract.can_steer else ""
                    offers_to_wait = await _may_offer_to_wait(link, agent, request, (dev or settings).prefix)
                conversation = Conversation(link, turn, display, keys, shutdown)
                reply = await conversation.run(request, offers_to_wait=offers_to_wait)
        except Withdrawn:
            note("Stopped before the turn was admitted; nothing ran.")
            return INTERRUPTED
    if reply is None:
        note(f"Left without waiting; `turnpike status {shlex.quote(turn.session_id)}` says if the turn has stopped.")
        return INTERRUPTED
    if as_json:
        print_json(reply)
        frames.show_warnings(reply, to=err)
    else:
        display.end(reply, conversation.turn.cost_before)
        if not session:
            which = "" if agent == DEFAULT_AGENT else f" --agent {agent}"
            note(f'Continue with: turnpike run{which} -s {turn.session_id} "..."')
    if reply["stop_reason"] == "aborted" and shutdown.asked.is_set():
        return INTERRUPTED
    if not frames.has_succeeded(reply):
        return 1
    if request.get("check") and "check" not in reply:
        say("The check did not run after this turn, which began as a message or came to an earlier release.", to=err)
        return 1
    return 0


def _report_start(reply: JsonObject, agent: str, *, as_json: bool) -> None:
    if as_json:
        print_json(reply)
        return
    say(reply["turn_id"])
    which = "" if agent == DEFAULT_AGENT else f" --agent {agent}"
    note(f"Follow it with: turnpike tail -f{which} {shlex.quote(reply['session_id'])}")
    note(f"Wait for it with: turnpike result --wait {reply['turn_id']}")


async def _may_offer_to_wait(link: Link, agent: str, request: JsonObject, config_id: str) -> bool:
    """Whether neither the user nor the operator has chosen `on_input`, so that a person at the keyboard decides it."""
    if "on_input" in request or not AGENTS[agent].can_be_gated:
        return False
    try:
        stored = await link.call("configuration::get", {"id": config_id}, seconds=_CONFIGURATION_SECONDS)
    except (EngineError, TimeoutError):  # Not every engine has the function, and not every token may call it.
        return True
    return as_object(as_object(stored).get("value")).get("on_input") is None
