"""The driver, when what runs as Claude Code prints junk, prints without end, or does not answer."""

import asyncio
import os

import pytest

from tests.integration.claude_rig import rig as rig  # the fixture
from turnpike_core.errors import AgentCrashed, AgentStartFailed

RESULT = """
say({"type": "result", "subtype": "success", "result": "done"})
say({"type": "system", "subtype": "session_state_changed", "state": "idle"})
"""


async def test_odd_control_frames_and_ids_do_not_stop_the_driver_from_answering(rig):
    config = rig.fake_cli(
        """
for odd in (None, 5, [], {}, {"request_id": []}):
    for kind in ("control_request", "control_response", "control_cancel_request"):
        say({"type": kind, "request_id": odd, "request": odd, "response": odd})
say({"type": "system", "subtype": "init", "session_id": "../../elsewhere"})
say({"type": "control_request", "request_id": "real", "request": {"subtype": "unheard_of"}})
assert json.loads(sys.stdin.readline())["response"]["request_id"] == "real"
"""
        + RESULT
    )
    process, ending = await rig.run(rig.resolve(config=config))
    assert (ending.outcome.result, "elsewhere" in process.native_id) == ("done", False)


async def test_a_cli_that_asks_without_reading_the_answers_is_a_named_error(rig):
    rig.use_machine("b", max_line_bytes=100_000)
    ask = 'say({"type": "control_request", "request_id": str(n), "request": {"subtype": "x" * 1000}})'
    with pytest.raises(AgentCrashed, match="without waiting"):
        await rig.run(rig.resolve(config=rig.fake_cli(f"for n in range(50_000): {ask}")))


async def test_a_cli_that_never_says_how_its_servers_are_still_ends_its_turn(rig):
    init = 'say({"type": "system", "subtype": "init", "mcp_servers": [{"name": "slow", "status": "pending"}]})'
    _, ending = await rig.run(rig.resolve(config=rig.fake_cli(init + RESULT)))
    assert [warning.code for warning in ending.outcome.warnings] == ["mcp_server_failed"]


async def test_a_cli_that_never_takes_its_rules_does_not_start(rig, monkeypatch):
    monkeypatch.setattr("turnpike_functions.agents.claude.start._STEP_SECONDS", 0.1)
    request = {"allowed_tools": [f"Bash(command{n})" for n in range(2000)]}
    with pytest.raises(AgentStartFailed, match="no answer"):
        await asyncio.wait_for(rig.start(rig.resolve(config=rig.fake_cli("pass"), request=request)), 30)


async def test_a_login_check_that_never_answers_is_a_problem_with_a_name(rig, monkeypatch):
    monkeypatch.setattr("turnpike_functions.agents.claude.login._ANSWER_SECONDS", 0.1)
    del os.environ["ANTHROPIC_API_KEY"]
    (cli := rig.root / "stuck").write_text("#!/bin/sh\nexec sleep 600\n")
    cli.chmod(0o755)
    assert "gave no answer" in await rig.problem(str(cli))
