"""Putting an input to the person at the keyboard."""

import re
from collections.abc import Awaitable, Callable

from turnpike_cli.terminal import line, out, say
from turnpike_core.contract.replies import ListedInput
from turnpike_core.queries.describing import tool_name
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text

Ask = Callable[[str], Awaitable[str]]

_YES = re.compile(r"y|yes", re.IGNORECASE)
_NO = re.compile(r"(?:n|no)(?:[\s,.:;]+(.*))?", re.IGNORECASE | re.DOTALL)


async def answer_to(asked: ListedInput, ask: Ask) -> JsonObject:
    """The fields of `respond` that the person chooses."""
    if asked["kind"] != "question":
        what = "this plan" if asked["kind"] == "plan" else tool_name(asked["function_id"])
        return await _decision(f"Allow {what}? [y, n or n REASON]", ask)
    described = {as_text(found.get("question")): found for found in as_objects(asked["args"].get("questions"))}
    answers = {}
    for question in asked["questions"]:
        labels = _show_question(question, as_object(described.get(question)))
        text = await ask(f"Answer [{'NUMBER, ' if labels else ''}TEXT or /no REASON]:")
        if text.startswith("/") and (denial := _denial(text[1:])):
            return denial
        answers[question] = _chosen(text, labels)
    return {"decision": "allow", "answers": answers}


async def _decision(prompt: str, ask: Ask) -> JsonObject:
    """Only a bare yes allows, since "yes, but ..." would run the call as it stands."""
    while not _YES.fullmatch(text := await ask(prompt)):
        if denial := _denial(text):
            return denial
        say("Type y to allow it, or n to deny it. The agent is told any words after the n.", "dim")
    return {"decision": "allow"}


def _denial(text: str) -> JsonObject | None:
    found = _NO.fullmatch(text)
    return found and {"decision": "deny", "reason": found[1] or None}


def _show_question(question: str, described: JsonObject) -> list[str]:
    """Returns the labels of the question's options."""
    options = as_objects(described.get("options"))
    out.print(line(question, "bold"), soft_wrap=True)
    for number, option in enumerate(options, 1):
        about = line(f"  {as_text(option.get('description'))}".rstrip(), "dim")
        out.print(line(f"  {number}. {as_text(option.get('label'))}") + about, soft_wrap=True)
    return [as_text(option.get("label")) for option in options]


def _chosen(text: str, labels: list[str]) -> str:
    """The labels of the options whose numbers are the whole text, or else the text."""
    by_number = {str(number): label for number, label in enumerate(labels, 1)}
    numbers = text.replace(",", " ").split()
    return ", ".join(by_number[number] for number in numbers) if numbers and by_number.keys() >= {*numbers} else text
