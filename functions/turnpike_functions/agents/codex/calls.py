"""A tool call as the policy and people see it. Nothing here does I/O.

The arguments say all that the call will do. They name places relative to the turn's directory, so that an approval
still fits on another handler; only a patch's `changes` are absolute, as in every frame.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text
from turnpike_functions.agents.codex.exec_lines import changes_of

SHELL, PATCH = "codex::shell", "codex::apply_patch"
MCP_PREFIX = "mcp__"

_ESCALATION = "escalation"
_PATCH_HEADER = re.compile(r"\*\*\* (Add File|Update File|Delete File|Move to):(.*)")
_CHANGE_KINDS = {"Add File": "add", "Update File": "update", "Delete File": "delete", "Move to": "add"}
# A hook is given a tool's name with its namespace run into it.
_NAMESPACE = re.compile(r"^(collaboration|multi_agent_v1|image_gen|clock|memories)(?=[a-z])")


class Call(NamedTuple):
    function_id: str
    args: JsonObject

    def is_same(self, other: "Call") -> bool:
        """Whether the two do the same, on whichever handlers they were made."""
        return self._portable() == other._portable()

    def escalated(self, request: JsonObject) -> "Call":
        """The command with what its request for approval would grant it."""
        grants = {"permissions": request.get("additionalPermissions"), "network": request.get("networkApprovalContext")}
        escalation = {key: value for key, value in grants.items() if value} or {"outside_sandbox": True}
        reason = {"reason": request["reason"]} if request.get("reason") else {}
        return Call(self.function_id, self.args | {_ESCALATION: escalation | reason})

    def unescalated(self) -> "Call":
        return self._without(SHELL, _ESCALATION)

    def _portable(self) -> str:
        return json.dumps(self._without(PATCH, "changes"), sort_keys=True)

    def _without(self, function_id: str, name: str) -> "Call":
        if self.function_id != function_id:
            return self
        return Call(function_id, {key: value for key, value in self.args.items() if key != name})


def of_hook(question: JsonObject, cwd: Path) -> Call:
    """Any call but an MCP tool's. A hook is not told a command's shell, and its `cwd` is the command's own."""
    name, given = as_text(question.get("tool_name")), question.get("tool_input")
    text, workdir = as_text(as_object(given).get("command")), as_text(question.get("cwd"))
    if name == "Bash":
        return Call(SHELL, as_object(given) | _place(workdir, cwd))
    if name == "apply_patch":
        return Call(PATCH, {"changes": _changes_in(text, cwd / workdir), "patch": text} | _place(workdir, cwd))
    return Call(f"codex::{_NAMESPACE.sub('', name)}", _as_args(given))


def of_mcp_hook(question: JsonObject, servers: list[JsonObject]) -> Call | None:
    """A hook has only the name that Codex made for the model. None unless that leads to exactly one tool."""
    tools = [
        (as_text(server.get("name")), as_text(as_object(tool).get("name")))
        for server in servers
        for tool in as_object(server.get("tools")).values()
    ]
    found = [(server, tool) for server, tool in tools if _hook_name(server, tool) == question.get("tool_name")]
    return Call("::".join(found[0]), _as_args(question.get("tool_input"))) if len(found) == 1 else None


def of_command(request: JsonObject, cwd: Path) -> Call:
    return Call(SHELL, {"command": as_text(request.get("command"))} | _place(as_text(request.get("cwd")), cwd))


def of_item(item: JsonObject, cwd: Path) -> Call | None:
    """A patch or an MCP tool's call, whose request for approval does not say what it is for."""
    if item.get("type") == "mcpToolCall":
        return Call(f"{as_text(item.get('server'))}::{as_text(item.get('tool'))}", _as_args(item.get("arguments")))
    if item.get("type") == "fileChange":
        diffs = [_diff(change, cwd) for change in as_objects(item.get("changes"))]
        return Call(PATCH, {"changes": changes_of(item), "diffs": diffs})
    return None


def _diff(change: JsonObject, cwd: Path) -> JsonObject:
    kind, text = as_object(change.get("kind")), as_text(change.get("diff"))
    diff = {"path": _relative(as_text(change.get("path")), cwd), "kind": kind.get("type"), "diff": text}
    if target := as_text(kind.get("move_path")):
        return diff | {"diff": text.removesuffix(f"\n\nMoved to: {target}"), "move_to": _relative(target, cwd)}
    return diff


def _changes_in(patch: str, folder: Path) -> list[JsonObject]:
    """Every line that Codex could take for a header counts, so no file is left out."""
    headers = filter(None, (_PATCH_HEADER.fullmatch(line.strip()) for line in patch.split("\n")))
    changes = [(os.path.normpath(folder / header[2].strip()), _CHANGE_KINDS[header[1]]) for header in headers]
    return [{"path": path, "kind": kind} for path, kind in sorted(changes)]


def _hook_name(server: str, tool: str) -> str:
    server, tool = (re.sub(r"[^A-Za-z0-9_]", "_", name) for name in (server, tool))
    return f"{MCP_PREFIX}{server.removeprefix(MCP_PREFIX).rstrip('_')}__{tool.lstrip('_')}"


def _place(workdir: str, cwd: Path) -> JsonObject:
    return {} if (place := _relative(workdir, cwd)) == "." else {"workdir": place}


def _relative(path: str, cwd: Path) -> str:
    return str(Path(path).relative_to(cwd) if Path(path).is_relative_to(cwd) else Path(path))


def _as_args(given: object) -> JsonObject:
    return given if isinstance(given, dict) else {} if given is None else {"input": given}
