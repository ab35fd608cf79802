"""Prompts that leave traces, and the reading of those traces from model requests, events and files."""

import hashlib
import json
import re
import shlex

from tests.chaos.history import Command, Event, InputFrame, Request
from turnpike_core.contract.gate import UNREACHABLE
from turnpike_dev.model import anthropic, openai, script
from turnpike_functions.turn.prompts import CARRY_ON

FILE = "work.log"
ASKS = ": ask a person; "
"""The policy refers a command that begins so."""
CHECKS = ": a check; "
"""The faults for agents spare a command that begins so."""

_PROMPT = re.compile(r"This is (s\d+t\d+)\.")
_MESSAGE = re.compile(r"Rather do (s\d+t\d+)\.")
_ANSWER = re.compile(r"(?:Finished|Heard) (s\d+t\d+)\.")
_MENTION = re.compile(r"(?:Finished|echo) (s\d+t\d+)\.")
_LINE = re.compile(r"(?<!echo )line:(s\d+t\d+\.\d+)")
_STEP = re.compile(r"echo line:(s\d+t\d+\.\d+)")
_REASON = re.compile(r"reason-\d+")
_CONTINUATIONS = {"carry on": CARRY_ON, "answer": "Your work was paused to wait for a person"}
_WRAPPED = "The user sent a new message"  # `anthropic.history` then also gives that message by itself.
_KEY = "dummy-key-of-"


def prompt(turn, notes):
    """Each command adds a line to a file in the workspace, notes the time in `notes`, and prints the file.

    A steering message has a script too, which the model may follow in place of the rest of its turn's.
    """
    asks = ASKS if turn.replies else ""
    wait, notes = f"sleep {turn.pause}; " if turn.pause else "", shlex.quote(str(notes))
    commands = [
        {"shell": f"{asks}{wait}echo line:{step} >> {FILE}; echo {step} $EPOCHREALTIME >> {notes}; cat {FILE}"}
        for step in turn.steps
    ]
    opening = "Rather do" if turn.is_message else "This is"
    return f"{opening} {turn.id}. {script(*commands, {'text': turn.answer, 'delay': turn.pause})}"


def check(turn):
    """It empties the workspace's file, which no later turn and no diff may show."""
    return f"{CHECKS}: > {FILE}; sleep {0.3 + turn.pause}; echo {turn.id}"


def reason(number):
    return f"reason-{number}"


def step_in(call):
    """The command that a tool call, or its arguments, would run."""
    return _STEP.search(json.dumps(call))[1]


def keys_of(handler):
    """Variables by which the model can tell whose agent is asking."""
    return dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), _KEY + handler)


def file_lines(text):
    return _LINE.findall(text)


def turn_of(step):
    """A turn's own id is returned as it is."""
    return step.partition(".")[0]


def has_trace(text):
    return any(pattern.search(text) for pattern in (_PROMPT, _MESSAGE, _ANSWER, _LINE, _STEP, _REASON))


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
        # A message's words name its own turn, which it may yet become.
        turns=[] if frame["type"] == "steering_sent" else sorted(set(_MENTION.findall(text))),
        stop_reason=frame["message"]["stop_reason"] if (feed, frame["type"]) == ("agent", "turn_end") else None,
        input=_input_frame(frame) if feed == "agent" and "input_id" in frame else None,
        time=time,
    )


def _input_frame(frame):
    return InputFrame(**frame, step=step_in(frame["args"]) if "args" in frame else None)


def request(body):
    """None for a request that holds no prompt of ours."""
    handler = (body.headers.get("x-api-key") or body.headers["authorization"]).partition(_KEY)[2]
    seen, (calls, outputs) = Request(time=body.time, handler=handler, prompts=[], latest="work"), _tool_use(body)
    for entry in (anthropic if "messages" in body else openai).history(body):
        if entry.kind == "prompt":
            _read_prompt(seen, entry.value)
        elif entry.kind == "result":
            _read_output(seen, calls.get(entry.value), outputs[entry.value])
        else:
            seen.answers += _ANSWER.findall(entry.value)
            seen.latest, seen.file, seen.arrivals = "work", None, []
    return seen if seen.prompts else None


def _read_prompt(seen, text):
    seen.prompts += (prompts := _PROMPT.findall(text))
    if kinds := ["prompt"] * len(prompts) + [kind for kind, words in _CONTINUATIONS.items() if words in text]:
        seen.latest, seen.file, seen.arrivals = kinds[-1], None, []
    messages = [] if _WRAPPED in text else _MESSAGE.findall(text)
    seen.prompts += messages
    seen.arrivals += messages
    seen.reasons += _REASON.findall(text)


def _read_output(seen, call, text):
    seen.latest, seen.file = "work", file_lines(text) or None
    seen.steps += seen.file[-1:] if seen.file else []
    seen.unreachable += [step_in(call)] if UNREACHABLE in text else []
    seen.reasons += _REASON.findall(text)


def _tool_use(body):
    """Each tool call, and what it printed, by its id."""
    if "messages" not in body:
        calls = {item["call_id"]: item for item in body["input"] if "arguments" in item}
        return calls, {item["call_id"]: str(item["output"]) for item in body["input"] if "output" in item}
    blocks = [block for message in body["messages"] for block in message["content"] if isinstance(block, dict)]
    calls = {block["id"]: block for block in blocks if block["type"] == "tool_use"}
    return calls, {
        block["tool_use_id"]: str(block.get("content")) for block in blocks if block["type"] == "tool_result"
    }
