"""The words in which the terminal and the web page tell people of tool calls and inputs."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from turnpike_core.agents import AGENTS
from turnpike_core.contract.replies import ListedInput
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text

# A tool call is shown with the first of these arguments that it has.
_SUMMARY_ARGUMENTS = ("command", "file_path", "notebook_path", "pattern", "url", "query", "description", "skill")
_ASKS = {"approval": "needs approval", "question": "asks", "plan": "has a plan to approve"}


class Question(NamedTuple):
    text: str
    options: list[tuple[str, str]]
    """Each one's label and description."""
    takes_several: bool


def questions(asked: ListedInput) -> Iterator[Question]:
    described = {as_text(found.get("question")): found for found in as_objects(asked["args"].get("questions"))}
    for text in asked["questions"]:
        about = described.get(text, {})
        options = [
            (as_text(each.get("label")), as_text(each.get("description"))) for each in as_objects(about.get("options"))
        ]
        yield Question(text, options, about.get("multiSelect") is True)


def tool_name(function_id: str) -> str:
    """An agent's built-in tools have its worker's name as a prefix, which tells the reader nothing."""
    worker, _, tool = function_id.partition("::")
    return tool if any(entry.contract.worker == worker for entry in AGENTS.values()) else function_id


def call_summary(args: object) -> str:
    named = as_object(args)
    paths = ", ".join(as_text(change.get("path")) for change in as_objects(named.get("changes")))
    summary = next((as_text(named[key]) for key in _SUMMARY_ARGUMENTS if as_text(named.get(key))), paths)
    return summary or json.dumps(args, ensure_ascii=False)


def result_text(frame: JsonObject) -> str:
    return "\n".join(as_text(block.get("text")) for block in as_objects(as_object(frame.get("result")).get("content")))


def what_waits(asked: Mapping[str, Any]) -> str:
    return f"{tool_name(as_text(asked.get('function_id')))} {_ASKS.get(as_text(asked.get('kind')), 'needs input')}"


def resolution(frame: JsonObject) -> str:
    if frame.get("by") == "turn":
        return "withdrawn"
    if frame.get("by") == "timeout":
        return "denied, as nobody answered in time"
    if answers := as_object(frame.get("answers")):
        return f"answered: {'; '.join(map(as_text, answers.values()))}"
    word, reason = "allowed" if frame.get("decision") == "allow" else "denied", as_text(frame.get("reason"))
    return f"{word}: {reason}" if reason else word
