"""From pi's events to AgentEvent frames. Nothing here does I/O, and no shape of JSON makes it fail."""

from dataclasses import dataclass

from turnpike_core.agents.pi.contract import NAME, assistant_message
from turnpike_core.contract.frames import Frame, FunctionCall, Text, execution_end, execution_start, message_complete
from turnpike_core.contract.turns import Usage
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text

_USAGE = {
    "input_tokens": "input",
    "output_tokens": "output",
    "cache_read_tokens": "cacheRead",
    "cache_write_tokens": "cacheWrite",
}
_LONGEST_PAUSE_MS = 10_000


def usage(raw: object) -> Usage:
    counts = {ours: as_object(raw).get(theirs) for ours, theirs in _USAGE.items()}
    # A long session's total of cached tokens can pass the bound of `as_count`.
    return {kind: count if type(count) is int and 0 <= count < 2**53 else 0 for kind, count in counts.items()}


def blocks(message: JsonObject) -> list[Text]:
    """What a message says. As with the stock worker, its tool calls have only their own frames."""
    found = []
    for block in as_objects(message.get("content")):
        match block:
            case {"type": "text", "text": str(text)} | {"type": "thinking", "thinking": str(text)} if text:
                found.append(Text(type=block["type"], text=text))
    return found


@dataclass
class _Call:
    started_ms: int
    next_update_ms: int = 0


class Translator:
    """Translates one turn's events. It remembers the open tool calls, and is told the time."""

    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}

    def frames(self, line: JsonObject, now_ms: int) -> list[Frame]:
        call_id = as_text(line.get("toolCallId"))
        match line:
            case {"type": "message_end", "message": {"role": "assistant"} as message}:
                return _said(message, now_ms)
            case {"type": "tool_execution_start"}:
                self._calls[call_id] = _Call(now_ms)
                return [execution_start(call_id, function_id(line), line.get("args", {}))]
            case {"type": "tool_execution_end"}:
                duration_ms = max(0, now_ms - self._calls.pop(call_id, _Call(now_ms)).started_ms)
                texts = [_result_text(block) for block in as_objects(as_object(line.get("result")).get("content"))]
                is_error = line.get("isError") is True
                return [execution_end(call_id, function_id(line), texts, is_error=is_error, duration_ms=duration_ms)]
        return []

    def is_surplus(self, line: JsonObject, now_ms: int) -> bool:
        """Whether to leave a tool's update out of the raw feed, which keeps fewer of them the longer the call runs.

        pi repeats up to 50 kB of a command's output ten times a second, so a long build would pass `max_feed_bytes`.
        """
        call = self._calls.get(as_text(line.get("toolCallId"))) if line.get("type") == "tool_execution_update" else None
        if call is None:
            return False
        if now_ms < call.next_update_ms:
            return True
        call.next_update_ms = now_ms + min((now_ms - call.started_ms) // 10, _LONGEST_PAUSE_MS)
        return False


def _said(message: JsonObject, now_ms: int) -> list[Frame]:
    content = list[Text | FunctionCall](blocks(message))
    if not content and message.get("stopReason") in ("error", "aborted"):
        return []  # pi records each failed request as a message.
    model, provider = as_text(message.get("model")), as_text(message.get("provider")) or NAME
    return [message_complete(assistant_message(content, usage(message.get("usage")), model, provider, now_ms))]


def function_id(line: JsonObject) -> str:
    """Any tool named `a__b` is `a::b`, and not only an MCP server's, as with the stock worker."""
    tool = as_text(line.get("toolName")) or "tool"
    return tool.removeprefix("mcp__").replace("__", "::") if "__" in tool else f"{NAME}::{tool}"


def _result_text(block: JsonObject) -> str:
    return as_text(block.get("text")) if block.get("type") == "text" else jsonio.dumps(block).decode()
