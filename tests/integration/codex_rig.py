"""The rig for Codex."""

import asyncio
import os
import shutil
import sys
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from tests.harness.agents import AgentRig, Listener
from tests.harness.waiting import until
from turnpike_dev.model import script
from turnpike_functions.agents.codex.rollout import TURN_END_MARK
from turnpike_functions.agents.protocol import Allow

_MCP_SERVER = """
import json, sys
tool = {"name": "ping", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
pong = {"content": [{"type": "text", "text": "pong"}]}
for request in map(json.loads, sys.stdin):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "", "version": ""}}
    result = {"initialize": hello, "tools/list": {"tools": [tool]}, "tools/call": pong}.get(request.get("method"), {})
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""
MCP_SERVER = {"command": sys.executable, "args": ["-c", _MCP_SERVER]}
WRITING_MCP_SERVER = MCP_SERVER | {"args": ["-c", _MCP_SERVER.replace("True}}", "False}}")], "required": True}


class Judge(Listener):
    """Keeps each question whole, and gives the verdict of `rule`, which may be a coroutine function."""

    def __init__(self, rule=lambda asked: Allow()):
        super().__init__()
        self.rule = rule

    async def gate(self, asked):
        self.asked.append(asked)
        verdict = self.rule(asked)
        return await verdict if asyncio.iscoroutine(verdict) else verdict

    @property
    def calls(self):
        return [(asked.function_id, asked.args) for asked in self.asked]


def patch(*lines):
    return {"tool": "apply_patch", "input": {"text": "\n".join(["*** Begin Patch", *lines, "*** End Patch"])}}


def program(text):
    """A step for a model in code mode."""
    return {"tool": "exec", "input": {"text": text}}


def subagent(*steps):
    return {"tool": "spawn_agent", "namespace": "multi_agent_v1", "input": {"message": script(*steps)}}


class Rig(AgentRig):
    @asynccontextmanager
    async def started(
        self, prompt, thread=None, *, context=None, live=None, continuing=False, model="", warm=False, **request
    ):
        """With `warm`, the process has had a turn already."""
        fields = {"model": model, "native_id": thread, "continuing": continuing, "turns_used": int(continuing)}
        resolved = self.resolve(prompt, request=request, live=live, iii_context=context, **fields)
        turn = Listener()
        if warm:
            turn.process = await self.start(first := self.resolve(live=live))
            await turn.process.run(first)
            resolved = replace(resolved, native_id=turn.process.native_id)
            assert await self.keeps(turn.process, resolved)
        else:
            turn.process = await self.start(resolved)
        turn.tree, turn.scratch = self.job.tree, self.scratch
        turn.run = lambda: asyncio.create_task(turn.process.run(resolved, turn))
        try:
            yield turn
        finally:
            await turn.process.end()

    async def turn(self, *args, **options):
        async with self.started(*args, **options) as turn:
            turn.ending = await turn.run()
        turn.outcome, turn.thread = turn.ending.outcome, turn.process.native_id
        return turn

    async def keeps(self, process, turn):
        await self.at_rest(process)
        return await super().keeps(process, turn)

    async def at_rest(self, process):
        """Wait, as a handler does, until the rollout has the end of the last turn."""
        await until(lambda: TURN_END_MARK in self.transcript(process).rpartition(b'"type":"task_started"')[2])

    def configure_home(self, text):
        with (self.driver.home / "config.toml").open("a") as config:
            config.write(text)

    def rollout(self, thread):
        return self.driver.home / self.driver.transcript_files(thread)[0]


@pytest.fixture
async def rig(tmp_path, model):
    async with Rig.open("codex", tmp_path, model) as rig:
        yield rig


def move_to_another_home(rig, thread):
    old, new = rig.driver.home, rig.driver.home.with_name(f"{rig.driver.home.name}-elsewhere")
    for name in ["config.toml", *rig.driver.transcript_files(thread)]:
        (new / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(old / name, new / name)
    shutil.rmtree(old)
    os.environ["CODEX_HOME"] = str(new)
    rig.configure()


def use_wrapper(rig, first):
    """Have the rig run a script that runs `first`, and then is the real CLI, which it knows as `$real`."""
    path = rig.cwd.with_name("wrapped-codex")
    path.write_text(f'#!/bin/sh\nreal={rig.driver.locate("")}\n{first}\nexec $real "$@"\n')
    path.chmod(0o755)
    rig.configure(codex_executable=str(path))


def use_only_exec(rig):
    use_wrapper(rig, '[ "$1" = exec ] && touch "$0.ran"')


def use_fake_cli(rig, body, **settings):
    path = rig.cwd.with_name("fake-codex")
    path.write_text(f'#!/bin/sh\n[ "$1" = exec ] || exit 2\ncat >/dev/null\n{body}\n')
    path.chmod(0o755)
    rig.configure(codex_executable=str(path), **settings)
