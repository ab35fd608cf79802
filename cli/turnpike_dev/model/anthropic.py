"""The Anthropic Messages API, as far as the agents use it."""

import json
import re
import time
import uuid
from collections.abc import Iterator

from turnpike_core.values.jsonio import JsonObject
from turnpike_dev.model.scripts import HistoryItem, Position

_USAGE = {"input_tokens": 100, "output_tokens": 10}
# Claude Code puts a steering message in a system message, a reminder or a tool's result, according to the model.
_STEERING = re.compile(r"The user sent a new message while you were working:\n(.*?)\n\nThis is how ", re.DOTALL)


def history(body: JsonObject) -> Iterator[HistoryItem]:
    for message in body["messages"]:
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            match message["role"], block["type"]:
                case "user", "text":
                    yield HistoryItem("prompt", block["text"])
                case "user", "tool_result":
                    yield HistoryItem("result", block["tool_use_id"])
                case "assistant", "text":
                    yield HistoryItem("text", block["text"])
                case "assistant", "tool_use":
                    yield HistoryItem("call", block["id"])
            if message["role"] != "assistant":
                yield from (HistoryItem("prompt", words) for words in _STEERING.findall(_text_of(block)))


def _text_of(block: JsonObject) -> str:
    text = block.get("text") or block.get("content") or ""
    return text if isinstance(text, str) else "".join(map(_text_of, text))


def answer(body: JsonObject, position: Position) -> JsonObject:
    step = position.step
    content: list[JsonObject] = []
    if step.thinking is not None:
        content.append({"type": "thinking", "thinking": step.thinking, "signature": "c2NyaXB0ZWQ="})
    if step.text is not None:
        content.append({"type": "text", "text": "".join(step.deltas)})
    for call in step.calls:
        name, arguments = (
            (call.tool, call.input) if call.shell is None else (_shell_tool(body), {"command": call.shell})
        )
        content.append(
            {"type": "tool_use", "id": position.call_id("toolu"), "name": name, "input": arguments | call.input}
        )
    return {
        "id": f"msg_{uuid.uuid4().hex[:24]}",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": content,
        "stop_reason": "tool_use" if step.calls else "end_turn",
        "stop_sequence": None,
        "usage": _USAGE,
    }


def _shell_tool(body: JsonObject) -> str:
    return "bash" if any(tool.get("name") == "bash" for tool in body.get("tools", ())) else "Bash"


def events(body: JsonObject, position: Position) -> Iterator[JsonObject]:
    message = answer(body, position)
    opening: JsonObject = {"content": [], "stop_reason": None, "usage": _USAGE | {"output_tokens": 1}}
    yield {"type": "message_start", "message": message | opening}
    for index, block in enumerate(message["content"]):
        empty, deltas = _split(block, position)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
            if position.step.delay:
                time.sleep(position.step.delay)
        yield {"type": "content_block_stop", "index": index}
    closing = {"stop_reason": message["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": closing, "usage": {"output_tokens": _USAGE["output_tokens"]}}
    yield {"type": "message_stop"}


def _split(block: JsonObject, position: Position) -> tuple[JsonObject, list[JsonObject]]:
    """A block's fields as it starts, and the deltas that fill them."""
    match block["type"]:
        case "thinking":
            return {"thinking": "", "signature": ""}, [
                {"type": "thinking_delta", "thinking": block["thinking"]},
                {"type": "signature_delta", "signature": block["signature"]},
            ]
        case "text":
            return {"text": ""}, [{"type": "text_delta", "text": text} for text in position.step.deltas]
        case _:
            return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
