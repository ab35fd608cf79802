"""The hook's command blocks a call in the one way that Codex heeds, unless the handler has allowed it."""

import asyncio
import sys
import tempfile
from pathlib import Path

import pytest

from tests.harness.waiting import until
from turnpike_core.contract.gate import UNREACHABLE
from turnpike_functions.agents.codex import gate

BLOCKED = (2, UNREACHABLE)


@pytest.fixture
async def handler():
    with tempfile.TemporaryDirectory() as folder:  # A test's own directory has too long a path for a socket.
        socket = gate.HookSocket(path := Path(folder, "gate"), max_bytes=1 << 20)
        socket.path, socket.heard = path, []
        socket.serving = asyncio.create_task(socket.run(print, socket.heard.append))
        await until(path.exists)
        yield socket
        socket.serving.cancel()
        await asyncio.wait([socket.serving])


async def run_hook(path, question=b'{"tool_name":\n"Bash"}', seconds=30):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    shell = await asyncio.create_subprocess_shell(gate.hook_command(path, seconds), **pipes)
    output, said = await shell.communicate(question)
    assert output == b""  # Codex would read it as a decision, and runs the call after most of those.
    return shell.returncode, said.decode().strip()


@pytest.mark.parametrize(
    ("result", "expected"),
    [({"denial": None}, (0, "")), ({"denial": "allow"}, (2, "allow")), ({"denial": ""}, BLOCKED), ({}, BLOCKED)],
)
async def test_only_an_allow_lets_the_call_run(handler, result, expected):
    running = asyncio.create_task(run_hook(handler.path))
    await until(lambda: handler.heard)
    assert handler.heard[0]["params"] == {"tool_name": "Bash"}
    assert handler.intercept_from_protocol({"id": handler.heard[0]["id"], "result": result})
    assert await running == expected


@pytest.mark.parametrize("question", [b"not JSON", b'{"a": "%s"}' % (b"x" * (3 << 20))], ids=["junk", "too long"])
async def test_a_question_that_cannot_be_read_is_blocked(handler, question):
    assert (await run_hook(handler.path, question), handler.heard) == (BLOCKED, [])


async def test_a_hook_gives_up_before_codex_would_and_its_question_is_withdrawn(handler):
    assert await run_hook(handler.path, seconds=0.2) == BLOCKED
    await until(lambda: len(handler.heard) == 2)
    assert handler.heard[1]["params"] == {"requestId": handler.heard[0]["id"]}
    assert gate.hook_setting("")["hooks.PreToolUse"][0]["hooks"][0]["timeout"] > 100 * gate.VERDICT_SECONDS


async def test_a_handler_that_goes_away_blocks_the_call(handler):
    running = asyncio.create_task(run_hook(handler.path))
    await until(lambda: handler.heard)
    handler.serving.cancel()
    assert await running == BLOCKED


async def test_a_program_that_does_not_start_blocks_the_call(handler, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    status, said = await run_hook(handler.path)
    assert (status, said.endswith(UNREACHABLE)) == (2, True)
