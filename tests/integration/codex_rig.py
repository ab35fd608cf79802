"""Drives the real Codex CLI as a handler would, in a temporary home."""

import asyncio
import os
import shutil
import sys
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from turnpike_core.agents.codex.contract import CodexRequest
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import TurnSpec
from turnpike_dev.environment import agent_environment
from turnpike_dev.model import ScriptedModel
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
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="


class Rig:
    def __init__(self, root, guard):
        self.guard = guard
        self.cwd = root / "work"
        self.cwd.mkdir()
        self.agent = CodexAgent(Settings())

    def launch(self, prompt, thread=None, *, context=None, live=None, continuing=False, model="", **request):
        spec = TurnSpec(
            prompt=prompt,
            request=CodexRequest.parse(request).model_dump(mode="json"),
            live=LiveSettings.parse(live),
            iii_context=context,
            engine_url="ws://engine.invalid",
        )
        return Launch(spec, self.cwd, model, native_id=thread, continuing=continuing, turns_used=int(continuing))

    @asynccontextmanager
    async def started(self, *args, **options):
        launch, tree = self.launch(*args, **options), self.guard.new_tree()
        turn = SimpleNamespace(lines=[], frames=[], tree=tree, process=None)
        turn.emit = lambda line, frames: (turn.lines.append(line), turn.frames.extend(frames))
        turn.run = lambda: asyncio.create_task(turn.process.run(launch, turn))
        with tempfile.TemporaryDirectory() as scratch:
            turn.scratch = Path(scratch)
            try:
                turn.process = await self.agent.start(launch, tree, turn.scratch)
                yield turn
            finally:
                await tree.end()
                if turn.process:
                    await turn.process.close()

    async def turn(self, *args, **options):
        async with self.started(*args, **options) as turn:
            turn.ending = await turn.run()
        turn.outcome, turn.thread = turn.ending.outcome, turn.process.native_id
        return turn

    def rollout(self, thread):
        return self.agent.home / self.agent.transcript_files(thread)[0]


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model


@pytest.fixture
async def rig(tmp_path, model):
    with mock.patch.dict(os.environ, agent_environment(tmp_path / "home", model.url), clear=True):
        async with Guard.start() as guard:
            yield Rig(tmp_path, guard)


def files_holding(home, text):
    return [path for path in home.rglob("*") if path.is_file() and not path.is_symlink() and text in path.read_bytes()]


def move_to_another_home(rig, thread):
    old, new = rig.agent.home, rig.agent.home.with_name(f"{rig.agent.home.name}-elsewhere")
    for name in ["config.toml", *rig.agent.transcript_files(thread)]:
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(old / name, new / name)
    shutil.rmtree(old)
    os.environ["CODEX_HOME"] = str(new)
    rig.agent = CodexAgent(Settings())


def use_fake_cli(rig, body, **settings):
    path = rig.cwd.with_name("fake-codex")
    path.write_text(f'#!/bin/sh\n[ "$1" = exec ] || exit 2\ncat >/dev/null\n{body}\n')
    path.chmod(0o755)
    rig.agent = CodexAgent(Settings(codex_executable=str(path), **settings))
