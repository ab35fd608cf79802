"""A feed's frames as the steps of a turn that a person reads."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from turnpike_core.contract.inputs import NOT_RUN_YET
from turnpike_core.queries.describing import call_summary, resolution, result_text, tool_name, what_waits
from turnpike_core.store.keys import digest
from turnpike_core.values.amounts import duration
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text

Kind = Literal["words", "thinking", "call", "output", "failure", "asked", "answered", "steering", "unreadable"]

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class Step:
    kind: Kind
    text: str = ""
    title: str = ""
    summary: str = ""
    id: str = ""
    """For a step whose frame can be repeated, as a steering message's is after a hand-over."""


def steps_of(frame: JsonObject) -> Iterator[Step]:
    """A frame of any other type, such as a piece of a message that follows whole, has none."""
    tool = tool_name(as_text(frame.get("function_id")))
    match frame.get("type"):
        case "message_complete":
            for block in as_objects(as_object(frame.get("message")).get("content")):
                if (text := as_text(block.get("text"))).strip():
                    yield Step("thinking" if block.get("type") == "thinking" else "words", _plain(text))
        case "function_execution_start":
            yield Step("call", _arguments(frame.get("args")), tool, call_summary(frame.get("args")))
        case "function_execution_end" if frame.get("is_error") and result_text(frame).endswith(NOT_RUN_YET):
            yield Step("answered", "not run yet: the turn has left its handler until somebody answers")
        case "function_execution_end":
            took = duration(ms) if isinstance(ms := frame.get("duration_ms"), int) and ms >= 100 else ""
            yield Step("failure" if frame.get("is_error") else "output", _plain(result_text(frame)), tool, took)
        case "input_requested":
            yield Step("asked", _arguments(frame.get("args")), what_waits(frame))
        case "input_resolved":
            yield Step("answered", resolution(frame))
        case "steering_sent":
            yield Step("steering", _plain(as_text(frame.get("text"))), id=digest(as_text(frame.get("message_id"))))
        case "unreadable":
            yield Step("unreadable", "An event that is stored here cannot be read.")


def _plain(text: str) -> str:
    return _COLOURS.sub("", text).replace("\r\n", "\n").rstrip()


def _arguments(args: object) -> str:
    if not isinstance(args, dict):
        return _as_typed(args)
    return "\n".join(f"{name}: {_as_typed(value)}" for name, value in args.items())


def _as_typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
