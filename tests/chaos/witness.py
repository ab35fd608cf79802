"""Prompts that leave traces, and the reading of those traces from model requests, events and files."""

import hashlib
import json
import re
import shlex

from tests.chaos.history import Command, Event, Request
from turnpike_dev.model import anthropic, openai, script
from turnpike_functions.turn.prompts import CARRY_ON

FILE = "work.log"

_PROMPT = re.compile(r"This is (s\d+t\d+)\.")
_ANSWER = re.compile(r"Finished (s\d+t\d+)\.")
_MENTION = re.compile(r"(?:Finished|echo) (s\d+t\d+)\.")
_LINE = re.compile(r"line:(s\d+t\d+\.\d+)")
_KEY = "dummy-key-of-"


def prompt(turn, notes):
    """Each command adds a line to a file in the workspace, notes the time in `notes`, and prints the file."""
    wait, notes = f"sleep {turn.pause}; " if turn.pause else "", shlex.quote(str(notes))
    commands = [
        {"shell": f"{wait}echo line:{step} >> {FILE}; echo {step} $EPOCHREALTIME >> {notes}; cat {FILE}"}
        for step in turn.steps
    ]
    return f"This is {turn.id}. {script(*commands, {'text': turn.answer, 'delay': turn.pause})}"


def keys_of(handler):
    """Variables by which the model can tell whose agent is asking."""
    return dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), _KEY + handler)


def file_lines(text):
    return _LINE.findall(text)


def turn_of(step):
    """A turn's own id is returned as it is."""
    return step.partition(".")[0]


def has_trace(text):
    return any(pattern.search(text) for pattern in (_PROMPT, _ANSWER, _LINE))


def digest(text):
    return hashlib.sha256(str(text).encode()).hexdigest()[:12]


def commands(notes):
    lines = notes.read_text().splitlines() if notes.exists() else []
    return [Command(step=step, time=time) for step, time in map(str.split, lines)]


def event(feed, payload, time=0):
    frame = payload["event"]
    text = json.dumps(frame, sort_keys=True)
    return Event(
        session=payload["session_id"],
        feed=feed,
        epoch=payload["epoch"],
        seq=payload["seq"],
        event_id=payload["event_id"],
        type=frame["type"],
        digest=digest(text),
        turns=sorted(set(_MENTION.findall(text))),
        stop_reason=frame["message"]["stop_reason"] if (feed, frame["type"]) == ("agent", "turn_end") else None,
        time=time,
    )


def request(body):
    """None for a request that holds no prompt of ours."""
    api = anthropic if "messages" in body else openai
    outputs = _outputs(body)
    prompts, answers, steps, latest, file = [], [], [], "work", None
    for entry in api.history(body):
        if entry.kind == "prompt":
            if found := _PROMPT.findall(entry.value):
                prompts += found
                latest, file = "prompt", None
            if CARRY_ON in entry.value:
                latest, file = "carry on", None
        elif entry.kind == "text":
            answers += _ANSWER.findall(entry.value)
        elif entry.kind == "result":
            latest, file = "work", file_lines(outputs[entry.value]) or None
            steps += file[-1:] if file else []
    if not prompts:
        return None
    handler = (body.headers.get("x-api-key") or body.headers["authorization"]).partition(_KEY)[2]
    return Request(
        time=body.time, handler=handler, prompts=prompts, answers=answers, steps=steps, latest=latest, file=file
    )


def _outputs(body):
    """What each tool call printed, by its id."""
    if "messages" not in body:
        return {item["call_id"]: str(item["output"]) for item in body["input"] if "output" in item}
    blocks = (block for message in body["messages"] for block in message["content"] if isinstance(block, dict))
    return {block["tool_use_id"]: str(block.get("content")) for block in blocks if block["type"] == "tool_result"}
