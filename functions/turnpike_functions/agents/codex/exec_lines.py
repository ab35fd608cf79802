"""From the app-server's notifications to the lines that `codex exec --json` prints for them. Nothing here does I/O."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, as_objects, as_text

_OPEN_ITEMS = 256
_MESSAGES = ("agentMessage", "reasoning")
_USAGE = ("inputTokens", "cachedInputTokens", "cacheWriteInputTokens", "outputTokens", "reasoningOutputTokens")
_COLLAB_TOOLS = {
    "spawnAgent": "spawn_agent",
    "sendInput": "send_input",
    "resumeAgent": "wait",
    "wait": "wait",
    "closeAgent": "close_agent",
}


class Line(NamedTuple):
    fields: JsonObject
    call_id: str = ""
    """The server's id for the line's item. For a tool call, it is the id that hooks and the rollout have too."""


class ExecLines:
    """Follows one turn of the main thread. `exec` numbers its items itself, and prints nothing of subagents."""

    def __init__(self) -> None:
        self._numbered = 0
        self._open: dict[str, str] = {}
        self._plan: JsonObject | None = None
        self._usage: JsonObject = {}

    def of(self, method: str, params: JsonObject) -> Iterator[Line]:
        match method:
            case "turn/started":
                yield Line({"type": "turn.started"})
            case "item/started" | "item/completed":
                yield from self._item(as_object(params.get("item")), done=method == "item/completed")
            case "turn/plan/updated":
                yield self._planned(as_objects(params.get("plan")))
            case "thread/tokenUsage/updated":
                self._usage = as_object(as_object(params.get("tokenUsage")).get("total"))
            case "error":
                yield Line({"type": "error", "message": _error_text(params.get("error"))})
            case "warning":
                yield self._warning(as_text(params.get("message")))
            case "configWarning" | "deprecationNotice":
                # The server also says here what `exec` only logs: how it finds the sandbox's program.
                if "bubblewrap" not in (summary := as_text(params.get("summary"))):
                    yield self._warning(_with_details(summary, params.get("details")))
            case "model/rerouted":
                old, new, reason = (as_text(params.get(key)) for key in ("fromModel", "toModel", "reason"))
                yield self._warning(f"model rerouted: {old} -> {new} ({reason[:1].upper()}{reason[1:]})")
            case "turn/completed":
                yield from self._ended(as_object(params.get("turn")))

    def _next_id(self) -> str:
        self._numbered += 1
        return f"item_{self._numbered - 1}"

    def _item(self, item: JsonObject, *, done: bool) -> Iterator[Line]:
        if (not done and item.get("type") in _MESSAGES) or (details := _details(item)) is None:
            return
        call_id = as_text(item.get("id"))
        item_id = self._open.pop(call_id, None) or self._next_id()
        if not done:
            self._open[call_id] = item_id
            if len(self._open) > _OPEN_ITEMS:
                del self._open[next(iter(self._open))]
        yield Line({"type": "item.completed" if done else "item.started", "item": {"id": item_id} | details}, call_id)

    def _planned(self, steps: list[JsonObject]) -> Line:
        items = [{"text": step.get("step"), "completed": step.get("status") == "completed"} for step in steps]
        kind, item_id = ("item.updated", self._plan["id"]) if self._plan else ("item.started", self._next_id())
        self._plan = {"id": item_id, "type": "todo_list", "items": items}
        return Line({"type": kind, "item": self._plan})

    def _warning(self, message: str) -> Line:
        return Line({"type": "item.completed", "item": {"id": self._next_id(), "type": "error", "message": message}})

    def _ended(self, turn: JsonObject) -> Iterator[Line]:
        if self._plan:
            yield Line({"type": "item.completed", "item": self._plan})
        if turn.get("status") == "completed":
            yield Line({"type": "turn.completed", "usage": exec_usage(self._usage)})
        elif turn.get("status") != "interrupted":
            yield Line({"type": "turn.failed", "error": {"message": _error_text(turn.get("error"))}})


def exec_usage(counts: JsonObject) -> JsonObject:
    return {_snake(key): counts.get(key, 0) for key in _USAGE}


def changes_of(item: JsonObject) -> list[JsonObject]:
    changes = as_objects(item.get("changes"))
    return [{"path": change.get("path"), "kind": as_object(change.get("kind")).get("type")} for change in changes]


def _details(item: JsonObject) -> JsonObject | None:
    """The item as `exec` prints it, but for its id. None if it prints no such item."""
    status = _snake(item.get("status"))
    match item.get("type"):
        case "agentMessage":
            return {"type": "agent_message", "text": item.get("text")}
        case "reasoning":
            text = "\n".join(map(as_text, as_list(item.get("summary"))))
            return {"type": "reasoning", "text": text} if text.strip() else None
        case "commandExecution":
            return {
                "type": "command_execution",
                "command": item.get("command"),
                "aggregated_output": as_text(item.get("aggregatedOutput")),
                "exit_code": item.get("exitCode"),
                "status": status,
            }
        case "fileChange":
            return {"type": "file_change", "changes": changes_of(item), "status": status.replace("declined", "failed")}
        case "mcpToolCall":
            call = {key: item.get(key) for key in ("server", "tool", "arguments")}
            error = {"message": as_object(item["error"]).get("message")} if item.get("error") else None
            return {"type": "mcp_tool_call", **call, "result": _mcp_result(item), "error": error, "status": status}
        case "collabAgentToolCall" if tool := _COLLAB_TOOLS.get(as_text(item.get("tool"))):
            states = {thread: as_object(state) for thread, state in as_object(item.get("agentsStates")).items()}
            return {
                "type": "collab_tool_call",
                "tool": tool,
                "sender_thread_id": item.get("senderThreadId"),
                "receiver_thread_ids": item.get("receiverThreadIds"),
                "prompt": item.get("prompt"),
                "agents_states": {
                    thread: {"status": _snake(state.get("status")), "message": state.get("message")}
                    for thread, state in states.items()
                },
                "status": status,
            }
        case "webSearch":
            # `exec` prints the key `id` twice, and a reader keeps this one.
            return {"type": "web_search", "id": item.get("id"), "query": item.get("query"), "action": _action(item)}
    return None


def _mcp_result(item: JsonObject) -> JsonObject | None:
    if not (result := as_object(item.get("result"))):
        return None
    meta = {} if result.get("_meta") is None else {"_meta": result["_meta"]}
    return {"content": result.get("content"), **meta, "structured_content": result.get("structuredContent")}


def _action(search: JsonObject) -> JsonObject:
    action = {key: value for key, value in as_object(search.get("action")).items() if value is not None}
    return action | {"type": _snake(action.get("type")) or "other"}


def _error_text(error: object) -> str:
    return _with_details(as_text(as_object(error).get("message")), as_object(error).get("additionalDetails"))


def _with_details(text: str, details: object) -> str:
    return f"{text} ({details})" if as_text(details) else text


def _snake(name: object) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", as_text(name))
