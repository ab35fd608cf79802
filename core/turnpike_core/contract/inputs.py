"""What a turn asks of a person, and what the person answers."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from turnpike_core.values.jsonio import JsonObject

OnInput = Literal["deny", "wait"]
InputTimeout = Annotated[int, Field(gt=0, le=90 * 86_400_000)]
InputKind = Literal["approval", "question", "plan"]
Decision = Literal["allow", "deny"]

NOT_RUN_YET = "This call has not run: the work is paused until a person answers. You will be told when it goes on."
"""The result of a call that is put off, where a CLI needs one."""


class Answer(BaseModel, frozen=True):
    decision: Decision
    reason: str | None = None
    answers: dict[str, str] | None = None
    """For a question that is allowed: each question's text, and its answer."""
    by: Literal["person", "timeout"] = "person"


class Input(BaseModel, frozen=True):
    """A tool call that waits for a person."""

    input_id: str
    kind: InputKind
    function_call_id: str
    function_id: str
    args: JsonObject
    questions: list[str] = []
    """For a question, the texts that its answer must cover."""


class Answered(BaseModel, frozen=True):
    input: Input
    answer: Answer
