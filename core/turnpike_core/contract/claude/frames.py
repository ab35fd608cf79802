"""Claude Code's lines as AgentEvent frames. A line of any shape is tolerated."""

from collections.abc import Iterator, Sequence

from turnpike_core import jsonio
from turnpike_core.contract.turns import Closing
from turnpike_core.jsonio import JsonObject
from turnpike_core.shapes import as_object, as_objects, as_text

PROVIDER = "claude-code"
_USAGE = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "cache_read_input_tokens",
    "cache_write_tokens": "cache_creation_input_tokens",
}


def as_count(value: object, otherwise: int = 0) -> int:
    """A number that is safe to add to a stored total."""
    return value if type(value) is int and 0 <= value < 2**32 else otherwise


def usage(raw: object) -> dict[str, int] | None:
    if not isinstance(raw, dict):
        return None
    return {ours: as_count(raw.get(theirs)) for ours, theirs in _USAGE.items()}


def function_id(tool: str) -> str:
    return tool.removeprefix("mcp__").replace("__", "::") if tool.startswith("mcp__") else f"{PROVIDER}::{tool}"


class Translator:
    """Translates one turn's lines. It remembers the open tool calls, and is told the time."""

    def __init__(self, model: str = "") -> None:
        self._model = model
        self._calls: dict[str, tuple[str, int]] = {}

    def frames(self, line: JsonObject, now_ms: int) -> list[JsonObject]:
        message = as_object(line.get("message"))
        match line.get("type"):
            case "assistant":
                return list(self._said(message, now_ms))
            case "user":
                blocks = as_objects(message.get("content"))
                return [self._ended(block, now_ms) for block in blocks if block.get("type") == "tool_result"]
            case _:
                return []

    def _said(self, message: JsonObject, now_ms: int) -> Iterator[JsonObject]:
        content = [block for raw in as_objects(message.get("content")) if (block := _block(raw))]
        model = as_text(message.get("model")) or self._model
        yield {"type": "message_complete", "message": _assistant(content, usage(message.get("usage")), model, now_ms)}
        for call in content:
            if call["type"] == "function_call":
                self._calls[call["id"]] = (call["function_id"], now_ms)
                yield {
                    "type": "function_execution_start",
                    "function_call_id": call["id"],
                    "function_id": call["function_id"],
                    "args": call["arguments"],
                }

    def _ended(self, block: JsonObject, now_ms: int) -> JsonObject:
        call_id = as_text(block.get("tool_use_id"))
        function, started_ms = self._calls.pop(call_id, (function_id("unknown"), now_ms))
        return {
            "type": "function_execution_end",
            "function_call_id": call_id,
            "function_id": function,
            "result": {"content": _result_content(block.get("content")), "details": None},
            "is_error": block.get("is_error") is True,
            "duration_ms": max(0, now_ms - started_ms),
        }


def closing_frames(closing: Closing, frames: Sequence[JsonObject]) -> tuple[JsonObject, JsonObject]:
    outcome, record = closing.outcome, closing.record
    messages = list(_messages(frames, closing.at_ms))
    said = [message for message in messages if message["role"] == "assistant"]
    results = [message for message in messages if message["role"] == "function_result"]
    ending = {"stop_reason": outcome.stop_reason, "error_message": outcome.result if outcome.is_error else None}
    if said:
        last = said[-1] | ending
    else:
        content = [{"type": "text", "text": outcome.result}]
        last = _assistant(content, record.usage, record.model or "", closing.at_ms) | ending
        messages.append(last)
    return (
        {"type": "turn_end", "message": last, "function_results": results},
        {"type": "agent_end", "messages": messages},
    )


def _messages(frames: Sequence[JsonObject], at_ms: int) -> Iterator[JsonObject]:
    called_at: dict[str, int] = {}
    for frame in frames:
        match frame:
            case {"type": "message_complete", "message": {"role": "assistant"} as message}:
                at_ms = message.get("timestamp", at_ms)
                yield dict(message)
            case {"type": "function_execution_start", "function_call_id": call_id}:
                called_at[call_id] = at_ms
            case {"type": "function_execution_end", "function_call_id": call_id, "result": dict(result)}:
                yield {
                    "role": "function_result",
                    "function_call_id": call_id,
                    "function_id": frame["function_id"],
                    **result,
                    "is_error": frame["is_error"],
                    "timestamp": called_at.get(call_id, at_ms) + frame["duration_ms"],
                }


def _assistant(content: list[JsonObject], used: dict[str, int] | None, model: str, at_ms: int) -> JsonObject:
    return {
        "role": "assistant",
        "content": content,
        "stop_reason": "end",
        "error_message": None,
        "usage": used,
        "model": model,
        "provider": PROVIDER,
        "agent": PROVIDER,
        "timestamp": at_ms,
    }


def _block(raw: JsonObject) -> JsonObject | None:
    match raw:
        case {"type": "text", "text": str(text)} | {"type": "thinking", "thinking": str(text)} if text:
            return {"type": raw["type"], "text": text}
        case {"type": "tool_use"}:
            return {
                "type": "function_call",
                "id": as_text(raw.get("id")),
                "function_id": function_id(as_text(raw.get("name")) or "unknown"),
                "arguments": raw.get("input", {}),
            }
        case _:
            return None


def _result_content(content: object) -> list[JsonObject]:
    if isinstance(content, str):
        texts = [content]
    elif isinstance(content, list):
        texts = [_entry_text(entry) for entry in content]
    else:
        texts = [jsonio.dumps(content).decode()]
    return [{"type": "text", "text": text} for text in texts]


def _entry_text(entry: object) -> str:
    match entry:
        case {"type": "text", "text": str(text)}:
            return text
        case _:
            return jsonio.dumps(entry).decode()
