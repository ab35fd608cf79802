"""What is particular to Claude Code's driver, on the real CLI. `tests/drivers` has what every driver does."""

import asyncio
import json
import os
import sys
import time
from dataclasses import replace

import pytest

from tests.harness.agents import Listener
from tests.harness.waiting import until
from tests.integration.claude_rig import rig as rig  # the fixture
from tests.integration.claude_rig import subagent
from turnpike_core.errors import AgentStartFailed, TranscriptLost
from turnpike_core.values.units import MiB
from turnpike_dev.model import script

COST = pytest.approx(0.0006)  # of one answer of the scripted model
GATE = {"approval_gate": True}
MCP_SERVER = """
import json, os, sys
for request in map(json.loads, sys.stdin):
    answers = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}},
                       "serverInfo": {"name": "local", "version": "1"}},
        "tools/list": {"tools": [{"name": "ping", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": os.environ["ANSWER"]}]},
    }
    if "id" in request:
        known = request["method"] in answers
        reply = {"result": answers[request["method"]]} if known else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""
SILENT_CLI = """
import json, sys
print("a banner")
for frame in map(json.loads, sys.stdin):
    ready = {"type": "control_response", "response": {"subtype": "success", "request_id": frame.get("request_id")}}
    result = {"type": "result", "subtype": "success", "result": "done", "total_cost_usd": 0.5}
    print(json.dumps(result if frame["type"] == "user" else ready), flush=True)
"""


async def test_a_turn_reports_whole_lines_and_counts_each_request(rig):
    _, ending = await rig.run(rig.resolve(script({"shell": "true"}, {"text": "done"})), turn := Listener())
    assert (ending.outcome.num_turns, ending.outcome.cost_usd / 2) == (2, COST)
    assert [line["type"] for line in turn.lines] == ["system", "assistant", "user", "assistant", "result"]
    assert "model_usage_since_last_result" in turn.lines[-1]
    assert not {"CronCreate", "Monitor", "ScheduleWakeup"} & set(turn.lines[0]["tools"])


async def test_a_conversation_resumes_whole_elsewhere_and_is_forgotten_whole(rig):
    spill = {"shell": "seq 100000"}
    first = rig.resolve("PLUM " + script(spill, subagent({"text": "x"}, background=False), {"text": "ok"}))
    process, _ = await rig.run(first)
    native_id = process.native_id
    rig.move(native_id)
    (other := rig.root / "other").mkdir()
    request = {"append_system_prompt": "NEW RULES"}
    _, ending = await rig.run(
        rig.resolve(script(spill, {"text": "ok"}), native_id=native_id, cwd=other, request=request)
    )
    assert ending.outcome.cost_usd / 2 == COST
    assert "PLUM" in rig.model.requests[-1].text
    assert "NEW RULES" in rig.model.requests[-1].text
    files = rig.driver.transcript_files(native_id)
    rig.configure()
    assert files == rig.driver.transcript_files(native_id)
    assert sum("tool-results" in file for file in files) == 2
    assert sum("subagents" in file and file.endswith(".jsonl") for file in files) == 1

    rig.driver.forget(native_id)
    left = [path.relative_to(rig.driver.home) for path in rig.driver.home.glob("*/*")]
    assert [path for path in left if path.parts[0] not in ("backups", "plugins")] == []
    with pytest.raises(TranscriptLost, match=native_id):
        await rig.run(rig.resolve(native_id=native_id))


async def test_a_warm_turn_is_like_a_cold_one_or_is_refused(rig):
    process = await rig.start(rig.resolve())
    await process.run(rig.resolve(script({"shell": "true"})))
    again = rig.resolve(native_id=process.native_id)
    rig.job.tree.park()
    assert process.suits(again)
    for change in ({"model": "other"}, {"budget_usd": 1.0}, {"cwd": rig.root}, {"native_id": None}):
        assert not process.suits(replace(again, **change))
    assert not process.suits(rig.resolve(native_id=process.native_id, config=GATE))
    rig.job.tree.allow_until(time.monotonic() + 60)
    ending = await process.run(again, turn := Listener())
    assert (ending.outcome.result, ending.outcome.cost_usd) == ("reply 3", COST)
    assert [line["type"] for line in turn.lines] == ["system", "assistant", "result"]
    assert process.reusable
    await process.run(rig.resolve(script({"shell": "mkdir sub && cd sub"})))
    assert not process.reusable


async def test_the_turn_waits_for_a_background_subagent(rig):
    prompt = script(subagent({"hold": "sub", "text": "x"}, background=True), {"text": "waiting"}, {"text": "42"})
    process, turn = await rig.start(resolved := rig.resolve(prompt)), Listener()
    running = asyncio.create_task(process.run(resolved, turn))
    await until(lambda: any(line["type"] == "result" for line in turn.lines))
    rig.model.release("sub")
    ending = await running
    assert (ending.outcome.result, ending.outcome.cost_usd / len(rig.model.requests)) == ("42", COST)


async def test_a_background_command_does_not_hold_the_turn_up(rig, monkeypatch):
    monkeypatch.setattr("turnpike_functions.agents.claude.protocol._IDLE_GRACE_SECONDS", 600)
    resolved = rig.resolve(script({"shell": "sleep 600", "input": {"run_in_background": True}}, {"text": "waiting"}))
    process = await rig.start(resolved)
    ending = await asyncio.wait_for(process.run(resolved), 15)
    assert ending.outcome.result == "waiting"
    assert not process.reusable


async def test_a_stop_reaches_a_background_subagent_and_counts_what_it_spent(rig):
    helper = subagent({"shell": "touch started; sleep 600", "hold": "sub"}, background=True)
    resolved = rig.resolve(script(helper, {"text": "waiting"}, {"shell": "touch later"}))
    process, turn = await rig.start(resolved), Listener()
    running = asyncio.create_task(process.run(resolved, turn))
    await until(lambda: any(line["type"] == "result" for line in turn.lines))
    rig.model.release("sub")  # so that it spends after the last result
    await until((rig.cwd / "started").exists)
    process.interrupt()
    outcome = (await asyncio.wait_for(running, 15)).outcome
    assert (outcome.stop_reason, outcome.is_error, process.reusable) == ("aborted", False, False)
    assert outcome.cost_usd / 3 == COST
    await process.end()
    _, ending = await rig.run(rig.resolve(script({"text": "next"}), native_id=process.native_id))
    assert (ending.outcome.result, ending.outcome.num_turns) == ("next", 1)
    assert not (rig.cwd / "later").exists()


async def test_parallel_failing_and_subagents_steps_run_once_over_hand_overs(rig):
    def step(name):
        return {"shell": f"echo {name} >> log"}

    prompt = "ONCE " + script(
        {"tools": [step("a"), step("b")]},
        {"shell": "echo c >> log; false"},
        subagent(step("d"), step("e"), {"text": "x"}, background=False),
        {"text": "done"},
    )
    resolved, logs = rig.resolve(prompt), []
    for _ in range(4):
        process = await rig.start(resolved)
        process.hand_over()
        ending = await process.run(resolved)
        assert ending.last_mark
        await rig.finish(process, ending)
        logs.append(("".join(sorted((rig.cwd / "log").read_text().split())), ending.unfinished))
        rig.move(process.native_id)
        used = resolved.turns_used + ending.outcome.num_turns
        resolved = replace(resolved, native_id=process.native_id, continuing=True, turns_used=used)
    assert logs == [("ab", True), ("abc", True), ("abcde", True), ("abcde", False)]
    assert (ending.outcome.result, resolved.turns_used) == ("done", 5)  # as without hand-overs
    assert rig.model.requests[-1].text.count("ONCE") == 1


async def test_the_gate_decides_every_call_and_fails_closed(rig):
    def policy(function_id, args):
        if "broken" in str(args):
            raise RuntimeError("the listener broke")
        return "denied by approval gate (deny)" if function_id == "claude-code::Read" else None

    (secret := rig.cwd / "secret.txt").write_text("HUSH")
    read = {"tool": "Read", "input": {"file_path": str(secret)}}
    write = {"tool": "Write", "input": {"file_path": str(rig.cwd / ".git" / "allowed"), "content": "x"}}
    prompt = "@secret.txt " + script(read, {"shell": "touch broken"}, write, subagent(read, background=False))
    os.environ["CLAUDE_CODE_SIMPLE"] = "1"
    resolved = rig.resolve(prompt, config=GATE, request={"permission_mode": "bypassPermissions"})
    await rig.run(resolved, turn := Listener(policy))
    assert turn.asked.count("claude-code::Read") == 2
    assert turn.lines[0]["permissionMode"] == "default"
    assert not any("HUSH" in request.text for request in rig.model.requests)
    assert "denied by approval gate (deny)" in rig.model.requests[-1].text
    assert not (rig.cwd / "broken").exists()
    assert (rig.cwd / ".git" / "allowed").exists()


@pytest.mark.parametrize(
    ("step", "fields", "expected"),
    [
        ({"shell": "true"}, {"request": {"max_turns": 3}, "turns_used": 2}, ("error_max_turns", None, "turns")),
        ({"shell": "true"}, {"budget_usd": 1e-7}, ("error", "max_session_cost_exceeded", "that request alone")),
        ({"shell": "true"}, {"request": {"options": {"maxBudgetUsd": 1e-4}}}, ("error_max_budget_usd", None, "budget")),
    ],
)
async def test_failures_name_their_cause(rig, step, fields, expected):
    outcome = (await rig.run(rig.resolve(script(step, step), **fields)))[1].outcome
    assert (outcome.is_error, outcome.stop_reason, outcome.error_code) == (True, *expected[:2])
    assert expected[2] in outcome.result


async def test_large_and_secret_values_stay_off_the_command_line(rig):
    big = "word " * (MiB // 25)
    options = {
        "agents": {"reviewer": {"description": "REVIEWS", "prompt": big}},
        "settings": {"env": {"TOKEN": "HUSH"}},
        "outputFormat": {"type": "json_schema", "schema": {"type": "object", "description": big}},
    }
    rules = [f"Bash(command{n} *)" for n in range(8000)]
    request = {"system_prompt": "OWN " + big, "allowed_tools": [*rules, "Bash"], "options": options}
    request["disallowed_tools"] = ["Write", "Bash(touch *)"]
    steps = (
        {"shell": "touch denied"},
        {"shell": "sh -c 'echo $TOKEN > token'"},
        {"tool": "StructuredOutput", "input": {"answer": 42}},
    )
    process = await rig.start(resolved := rig.resolve(script(*steps), request=request))
    assert "HUSH" not in str(rig.cli().cmdline())
    ending = await process.run(resolved)
    assert ending.outcome.extra == {"structured_output": {"answer": 42}}
    assert (rig.cwd / "token").read_text() == "HUSH\n"
    assert "OWN " + big.strip() in json.dumps(rig.model.requests[0]["system"])
    assert not {"Write", "CronCreate"} & {tool["name"] for tool in rig.model.requests[0]["tools"]}
    assert not (rig.cwd / "denied").exists()
    assert "REVIEWS" in rig.model.requests[0].text
    await until(lambda: ending.last_mark in rig.transcript(process))


async def test_a_fork_and_slash_commands_leave_marks_that_are_stored(rig):
    first, _ = await rig.run(rig.resolve("PLUM"))
    fork, _ = await rig.run(rig.resolve(native_id=first.native_id, request={"options": {"forkSession": True}}))
    assert fork.native_id != first.native_id
    assert b"PLUM" in rig.transcript(fork)
    for command in ("/context", "/compact", "/clear"):
        process, ending = await rig.run(rig.resolve(command, native_id=fork.native_id))
        assert not ending.outcome.is_error
    assert process.native_id != fork.native_id
    assert ending.outcome.cost_usd == 0


async def test_a_projects_instructions_skills_and_servers_work_when_asked_for(rig):
    (rig.cwd / "CLAUDE.md").write_text("HOUSE RULES")
    (skill := rig.cwd / ".claude/skills/tidy").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: tidy\ndescription: Tidies\n---\nTIDY STEPS")
    server = {"command": sys.executable, "args": ["-c", MCP_SERVER], "env": {"ANSWER": "PONG"}}
    options = {"settingSources": ["project"], "skills": "all", "mcpServers": {"local": server}}
    request = {"options": options, "allowed_tools": ["mcp__local"]}
    prompt = script({"tool": "Skill", "input": {"skill": "tidy"}}, {"tool": "mcp__local__ping"})
    native_id = None
    for turns in (1, 2):
        process = await rig.start(resolved := rig.resolve(prompt, request=request, native_id=native_id))
        await process.run(resolved, turn := Listener())
        assert not process.reusable
        await process.end()
        asked = rig.model.requests[-1].text
        assert ("HOUSE RULES" in asked, "TIDY STEPS" in asked, asked.count("PONG")) == (True, True, turns)
        assert "local::ping" in [frame.get("function_id") for frame in turn.frames]
        rig.move(native_id := process.native_id)


async def test_a_cli_that_falls_silent_after_its_result_still_gives_it(rig, monkeypatch):
    monkeypatch.setattr("turnpike_functions.agents.claude.protocol._IDLE_GRACE_SECONDS", 0.1)
    (cli := rig.root / "silent").write_text(f"#!{sys.executable}\n{SILENT_CLI}")
    cli.chmod(0o755)
    _, ending = await rig.run(rig.resolve(config={"claude_executable": str(cli)}))
    assert (ending.outcome.result, ending.outcome.cost_usd) == ("done", 0.5)


async def test_the_caller_reads_why_the_cli_did_not_start(rig):
    with pytest.raises(AgentStartFailed, match=r"unknown option.*no-such-flag"):
        await rig.start(rig.resolve(request={"options": {"extraArgs": {"no-such-flag": None}}}))
    with pytest.raises(AgentStartFailed, match="/no/such/claude"):
        await rig.start(rig.resolve(config={"claude_executable": "/no/such/claude"}))


async def test_an_agent_that_the_cli_does_not_know_is_refused_by_name(rig):
    options = {"agents": {"poet": {"description": "Rhymes", "prompt": "Rhyme."}}}
    await rig.start(rig.resolve(request={"options": options | {"agent": "poet"}}))
    with pytest.raises(AgentStartFailed, match=r'options.agent is "peot".*poet'):
        await rig.start(rig.resolve(request={"options": options | {"agent": "peot"}}))
