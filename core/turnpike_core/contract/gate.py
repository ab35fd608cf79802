"""What a handler asks the relay about a tool call, and what it is told."""

from pydantic import BaseModel

from turnpike_core.values.jsonio import JsonObject

POLICY_SECONDS = 5.0
UNREACHABLE = "approval gate unreachable (fail-closed)"


class Question(BaseModel, frozen=True):
    session_id: str = ""
    function_id: str = ""
    args: JsonObject = {}
    trace: dict[str, str] = {}


class Answer(BaseModel, frozen=True):
    denial: str | None
    """None if the call is allowed."""
