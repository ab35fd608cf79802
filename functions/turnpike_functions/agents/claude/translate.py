"""From Claude Code's lines to AgentEvent frames. Nothing here does I/O, and no shape of JSON makes it fail."""

from collections.abc import Iterator

from turnpike_core.agents.claude.frames import PROVIDER, assistant_message
from turnpike_core.contract.frames import (
    Frame,
    FunctionCall,
    Text,
    execution_end,
    execution_start,
    function_id,
    message_complete,
)
from turnpike_core.contract.turns import Usage
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_count, as_object, as_objects, as_text

_USAGE = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "cache_read_input_tokens",
    "cache_write_tokens": "cache_creation_input_tokens",
}


def usage(raw: object) -> Usage | None:
    if not isinstance(raw, dict):
        return None
    return {ours: as_count(raw.get(theirs)) for ours, theirs in _USAGE.items()}


class Translator:
    """Translates one turn's lines. It remembers the open tool calls, and is told the time."""

    def __init__(self, model: str = "") -> None:
        self._model = model
        self._calls: dict[str, tuple[str, int]] = {}

    def frames(self, line: JsonObject, now_ms: int) -> list[Frame]:
        message = as_object(line.get("message"))
        match line.get("type"):
            case "assistant":
                return list(self._said(message, now_ms))
            case "user":
                blocks = as_objects(message.get("content"))
                return [self._ended(block, now_ms) for block in blocks if block.get("type") == "tool_result"]
            case _:
                return []

    def resumed(self, tool_use: JsonObject, now_ms: int) -> Frame:
        """The start of a call that the model made in an earlier process, so that no line of this one announces it."""
        return self._started(_call(tool_use), now_ms)

    def _said(self, message: JsonObject, now_ms: int) -> Iterator[Frame]:
        content = [block for raw in as_objects(message.get("content")) if (block := _block(raw))]
        model = as_text(message.get("model")) or self._model
        yield message_complete(assistant_message(content, usage(message.get("usage")), model, now_ms))
        for call in content:
            if call["type"] == "function_call":
                yield self._started(call, now_ms)

    def _started(self, call: FunctionCall, now_ms: int) -> Frame:
        self._calls[call["id"]] = (call["function_id"], now_ms)
        return execution_start(call["id"], call["function_id"], call["arguments"])

    def _ended(self, block: JsonObject, now_ms: int) -> Frame:
        call_id, texts = as_text(block.get("tool_use_id")), _result_texts(block.get("content"))
        function, started_ms = self._calls.pop(call_id, (function_id(PROVIDER, "unknown"), now_ms))
        is_error = block.get("is_error") is True
        return execution_end(call_id, function, texts, is_error=is_error, duration_ms=max(0, now_ms - started_ms))


def _block(raw: JsonObject) -> Text | FunctionCall | None:
    match raw:
        case {"type": "text", "text": str(text)} | {"type": "thinking", "thinking": str(text)} if text:
            return Text(type=raw["type"], text=text)
        case {"type": "tool_use"}:
            return _call(raw)
        case _:
            return None


def _call(tool_use: JsonObject) -> FunctionCall:
    return FunctionCall(
        type="function_call",
        id=as_text(tool_use.get("id")),
        function_id=function_id(PROVIDER, as_text(tool_use.get("name")) or "unknown"),
        arguments=tool_use.get("input", {}),
    )


def _result_texts(content: object) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_entry_text(entry) for entry in content] if isinstance(content, list) else [jsonio.dumps(content).decode()]


def _entry_text(entry: object) -> str:
    match entry:
        case {"type": "text", "text": str(text)}:
            return text
        case _:
            return jsonio.dumps(entry).decode()
