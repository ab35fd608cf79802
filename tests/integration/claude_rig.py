"""The rig for Claude Code."""

import sys
from textwrap import indent

import pytest

from tests.harness.agents import AgentRig
from turnpike_dev.model import script

FAKE_CLI = """
import json, sys
def say(line):
    print(json.dumps(line), flush=True)
for frame in map(json.loads, sys.stdin):
    if frame["type"] == "control_request" and frame["request"]["subtype"] == "initialize":
        say({"type": "control_response", "response": {"subtype": "success", "request_id": frame["request_id"]}})
    elif frame["type"] == "user":"""


class Rig(AgentRig):
    def resolve(self, prompt="hi", *, request=None, **fields):
        return super().resolve(prompt, request={"allowed_tools": ["Bash"]} | (request or {}), **fields)

    def fake_cli(self, on_prompt):
        """The configuration for a CLI that starts as the real one does, and runs this Python when it is prompted."""
        (cli := self.root / "fake").write_text(f"#!{sys.executable}\n{FAKE_CLI}\n{indent(on_prompt, ' ' * 8)}\n")
        cli.chmod(0o755)
        return {"claude_executable": str(cli)}


def tool(name, /, **arguments):
    """A step of a script that calls one of the CLI's tools."""
    return {"tool": name, "input": arguments}


def subagent(*steps, background):
    task = {"description": "help", "prompt": script(*steps), "run_in_background": background}
    return tool("Agent", subagent_type="general-purpose", **task)


@pytest.fixture
async def rig(tmp_path, model):
    async with Rig.open("claude", tmp_path, model) as rig:
        yield rig
