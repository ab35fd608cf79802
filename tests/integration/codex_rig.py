"""Drives the real Codex CLI as a handler would, in a temporary home."""

import asyncio
import os
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from turnpike_cli.dev.environment import agent_environment
from turnpike_core.contract.codex import CodexRequest
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.settings import Settings
from turnpike_functions.agents.base import Launch
from turnpike_functions.agents.codex import CodexAgent
from turnpike_functions.guard import Guard

_MCP_SERVER = """
import json, sys
tool = {"name": "ping", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
for request in map(json.loads, sys.stdin):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "", "version": ""}}
    result = {"initialize": hello, "tools/list": {"tools": [tool]}}.get(request.get("method"), {})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
MCP_SERVER = {"command": sys.executable, "args": ["-c", _MCP_SERVER]}


class Rig:
    def __init__(self, root, guard):
        self.guard = guard
        self.cwd = root / "work"
        self.cwd.mkdir()
        self.agent = CodexAgent(Settings())

    def launch(self, prompt, thread=None, *, context=None, live=None, continuing=False, **request):
        spec = TurnSpec(
            prompt=prompt,
            request=CodexRequest.parse(request).model_dump(mode="json"),
            live=LiveSettings.parse(live),
            iii_context=context,
            engine_url="ws://engine.invalid",
        )
        return Launch(spec, self.cwd, native_id=thread, continuing=continuing, turns_used=int(continuing))

    @asynccontextmanager
    async def started(self, *args, **options):
        launch, watch = self.launch(*args, **options), self.guard.watch()
        turn = SimpleNamespace(lines=[], frames=[], watch=watch, process=None)
        turn.emit = lambda line, frames: (turn.lines.append(line), turn.frames.extend(frames))
        turn.run = lambda: asyncio.create_task(turn.process.run(launch, turn))
        with tempfile.TemporaryDirectory() as scratch:
            try:
                turn.process = await self.agent.start(launch, watch, Path(scratch))
                yield turn
            finally:
                await watch.end()
                if turn.process:
                    await turn.process.close()

    async def turn(self, *args, **options):
        async with self.started(*args, **options) as turn:
            turn.ending = await turn.run()
        turn.outcome, turn.thread = turn.ending.outcome, turn.process.native_id
        return turn

    def rollout(self, thread):
        return self.agent.home / self.agent.transcript_files(thread)[0]


@asynccontextmanager
async def codex_rig(root, model):
    with mock.patch.dict(os.environ, agent_environment(root / "home", model.url), clear=True):
        async with Guard.start() as guard:
            yield Rig(root, guard)
