"""The approvals, questions and plans that wait for a person, and answering them."""

import sys
from dataclasses import dataclass

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from turnpike_core.agents import AGENTS
from turnpike_core.contract.queries import InputsQuery, RespondRequest
from turnpike_core.contract.replies import ListedInput
from turnpike_core.errors import TurnpikeError, WrongAnswer
from turnpike_core.queries.inputs import list_inputs, respond
from turnpike_core.values import jsonio
from turnpike_web.rendering import address, done, render
from turnpike_web.site import Fields, Site, form_items

_OF_AN_AGENT = 50


class AnsweredAlready(TurnpikeError):
    code = "answered_already"


class _Query(Fields, frozen=True):
    after: str | None = Field(None, pattern=r"^[0-9]{1,16}$")


@dataclass(frozen=True)
class _Waiting:
    agent: str
    asked: ListedInput


async def show(site: Site, request: Request) -> Response:
    """A cursor is a moment in microseconds, so one serves all agents. The page ends where the first of theirs does."""
    after = _Query.of_query(request).after
    query = InputsQuery.parse({"cursor": after, "limit": _OF_AN_AGENT})
    pages = {agent: await list_inputs(site.store, agent, query, sys.maxsize) for agent in AGENTS}
    end = min((int(page["next_cursor"]) for page in pages.values() if page["next_cursor"]), default=None)
    found = [_Waiting(agent, asked) for agent, page in pages.items() for asked in page["inputs"]]
    shown = [each for each in found if end is None or each.asked["since_ms"] <= end // 1000]
    shown.sort(key=lambda each: each.asked["since_ms"])
    return render(request, "inbox.html", inputs=shown, after=after, later=end and address("/inbox", after=end))


async def answer(site: Site, request: Request) -> Response:
    items = await form_items(request)
    form = dict(items)
    fields = {"input_id": request.path_params["input"], "decision": form.get("decision"), "reason": form.get("reason")}
    asked = RespondRequest.parse(fields | {"answers": _answers(items) if form.get("decision") == "allow" else None})
    response = await respond(site.store, request.path_params["agent"], asked)
    await site.broker.announce(response.effects)
    if not response.accepted:
        stands = "allowed" if response.decision == "allow" else "denied"
        raise AnsweredAlready(f"this was {stands} already, and the first answer stands")
    return done()


def _answers(items: list[tuple[str, str]]) -> dict[str, str]:
    """In the form each `question` is followed by the options that are ticked, and by the person's own `words`.

    A browser changes line breaks and cannot be sent every character, so questions and options travel as JSON.
    """
    answers: dict[str, list[str]] = {}
    chosen, takes_words = list[str](), True
    for name, value in items:
        if name == "question":
            chosen = answers.setdefault(_decoded(value), [])
            takes_words = True
        elif name.startswith(("one-", "any-")) and value:
            chosen.append(_decoded(value))
            takes_words = name.startswith("any-")
        elif name == "words" and takes_words and value.strip():
            chosen.append(value.strip())
    if not all(answers.values()):
        raise WrongAnswer("each question needs an answer: choose one, or write your own")
    return {question: ", ".join(chosen) for question, chosen in answers.items()}


def _decoded(value: str) -> str:
    try:
        return str(jsonio.loads(value))
    except ValueError:
        raise WrongAnswer("the form is damaged; reload the page") from None
