"""The gate's way into Codex: a PreToolUse hook, the settings that keep it in force, and the socket that it calls."""

import asyncio
import shlex
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import NoReturn

from turnpike_core.contract.gate import UNREACHABLE
from turnpike_core.runtime.tasks import forever
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text, parse_object
from turnpike_functions.agents.codex import hook
from turnpike_functions.agents.protocol import VERDICT_SECONDS

ASKS = "turnpike/hook"
"""The method under which a hook's question reaches the protocol, as if it were one of the server's requests."""

SETTINGS: JsonObject = {
    "features.hooks": True,
    # No hook sees what is typed into a terminal, a search that the provider runs, or a server that a skill installs.
    "features.unified_exec_tty": False,
    "web_search": "disabled",
    "features.skill_mcp_dependency_install": False,
}

_ID_PREFIX = "hook-"
_NEVER_SECONDS = 365 * 86_400  # Codex runs a call whose hook has timed out, so the hook keeps its own deadline.


def hook_command(socket: Path, seconds: float = VERDICT_SECONDS) -> str:
    """A shell command that blocks the call however the hook's program fails."""
    program = shlex.join([sys.executable, "-I", "-S", hook.__file__, str(socket), str(seconds)])
    return f"{program} || {{ [ $? = {hook.BLOCK} ] || echo {shlex.quote(UNREACHABLE)} >&2; exit {hook.BLOCK}; }}"


def hook_setting(command: str) -> JsonObject:
    return {"hooks.PreToolUse": [{"hooks": [{"type": "command", "command": command, "timeout": _NEVER_SECONDS}]}]}


def trust_setting(command: str, listed: JsonObject) -> JsonObject | None:
    """Codex skips a hook in silence unless it trusts its hash. None if the result of `hooks/list` lacks the hook."""
    for place in as_objects(listed.get("data")):
        for found in as_objects(place.get("hooks")):
            key, digest = as_text(found.get("key")), as_text(found.get("currentHash"))
            if found.get("command") == command and found.get("source") == "sessionFlags" and key and digest:
                return {"hooks.state": {key: {"enabled": True, "trusted_hash": digest}}}
    return None


class HookSocket:
    """An `Adapter` that makes each hook's question a request to the protocol, whose result has a `denial` or null."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = path, max_bytes
        self._ids = (f"{_ID_PREFIX}{number}" for number in count())
        self._waiting: dict[str, asyncio.StreamWriter] = {}

    async def run(self, to_cli: Callable[[JsonObject], None], to_protocol: Callable[[JsonObject], None]) -> NoReturn:
        self._to_protocol = to_protocol
        with closing(await asyncio.start_unix_server(self._serve, self._path, limit=self._max_bytes)):
            try:
                await forever()
            finally:
                while self._waiting:
                    self._waiting.popitem()[1].close()

    def intercept_from_cli(self, line: JsonObject) -> bool:
        return False

    def intercept_from_protocol(self, line: JsonObject) -> bool:
        if not (request_id := as_text(line.get("id"))).startswith(_ID_PREFIX):
            return False
        if writer := self._waiting.pop(request_id, None):
            denial = as_object(line.get("result")).get("denial", UNREACHABLE)
            writer.write(hook.ALLOW if denial is None else f"{denial}\n".encode(errors="replace"))
            writer.close()
        return True

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A hook that gets no answer blocks its call, as for a question that is too long or is not JSON."""
        request_id = next(self._ids)
        with closing(writer), suppress(OSError, ValueError):
            if question := parse_object(await reader.readline()):
                self._waiting[request_id] = writer
                self._to_protocol({"id": request_id, "method": ASKS, "params": question})
                await reader.read(1)
        if self._waiting.pop(request_id, None):
            self._to_protocol({"method": "serverRequest/resolved", "params": {"requestId": request_id}})
