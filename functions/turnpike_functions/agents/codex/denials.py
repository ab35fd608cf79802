"""What Codex's sandbox and approval policy kept a turn from doing. Nothing here does I/O.

Codex prints no line for most of these, so they are read from what its tools told the model.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from turnpike_core.contract.turns import TurnWarning
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, as_text
from turnpike_functions.agents.codex.command import clean
from turnpike_functions.agents.codex.rollout import Entry

_LINE_CHARACTERS = 1000
_FAILED = re.compile(r'(Process exited with code |"exit_code": ?)-?[1-9]')
_REJECTED = re.compile(
    r"approval policy is \w+; reject|patch rejected: |\w+ failed: \w+ \{ message: \"Rejected\("
    r"|MCP tool call requires approval|user (cancelled|rejected) MCP tool call"
)
_BY_A_PERSON = re.compile(r"rejected by user|user rejected")
_READ_ONLY = re.compile(r"read-only file system", re.IGNORECASE)
_GIT_DIRECTORY = re.compile(r"(?<![\w.])\.git(?![\w.-])")
_GIT_SPEAKS = re.compile(r"""(^|"output": ?")(fatal|error): """)
_OFFLINE = re.compile(
    r"could not resolve host|failure in name resolution|EAI_AGAIN|network is unreachable|couldn't connect to server"
    r"|(socket|connect|urlopen).*(operation not permitted|EPERM)",
    re.IGNORECASE,
)
_NO_SOCKET = re.compile(r"socket\.py.{0,300}Operation not permitted", re.DOTALL)


def denials(entries: Iterable[Entry], cwd: Path, *, has_people: bool = False) -> Iterator[TurnWarning]:
    """The first denial of each kind among a rollout's entries, apart from those that a person chose."""
    sandbox: JsonObject = {}
    tools: dict[str, str] = {}
    said: set[str] = set()
    for entry in entries:
        call_id = as_text(entry.payload.get("call_id"))
        if entry.kind == "turn_context":
            sandbox = as_object(entry.payload.get("sandbox_policy"))
        elif entry.kind == "response_item" and entry.what.endswith("_call"):
            tools[call_id] = ".".join(filter(None, (as_text(entry.payload.get(key)) for key in ("namespace", "name"))))
        elif entry.kind == "response_item" and entry.what.endswith("_output"):
            output = _text_of(entry.payload.get("output"))
            for denial, line in _denials_in(output, tools.pop(call_id, "a tool"), sandbox, cwd):
                if denial not in said and not (has_people and _BY_A_PERSON.search(line)):
                    said.add(denial)
                    yield TurnWarning(code="tool_denied", message=clean(f"{denial}. It said: {line}"))


def _denials_in(output: str, tool: str, sandbox: JsonObject, cwd: Path) -> Iterator[tuple[str, str]]:
    """Each denial with its remedy, and the line that shows it. A command that succeeds may only be quoting one."""
    mode, failed = sandbox.get("type"), bool(_FAILED.search(output))
    confined = mode in ("read-only", "workspace-write")
    offline = confined and failed and sandbox.get("network_access") is not True
    for whole_line in output.splitlines():
        line = whole_line[:_LINE_CHARACTERS]
        if _REJECTED.match(line):
            yield f"Codex refused a call of {tool}, since nobody can approve it; {_approval_remedy(tool)}", line
        elif confined and _READ_ONLY.search(line):
            if _GIT_DIRECTORY.search(line) and (failed or _GIT_SPEAKS.search(line)):
                yield f"Codex's sandbox keeps .git read-only; {_git_remedy(line, mode, cwd)}", line
            elif failed:
                yield f"Codex's sandbox denied a write by {tool}; {_write_remedy(mode)}", line
        elif offline and (_OFFLINE.search(line) or ("not permitted" in line and _NO_SOCKET.search(output))):
            yield f"Codex's sandbox denied {tool} the network; {_network_remedy(mode)}", line


def _approval_remedy(tool: str) -> str:
    if tool.startswith("mcp__"):
        return 'set the server\'s default_tools_approval_mode to "approve" in codex_config.mcp_servers'
    return "allow what it needs with sandbox_mode or additional_directories, or ask for another way"


def _git_remedy(line: str, mode: object, cwd: Path) -> str:
    """The path is relative, since a caller does not know where a workspace lies."""
    root = next((folder for folder in (cwd, *cwd.parents) if f"'{folder / '.git'}/" in line), cwd)
    if inner := re.search(rf"{re.escape(str(cwd))}/([^']+?)/\.git/", line):
        root = cwd / inner[1]
    remedy = f'additional_directories: ["{os.path.relpath(root / ".git", cwd)}"]'
    return f"to let it commit, send {'sandbox_mode: workspace-write and ' if mode == 'read-only' else ''}{remedy}"


def _write_remedy(mode: object) -> str:
    if mode == "read-only":
        return "send sandbox_mode: workspace-write"
    return "name the directory in additional_directories"


def _network_remedy(mode: object) -> str:
    remedy = 'codex_config: {"sandbox_workspace_write.network_access": true}'
    return f"send {'sandbox_mode: workspace-write and ' if mode == 'read-only' else ''}{remedy}"


def _text_of(output: object) -> str:
    """A script that calls tools prints their results as JSON, in which line ends are escaped."""
    if isinstance(output, str):
        return output
    return "\n".join(as_text(as_object(block).get("text")) for block in as_list(output)).replace("\\n", "\n")
