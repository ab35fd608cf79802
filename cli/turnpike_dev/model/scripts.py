"""Scripts, and the step that a conversation has reached in one. The position is read from the history alone."""

import json
import re
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from turnpike_core.values.jsonio import JsonObject

MARKER = "SCRIPT "
ASIDE = "ASIDE "
"""A message with this word is no new prompt, so a script goes on when such a message steers its turn."""

# Turnpike and the CLIs inject these texts as user messages. None of them is a new prompt.
_REMINDER = re.compile(r"<system-reminder>.*?</system-reminder>", re.DOTALL)
_INJECTED_ANYWHERE = ("Your work was paused to ", "<task-notification>", ASIDE)
_INJECTED_STARTS = (
    "[Request interrupted",
    "[Image: ",
    "Continue from where you left off",
    "Tool loaded.",
    "Base directory for this skill",
    "<local-command-",
    "<command-name>",
    "<environment_context>",
    "<turn_aborted>",
    "<subagent_notification>",
    "<user_instructions>",
    "# AGENTS.md instructions",
)
_INJECTED_ANSWER = "No response requested."
_CALL_AGAIN = "It is now allowed: make the same call again"
_STEP_IN_ID = re.compile(r"_step(\d+)$")


class ScriptedCall(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    tool: str | None = None
    namespace: str | None = None
    input: JsonObject = {}
    shell: str | None = None


class Step(ScriptedCall):
    text: str | None = None
    repeat: int = 1
    chunks: int = 1
    delay: float = 0
    thinking: str | None = None
    tools: tuple[ScriptedCall, ...] = ()
    error: int | None = None
    times: int | None = None
    retry_after: float | None = None
    hold: str | None = None

    @property
    def calls(self) -> tuple[ScriptedCall, ...]:
        return self.tools if self.tool is None and self.shell is None else (self, *self.tools)

    @property
    def deltas(self) -> list[str]:
        return [] if self.text is None else [self.text * self.repeat] * self.chunks


@dataclass(frozen=True)
class HistoryItem:
    """One piece of a conversation, whichever API carried it. A call's or a result's `value` is the call's id."""

    kind: Literal["prompt", "text", "call", "result"]
    value: str


@dataclass(frozen=True)
class Position:
    prompt: str
    index: int
    step: Step

    def call_id(self, prefix: str) -> str:
        """An id that says which step made the call, wherever the history is resumed."""
        return f"{prefix}_{uuid.uuid4().hex[:20]}_step{self.index}"


def script(*steps: dict[str, Any]) -> str:
    """Prompt text that scripts one step for each request to the model. It may be embedded in other text."""
    for step in steps:
        Step.model_validate(step)
    return MARKER + json.dumps(steps)


def locate(history: Sequence[HistoryItem]) -> Position:
    prompts = [at for at, item in enumerate(history) if item.kind == "prompt" and not _is_injected(item.value)]
    prompt = history[prompts[-1]].value if prompts else ""
    steps = _steps_in(prompt)
    index = _steps_done(steps, history[prompts[-1] :]) if steps else 0
    step = steps[index] if index < len(steps) else Step()
    if step.text is None and not step.calls:
        step = step.model_copy(update={"text": f"reply {_count_answers(history) + 1}"})
    return Position(prompt, index, step)


def unanswered_calls(history: Sequence[HistoryItem]) -> list[str]:
    answered = {item.value for item in history if item.kind == "result"}
    return [item.value for item in history if item.kind == "call" and item.value not in answered]


def _is_injected(text: str) -> bool:
    text = _REMINDER.sub("", text).strip()
    return not text or text.startswith(_INJECTED_STARTS) or any(words in text for words in _INJECTED_ANYWHERE)


def _steps_in(prompt: str) -> list[Step]:
    # The first marker is this conversation's; any later one is a subagent's, inside a step.
    start = prompt.find(MARKER + "[")
    if start < 0:
        return []
    steps, _ = json.JSONDecoder().raw_decode(prompt, start + len(MARKER))
    return [Step.model_validate(step) for step in steps]


def _steps_done(steps: Sequence[Step], history: Sequence[HistoryItem]) -> int:
    done = 0
    for item in history:
        if item.kind == "call" and (made_by := _STEP_IN_ID.search(item.value)):
            done = int(made_by[1]) + 1
        elif item.kind == "prompt" and _CALL_AGAIN in item.value and done and steps[done - 1].calls:
            done -= 1
        elif item.kind == "text" and done < len(steps) and _completes(steps[done], item.value):
            done += 1
    return done


def _completes(step: Step, text: str) -> bool:
    """Text that an interruption cut short, or that the CLI made up, is not the step's answer."""
    if step.calls:
        return False
    return text.startswith("reply ") if step.text is None else text.strip() == "".join(step.deltas).strip()


def _count_answers(history: Sequence[HistoryItem]) -> int:
    answers, answering = 0, False
    for item in history:
        from_model = item.kind == "call" or (item.kind == "text" and item.value != _INJECTED_ANSWER)
        answers += from_model and not answering
        answering = from_model
    return answers
