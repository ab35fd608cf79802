"""The AgentEvent frames that every agent's lines are translated to.

They are typed dictionaries, since a frame may hold many megabytes, and is stored and delivered as it was made.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from turnpike_core.contract.turns import Closing, StopReason, Usage


class Text(TypedDict):
    type: Literal["text", "thinking"]
    text: str


class FunctionCall(TypedDict):
    type: Literal["function_call"]
    id: str
    function_id: str
    arguments: Any


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: list[Text | FunctionCall]
    stop_reason: StopReason
    error_message: NotRequired[str | None]
    usage: Usage | None
    model: str
    provider: str
    agent: NotRequired[str]
    timestamp: int


class FunctionResult(TypedDict):
    content: list[Text]
    details: Any


class FunctionResultMessage(FunctionResult):
    role: Literal["function_result"]
    function_call_id: str
    function_id: str
    is_error: bool
    timestamp: int


Message = AssistantMessage | FunctionResultMessage


class MessageComplete(TypedDict):
    type: Literal["message_complete"]
    message: AssistantMessage


class ExecutionStart(TypedDict):
    type: Literal["function_execution_start"]
    function_call_id: str
    function_id: str
    args: Any


class ExecutionEnd(TypedDict):
    type: Literal["function_execution_end"]
    function_call_id: str
    function_id: str
    result: FunctionResult
    is_error: bool
    duration_ms: int


class SteeringSent(TypedDict):
    type: Literal["steering_sent"]
    message_id: str
    text: str


class TurnEnd(TypedDict):
    type: Literal["turn_end"]
    message: AssistantMessage
    function_results: list[FunctionResultMessage]


class AgentEnd(TypedDict):
    type: Literal["agent_end"]
    messages: list[Message]


Frame = MessageComplete | ExecutionStart | ExecutionEnd | SteeringSent | TurnEnd | AgentEnd


def function_id(provider: str, tool: str) -> str:
    """The id of a tool in frames. An MCP server's tool `mcp__a__b` is `a::b`."""
    return tool.removeprefix("mcp__").replace("__", "::") if tool.startswith("mcp__") else f"{provider}::{tool}"


def message_complete(message: AssistantMessage) -> MessageComplete:
    return MessageComplete(type="message_complete", message=message)


def execution_start(call_id: str, function: str, args: object) -> ExecutionStart:
    return ExecutionStart(type="function_execution_start", function_call_id=call_id, function_id=function, args=args)


def execution_end(call_id: str, function: str, texts: list[str], *, is_error: bool, duration_ms: int) -> ExecutionEnd:
    return ExecutionEnd(
        type="function_execution_end",
        function_call_id=call_id,
        function_id=function,
        result=FunctionResult(content=[Text(type="text", text=text) for text in texts], details=None),
        is_error=is_error,
        duration_ms=duration_ms,
    )


def steering_sent(message_id: str, text: str) -> SteeringSent:
    return SteeringSent(type="steering_sent", message_id=message_id, text=text)


def as_last(message: AssistantMessage, closing: Closing) -> AssistantMessage:
    """The message, with the turn's real stop reason and error."""
    outcome, last = closing.outcome, message.copy()
    last["stop_reason"], last["error_message"] = outcome.stop_reason, outcome.result if outcome.is_error else None
    return last


def repeating(frames: Sequence[Frame], closing: Closing, otherwise: AssistantMessage) -> tuple[TurnEnd, AgentEnd]:
    """Closing frames that repeat the turn's messages and results. `otherwise` stands in if the agent said nothing."""
    messages = list(_messages(frames, closing.at_ms))
    said = [message for message in messages if message["role"] == "assistant"]
    results = [message for message in messages if message["role"] == "function_result"]
    last = as_last(said[-1] if said else otherwise, closing)
    return (
        TurnEnd(type="turn_end", message=last, function_results=results),
        AgentEnd(type="agent_end", messages=messages if said else [*messages, last]),
    )


def _messages(frames: Sequence[Frame], at_ms: int) -> Iterator[Message]:
    """Stored frames may be damaged, so one of a wrong shape is passed over."""
    called_at: dict[str, int] = {}
    for frame in frames:
        match frame:
            case {"message": {"role": "assistant"}} if frame["type"] == "message_complete":
                at_ms = frame["message"].get("timestamp", at_ms)
                yield frame["message"]
            case {"function_call_id": str(call_id)} if frame["type"] == "function_execution_start":
                called_at[call_id] = at_ms
            case {"function_call_id": str(call_id), "result": dict()} if frame["type"] == "function_execution_end":
                yield {
                    "role": "function_result",
                    "function_call_id": call_id,
                    "function_id": frame["function_id"],
                    **frame["result"],
                    "is_error": frame["is_error"],
                    "timestamp": called_at.get(call_id, at_ms) + frame["duration_ms"],
                }
