"""`turnpike respond`. It needs no engine or relay."""

import asyncio
import sys
from contextlib import suppress

import click

from turnpike_cli import completing
from turnpike_cli.messaging import announce
from turnpike_cli.options import SERVERS, json_option, with_settings
from turnpike_cli.servers import open_inputs, open_store
from turnpike_cli.terminal import err, print_json, say
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.queries import RespondRequest
from turnpike_core.contract.replies import ListedInput
from turnpike_core.errors import UnknownInput, WrongAnswer
from turnpike_core.queries import inputs as queries
from turnpike_core.store import Store
from turnpike_core.store.inputs import Response
from turnpike_core.values.amounts import counted
from turnpike_core.values.text import quoted

_DONE = {"allow": "allowed", "deny": "denied"}


@click.command()
@with_settings(SERVERS)
@click.argument("input_id", metavar="INPUT", shell_complete=completing.inputs)
@click.argument("decision", type=click.Choice(list(_DONE)))
@click.option("--reason", metavar="TEXT", help="Why. The agent is told the reason for a denial.")
@click.option("--answer", "answers", metavar="TEXT", multiple=True, help="One for each question, in their order.")
@json_option
def respond(
    configuration: Configuration,
    input_id: str,
    decision: str,
    reason: str | None,
    answers: tuple[str, ...],
    as_json: bool,
) -> None:
    """Answer an input that `turnpike inputs` shows, so that its turn goes on.

    Exits with 1 if it had been answered already, since the first answer stands.
    """
    if answers and decision == "deny":
        raise click.UsageError("a denial takes no --answer; give a --reason")
    request = RespondRequest.parse({"input_id": input_id, "decision": decision, "reason": reason})
    response = asyncio.run(_respond(configuration.settings, request, answers))
    if as_json:
        about = {"turn_id": response.turn_id, "accepted": response.accepted, "decision": response.decision}
        print_json({"input_id": input_id, **about})
    elif response.accepted:
        say(f"{'Answered' if answers else _DONE[decision].capitalize()}. Turn {quoted(response.turn_id)} goes on.")
    else:
        say(f"The input was {_DONE[response.decision]} already, and that answer stands.", to=err)
    sys.exit(0 if response.accepted else 1)


async def _respond(settings: Settings, request: RespondRequest, answers: tuple[str, ...]) -> Response:
    async with open_store(settings) as store:
        if request.decision == "allow" and (found := await _find(store, request.input_id)):
            request = RespondRequest.parse(request.values() | {"answers": _by_question(found, answers)})
        for agent in AGENTS:  # An input's id does not say whose it is.
            with suppress(UnknownInput):
                response = await queries.respond(store, agent, request)
                await announce(settings, response.effects, "The answer is stored, and the turn will find it.")
                return response
    raise UnknownInput(f"there is no input {quoted(request.input_id)}; `turnpike inputs` shows those that wait")


async def _find(store: Store, input_id: str) -> ListedInput | None:
    for agent in AGENTS:
        async for found in open_inputs(store, agent):
            if found["input_id"] == input_id:
                return found
    return None


def _by_question(found: ListedInput, answers: tuple[str, ...]) -> dict[str, str]:
    questions = found["questions"]
    if len(answers) == len(questions):
        return dict(zip(questions, answers, strict=True))
    if not questions:
        raise WrongAnswer("the input is not a question, so it takes no --answer")
    listed = ", ".join(map(quoted, questions))
    raise WrongAnswer(f"the input has {counted(len(questions), 'question')}; give one --answer for each: {listed}")
