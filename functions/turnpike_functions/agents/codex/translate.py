"""From Codex's lines to AgentEvent frames. Nothing here does I/O, and no shape of JSON makes it fail."""

import shlex
from dataclasses import dataclass, field
from typing import NamedTuple

from turnpike_core.agents.codex.contract import assistant_message
from turnpike_core.contract.frames import Frame, Text, execution_end, execution_start, message_complete
from turnpike_core.contract.turns import Usage
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text

_REMEMBERED_CALLS = 256
_COMMAND_CHARACTERS = 4096
_SANDBOX_VOICES = ("bwrap: ", "sandbox-exec: ")
_USAGE_NAMES = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "cached_input_tokens",
    "reasoning_tokens": "reasoning_output_tokens",
}


class ToolCall(NamedTuple):
    function_id: str
    args: object
    output: str
    failed: bool


@dataclass
class Translator:
    """Follows one process's lines, and remembers what they say about the turn."""

    model: str = ""
    thread_id: str | None = None
    began: bool = False
    completed: bool = False
    failure: str | None = None
    """Why the turn failed, if it did."""
    notice: str = ""
    """The last `error` line. Retries print these too, so one fails nothing by itself."""
    result: str = ""
    usage: Usage | None = None
    sandbox_failure: str = ""
    """What the sandbox said in place of a command that it could not start."""
    open_calls: dict[int, str | None] = field(default_factory=dict)
    """Each open call's command, if it has one, by the hash of the call's id, which may be of any length."""
    _started: dict[int, None] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return self.completed or self.failure is not None

    @property
    def running_commands(self) -> list[str]:
        return [_without_shell(command)[:500] for command in self.open_calls.values() if command is not None]

    def frames(self, line: JsonObject, at_ms: int) -> list[Frame]:
        match line.get("type"):
            case "thread.started":
                self.thread_id = as_text(line.get("thread_id")) or self.thread_id
            case "turn.started":
                self.began = True
            case "turn.completed":
                self.completed, self.usage = True, usage_of(line.get("usage")) or self.usage
            case "turn.failed":
                self.failure = as_text(as_object(line.get("error")).get("message")) or self.notice or "the turn failed"
            case "error":
                self.notice = as_text(line.get("message"))
            case "item.started" | "item.updated":
                return self._call_frames(as_object(line.get("item")), done=False)
            case "item.completed":
                item = as_object(line.get("item"))
                return self._message_frames(item, at_ms) or self._call_frames(item, done=True)
        return []

    def _message_frames(self, item: JsonObject, at_ms: int) -> list[Frame]:
        text = as_text(item.get("text"))
        match item.get("type"):
            case "agent_message":
                block, self.result = Text(type="text", text=text), text
            case "reasoning":
                block = Text(type="thinking", text=text)
            case _:
                return []
        return [message_complete(assistant_message(block, self.model, at_ms))]

    def _call_frames(self, item: JsonObject, *, done: bool) -> list[Frame]:
        if (call := _call_of(item)) is None:
            return []
        call_id = as_text(item.get("id"))
        frames: list[Frame] = []
        if hash(call_id) not in self._started:
            self._remember(hash(call_id), call)
            frames.append(execution_start(call_id, call.function_id, call.args))
        if done:
            if call.failed and call.output.startswith(_SANDBOX_VOICES):
                self.sandbox_failure = call.output[:2000].strip()
            if item.get("status") != "in_progress":  # This is how Codex closes a command that outlives the turn.
                self.open_calls.pop(hash(call_id), None)
            frames.append(execution_end(call_id, call.function_id, [call.output], is_error=call.failed, duration_ms=0))
        return frames

    def _remember(self, key: int, call: ToolCall) -> None:
        command = as_text(as_object(call.args).get("command"))[:_COMMAND_CHARACTERS]
        self.open_calls[key] = command if call.function_id == "codex::shell" else None
        self._started[key] = None
        if len(self.open_calls) > _REMEMBERED_CALLS:
            del self.open_calls[next(iter(self.open_calls))]
        if len(self._started) > 2 * _REMEMBERED_CALLS:
            del self._started[next(old for old in self._started if old not in self.open_calls)]


def usage_of(reported: object) -> Usage | None:
    if not isinstance(reported, dict):
        return None
    counts = {ours: reported.get(theirs) for ours, theirs in _USAGE_NAMES.items()}
    return {name: count if type(count) is int and 0 <= count < 2**63 else 0 for name, count in counts.items()}


def tokens_between(before: Usage | None, after: Usage | None) -> Usage:
    """What was used between two of a thread's totals."""
    return {name: max(0, (after or {}).get(name, 0) - (before or {}).get(name, 0)) for name in _USAGE_NAMES}


def _call_of(item: JsonObject) -> ToolCall | None:
    failed = item.get("status") == "failed"
    match item.get("type"):
        case "command_execution":
            args, output = {"command": as_text(item.get("command"))}, as_text(item.get("aggregated_output"))
            return ToolCall("codex::shell", args, output, failed or item.get("exit_code") not in (None, 0))
        case "file_change":
            changes = item.get("changes", [])
            return ToolCall("codex::apply_patch", {"changes": changes}, jsonio.dumps(changes).decode(), failed)
        case "mcp_tool_call":
            name = f"{as_text(item.get('server')) or 'mcp'}::{as_text(item.get('tool')) or 'tool'}"
            error = item.get("error")
            output = as_text(as_object(error).get("message")) or jsonio.dumps(item.get("result")).decode()
            return ToolCall(name, item.get("arguments"), output, failed or error is not None)
        case "web_search":
            query = as_text(item.get("query"))
            return ToolCall("codex::web_search", {"query": query}, query, False)
    return None


def _without_shell(command: str) -> str:
    """`sleep 20` for `/bin/bash -lc 'sleep 20'`."""
    try:
        words = shlex.split(command)
    except ValueError:
        return command
    return words[2] if len(words) == 3 and words[1] in ("-c", "-lc") else command
