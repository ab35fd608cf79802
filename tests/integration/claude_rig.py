"""Machines with the real Claude Code CLI, and a stand-in for the turn that its driver reports to."""

import os
import shutil
import sys
import tempfile
import uuid
from contextlib import AsyncExitStack
from pathlib import Path
from textwrap import indent
from unittest import mock

import psutil
import pytest

from tests.harness.waiting import until
from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import TurnSpec
from turnpike_dev.environment import agent_environment
from turnpike_dev.model import ScriptedModel
from turnpike_functions.agents.base import Launch
from turnpike_functions.agents.claude import ClaudeAgent
from turnpike_functions.guard import Guard

FAKE_CLI = """
import json, sys
def say(line):
    print(json.dumps(line), flush=True)
for frame in map(json.loads, sys.stdin):
    if frame["type"] == "control_request" and frame["request"]["subtype"] == "initialize":
        say({"type": "control_response", "response": {"subtype": "success", "request_id": frame["request_id"]}})
    elif frame["type"] == "user":"""


class Turn:
    def __init__(self, policy=lambda function_id, args: None):
        self.lines, self.frames, self.asked, self.policy = [], [], [], policy

    def emit(self, line, frames):
        self.lines.append(line)
        self.frames += frames

    async def denial(self, function_id, args):
        self.asked.append(function_id)
        return self.policy(function_id, args)


class Rig:
    def __init__(self, root, model, guard, stack):
        self.root, self.model, self.guard, self.stack = root, model, guard, stack
        self.cwd = root / "work"
        self.cwd.mkdir()
        self.use_machine("a")

    def use_machine(self, name, **settings):
        os.environ.clear()
        os.environ.update(agent_environment(self.root / name, self.model.url))
        self.agent = ClaudeAgent(Settings(**settings))

    def move(self, native_id):
        """Carry a conversation's files to a machine that has nothing else."""
        old, files = self.agent.home, self.agent.transcript_files(native_id)
        self.use_machine(uuid.uuid4().hex)
        for file in files:
            (self.agent.home / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(old / file, self.agent.home / file)
        shutil.rmtree(old)

    def launch(self, prompt="hi", *, config=None, iii_context=None, request=None, **fields):
        request = {"allowed_tools": ["Bash"]} | (request or {})
        spec = TurnSpec(
            prompt=prompt, request=request, config=config or {}, iii_context=iii_context, engine_url="ws://127.0.0.1:9"
        )
        return Launch(spec, **{"cwd": self.cwd} | fields)

    async def start(self, launch):
        self.scratch = Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self.tree = self.guard.new_tree()
        self.stack.push_async_callback(self.tree.end)
        process = await self.agent.start(launch, self.tree, self.scratch)
        self.stack.push_async_callback(process.close)
        self.stack.push_async_callback(self.tree.end)
        return process

    async def end(self, process):
        await self.tree.end()
        await process.close()

    async def run(self, launch, turn=None):
        process = await self.start(launch)
        ending = await process.run(launch, turn or Turn())
        if ending.last_mark:
            await until(lambda: ending.last_mark in self.transcript(process))
        await self.end(process)
        return process, ending

    def transcript(self, process):
        files = self.agent.transcript_files(process.native_id)
        return (self.agent.home / files[0]).read_bytes() if files else b""

    def fake_cli(self, on_prompt):
        """The configuration for a CLI that starts as the real one does, and runs this Python when it is prompted."""
        (cli := self.root / "fake").write_text(f"#!{sys.executable}\n{FAKE_CLI}\n{indent(on_prompt, ' ' * 8)}\n")
        cli.chmod(0o755)
        return {"claude_executable": str(cli)}

    def cli(self):
        (cli,) = (child for child in psutil.Process().children() if str(self.scratch) in str(child.environ()))
        return cli


def tool(name, /, **arguments):
    """A step of a script that calls one of the CLI's tools."""
    return {"tool": name, "input": arguments}


@pytest.fixture
async def rig(tmp_path):
    with ScriptedModel() as model, mock.patch.dict(os.environ):
        async with Guard.start() as guard, AsyncExitStack() as stack:
            yield Rig(tmp_path, model, guard, stack)
