"""The OpenAI Responses API, as far as Codex uses it."""

import json
import time
import uuid
from collections.abc import Iterator

from turnpike_core.values.jsonio import JsonObject
from turnpike_dev.model.scripts import HistoryItem, Position, ScriptedCall

_USAGE = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
# These tools take text in place of JSON. A script gives the text as `input.text`.
_FREEFORM_TOOLS = ("apply_patch", "exec")


def history(body: JsonObject) -> Iterator[HistoryItem]:
    for item in body["input"]:
        if item.get("type") in ("function_call", "custom_tool_call", "tool_search_call"):
            yield HistoryItem("call", item["call_id"])
        elif item.get("type") in ("function_call_output", "custom_tool_call_output", "tool_search_output"):
            yield HistoryItem("result", item["call_id"])
        elif item.get("role") in ("user", "assistant"):
            content = item["content"]
            text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
            yield HistoryItem("prompt" if item["role"] == "user" else "text", text)


def events(position: Position) -> Iterator[JsonObject]:
    step, key = position.step, uuid.uuid4().hex[:24]
    items: list[JsonObject] = []
    if step.thinking is not None:
        summary = [{"type": "summary_text", "text": step.thinking}]
        items.append({"type": "reasoning", "id": f"rs_{key}", "summary": summary})
    if step.text is not None:
        content = [{"type": "output_text", "text": "".join(step.deltas)}]
        items.append({"type": "message", "id": f"msg_{key}", "role": "assistant", "content": content})
    items += [_function_call(call, position) for call in step.calls]

    yield {"type": "response.created", "response": {"id": f"resp_{key}"}}
    for index, item in enumerate(items):
        if item["type"] == "web_search_call":
            yield {"type": "response.output_item.added", "output_index": index, "item": item}
        elif item["type"] == "message":
            yield {"type": "response.output_item.added", "output_index": index, "item": item | {"content": []}}
            place = {"item_id": item["id"], "output_index": index, "content_index": 0}
            for text in step.deltas:
                yield {"type": "response.output_text.delta", "delta": text, **place}
                if step.delay:
                    time.sleep(step.delay)
        yield {"type": "response.output_item.done", "output_index": index, "item": item}
    yield {"type": "response.completed", "response": {"id": f"resp_{key}", "usage": _USAGE}}


def _function_call(call: ScriptedCall, position: Position) -> JsonObject:
    name, arguments = call.tool, call.input
    if call.shell is not None:
        # Codex hands an unfinished command back to the model after `yield_time_ms`; 30 s is Codex's maximum.
        name, arguments = "exec_command", {"cmd": call.shell, "login": False, "yield_time_ms": 30_000} | call.input
    ids = {"id": position.call_id("fc"), "call_id": position.call_id("call")}
    if name == "web_search":  # The provider runs this one itself.
        return {"type": "web_search_call", "id": ids["id"], "status": "completed", "action": arguments}
    if name == "tool_search":
        return {"type": "tool_search_call", **ids, "execution": "client", "arguments": arguments}
    named = {**ids, "name": name, **({"namespace": call.namespace} if call.namespace else {})}
    if name in _FREEFORM_TOOLS:
        return {"type": "custom_tool_call", **named, "input": arguments.get("text", "")}
    return {"type": "function_call", **named, "arguments": json.dumps(arguments)}
