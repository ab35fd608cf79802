"""Putting an input to the person at the keyboard."""

import re
from collections.abc import Awaitable, Callable

from turnpike_cli.terminal import line, out, say
from turnpike_core.contract.replies import ListedInput
from turnpike_core.queries.describing import Question, questions, tool_name
from turnpike_core.values.jsonio import JsonObject

Ask = Callable[[str], Awaitable[str]]

_YES = re.compile(r"y|yes", re.IGNORECASE)
_NO = re.compile(r"(?:n|no)(?:[\s,.:;]+(.*))?", re.IGNORECASE | re.DOTALL)


async def answer_to(asked: ListedInput, ask: Ask) -> JsonObject:
    """The fields of `respond` that the person chooses."""
    if asked["kind"] != "question":
        what = "this plan" if asked["kind"] == "plan" else tool_name(asked["function_id"])
        return await _decision(f"Allow {what}? [y, n or n REASON]", ask)
    answers = {}
    for question in questions(asked):
        _show_question(question)
        labels = [label for label, _ in question.options]
        text = await ask(f"Answer [{'NUMBER, ' if labels else ''}TEXT or /no REASON]:")
        if text.startswith("/") and (denial := _denial(text[1:])):
            return denial
        answers[question.text] = _chosen(text, labels)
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


def _show_question(question: Question) -> None:
    out.print(line(question.text, "bold"), soft_wrap=True)
    for number, (label, description) in enumerate(question.options, 1):
        out.print(line(f"  {number}. {label}") + line(f"  {description}".rstrip(), "dim"), soft_wrap=True)


def _chosen(text: str, labels: list[str]) -> str:
    """The labels of the options whose numbers are the whole text, or else the text."""
    by_number = {str(number): label for number, label in enumerate(labels, 1)}
    numbers = text.replace(",", " ").split()
    return ", ".join(by_number[number] for number in numbers) if numbers and by_number.keys() >= {*numbers} else text
