"""What a turn ran without, apart from denied tools. Nothing here does I/O."""

import re
from collections.abc import Iterable, Iterator, Sequence

from turnpike_core.agents.codex.contract import CONTRACT, has_cost_cap, prices
from turnpike_core.contract.spending import price_of
from turnpike_core.contract.turns import TurnWarning, input_not_delivered
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_core.values.text import quoted
from turnpike_functions.agents.codex import failures, rollout, steering
from turnpike_functions.agents.codex.command import CodexOptions, clean

# Codex tells of an MCP server that it goes on without only in its log, and only at these levels.
MCP_LOG_FILTER = "codex_mcp::rmcp_client=warn,codex_mcp::connection_manager::tool_catalog=trace"

_MAX_NOTICES = 50
_MCP_FAILED = re.compile(rb'MCP server startup failed server_name="([^"\n]{1,200})" error=(.{0,500})')
_MCP_LATE = re.compile(rb"omitting pending optional MCP server server_name=(\S{1,200})")
_IGNORED = re.compile(r"\bignor(ing|ed)\b|\bis disallowed\b", re.IGNORECASE)
_OWN_SETTINGS = re.compile(r"user \([^()]*/turnpike-\w+\.config\.toml\)|session-flags")
_UNREAD_IMAGE = ("image content omitted because", "Codex could not read the local image")


class Notices:
    """Collects the warnings in what one process prints."""

    def __init__(self) -> None:
        self._by_subject: dict[str, TurnWarning] = {}

    def __iter__(self) -> Iterator[TurnWarning]:
        return iter(list(self._by_subject.values()))

    def read_line(self, line: JsonObject) -> None:
        item = as_object(line.get("item"))
        if item.get("type") == "error" and _IGNORED.search(message := as_text(item.get("message"))[:2000]):
            message = clean(" ".join(_OWN_SETTINGS.sub("codex_config", message).split()))
            self._note(message, "settings_ignored", message)

    def read_log(self, lines: bytes) -> None:
        lines = failures.without_colour(lines)
        for match in _MCP_LATE.finditer(lines):
            if (name := match[1].decode(errors="replace")) not in self._by_subject:
                message = f'MCP server "{name}" had not started when the model was asked; set its `required` to wait'
                self._note(name, "mcp_server_failed", message)
        for match in _MCP_FAILED.finditer(lines):
            name, cause = (group.decode(errors="replace") for group in match.groups())
            message = f'MCP server "{name}" did not start, so its tools were missing; check its settings: {cause}'
            self._note(name, "mcp_server_failed", message)

    def note_lost_rows(self) -> None:
        message = "the thread's goal and its subagents could not be carried between turns; ask for them anew"
        self._note(message, "thread_state_lost", message)

    def note_exec_only(self, loss: str) -> None:
        message = f"{loss}, since the turn ran through `codex exec`; use the pinned CLI, and no `otel` in codex_config"
        self._note(loss, "settings_ignored", message)

    def note_ignored(self, message: str) -> None:
        self._note(message, "settings_ignored", message)

    def note_denial(self, function_id: str, reason: str) -> None:
        message = f"the approval gate denied the tool {quoted(function_id)}: {reason[:500]}; allow it in the policy"
        self._note(f"denied {function_id}", "tool_denied", message)

    def note_dropped_call(self, function_id: str) -> None:
        message = f"a call to {quoted(function_id)} did not run: its subagent or script ended before it had a verdict"
        self._note(f"dropped {function_id}", "tool_denied", message)

    def _note(self, subject: str, code: str, message: str) -> None:
        if subject in self._by_subject or len(self._by_subject) < _MAX_NOTICES:
            self._by_subject[subject] = TurnWarning(code=code, message=message)


def of_options(options: CodexOptions) -> Iterator[TurnWarning]:
    if message := CONTRACT.live_caveat(options.turn.spec.live):
        yield TurnWarning(code="cost_not_counted", message=message)
    if not isinstance(options.request.codex_config, dict | None):
        yield TurnWarning(code="settings_ignored", message="codex_config was ignored, since it is not an object")
    if as_object(options.settings.get("features")).get("memories") is True:
        message = "Codex's memories belong to a handler's home, and do not follow the session; keep notes in its files"
        yield TurnWarning(code="settings_ignored", message=message)


def of_subagents(options: CodexOptions, models: set[str]) -> Iterator[TurnWarning]:
    """The warnings for a turn in which subagents ran. `models` is empty for `codex exec`, which tells of no call."""
    live = options.turn.spec.live
    are_counted = models and all(price_of(model, prices(live)) for model in models)
    if prices(live) and has_cost_cap(options.request, live) and not are_counted:
        message = (
            "max_session_cost_usd does not count what Codex's subagents spent under `codex exec` or without a price; "
            'to do without them, send codex_config: {"agents.enabled": false}'
        )
        yield TurnWarning(code="cost_not_counted", message=message)


def sandbox_unavailable(complaint: str) -> TurnWarning:
    message = f"Codex's sandbox cannot run commands here; allow user namespaces on the handler: {clean(complaint)}"
    return TurnWarning(code="tool_denied", message=message)


def of_images(entries: Iterable[rollout.Entry], origins: Sequence[str]) -> Iterator[TurnWarning]:
    """Codex puts a sentence in place of an image that it cannot decode."""
    for entry in entries:
        blocks = rollout.blocks_of(entry.payload) if entry.payload.get("role") == "user" else ()
        texts, index = [as_text(block.get("text")) for _, block in blocks], -1
        is_steer = any(text.startswith(steering.MARK_START) for text in texts)
        for text in texts:
            index += text.startswith("<image name=")
            if text.startswith(_UNREAD_IMAGE) and (is_steer or 0 <= index < len(origins)):
                what = "an image of a steering message" if is_steer else origins[index]
                yield input_not_delivered(what, f"send a whole PNG, JPEG, GIF or WebP: {clean(text[:200])}")
