"""A Codex turn that ran without something says so, and the remedy that it names works."""

import json
import re
import subprocess

import pytest

from tests.harness.media import PNG
from tests.harness.waiting import until
from tests.integration.codex_rig import MCP_SERVER, WRITING_MCP_SERVER
from tests.integration.codex_rig import rig as rig  # the fixture
from turnpike_dev.model import script

COMMIT = {"shell": "git commit -q --allow-empty -m work; echo finished"}


def only_warning(turn, code):
    [warning] = turn.outcome.warnings
    assert (warning.code, turn.outcome.is_error) == (code, False)
    return warning.message


@pytest.mark.parametrize("subdirectory", ["", "src"])
async def test_a_denied_commit_names_a_remedy_that_works(rig, subdirectory):
    subprocess.run(["git", "init", "-q"], cwd=rig.cwd, check=True)
    rig.cwd /= subdirectory
    rig.cwd.mkdir(exist_ok=True)
    config = {"sandbox_workspace_write.exclude_slash_tmp": True}
    denied = await rig.turn(script(COMMIT), codex_config=config)
    remedy = json.loads(re.search(r"additional_directories: (\[.*?\])", only_warning(denied, "tool_denied"))[1])
    assert remedy == ["../.git" if subdirectory else ".git"]

    allowed = await rig.turn(script(COMMIT), denied.thread, codex_config=config, additional_directories=remedy)
    assert allowed.outcome.warnings == []
    assert subprocess.check_output(["git", "log", "--format=%s"], cwd=rig.cwd) == b"work\n"


async def test_each_kind_of_denial_is_named_once(rig, model):
    connect = f"python3 -c 'import socket; socket.create_connection((\"127.0.0.1\", {model.url.split(':')[-1]}))'"
    steps = [
        {"shell": "touch a"},
        {"shell": "touch b"},
        {"shell": connect},
        {"shell": "true", "input": {"sandbox_permissions": "require_escalated", "justification": "please"}},
        {"tool": "apply_patch", "input": {"text": "*** Begin Patch\n*** Add File: c\n+c\n*** End Patch"}},
    ]
    warnings = (await rig.turn(script(*steps), sandbox_mode="read-only")).outcome.warnings
    expected = ["write by exec_command", "network_access", "call of exec_command", "call of apply_patch"]
    for warning, words in zip(warnings, expected, strict=True):
        assert (warning.code, words in warning.message) == ("tool_denied", True)
    config = {"sandbox_workspace_write.network_access": True}
    assert (await rig.turn(script(*steps[:3], steps[4]), codex_config=config)).outcome.warnings == []


async def test_a_denial_in_a_script_is_named(rig):
    program = "text(await tools.exec_command({cmd: 'touch a', login: false}))"
    turn = await rig.turn(
        script({"tool": "exec", "input": {"text": program}}), model="gpt-6-sol", sandbox_mode="read-only"
    )
    assert "send sandbox_mode: workspace-write" in only_warning(turn, "tool_denied")


async def test_a_subagents_denial_is_named_and_its_calls_are_counted(rig, model):
    task = {"message": script({"shell": "touch a"}, {"hold": "subagent"})}
    steps = script({"tool": "spawn_agent", "namespace": "multi_agent_v1", "input": task}, {"hold": "parent"})
    live = {"codex_prices": {"*": {"input": 1, "output": 1}}, "max_session_cost_usd": 5}
    async with rig.started(steps, live=live, sandbox_mode="read-only") as turn:
        running = turn.run()
        await until(lambda: model.held("subagent"))
        model.release("parent")
        outcome = (await running).outcome
    assert ([warning.code for warning in outcome.warnings], outcome.cost_usd) == (["tool_denied"], 3 * 110 / 1e6)

    for name in ("gpt-5.5", "gpt-6-sol"):
        alone = await rig.turn(steps, live=live, model=name, codex_config={"agents.enabled": False})
        assert (alone.outcome.warnings, '"name":"collaboration"' in model.requests[-1].text) == ([], False)


async def test_an_mcp_tool_that_needs_approval_names_a_remedy_that_works(rig):
    steps = script({"tool": "ping", "namespace": "mcp__pinger"})
    denied = await rig.turn(steps, codex_config={"mcp_servers.pinger": WRITING_MCP_SERVER})
    assert re.search("pinger.ping.*default_tools_approval_mode", only_warning(denied, "tool_denied"))
    config = {"mcp_servers.pinger": WRITING_MCP_SERVER | {"default_tools_approval_mode": "approve"}}
    assert (await rig.turn(steps, codex_config=config)).outcome.warnings == []


async def test_mcp_servers_that_are_missing_or_late_are_named(rig):
    with (rig.driver.home / "config.toml").open("a") as config:
        config.write('[mcp_servers.missing]\ncommand = "/no/such/program"\n')
    assert '"missing"' in only_warning(await rig.turn("hi"), "mcp_server_failed")

    servers = {"missing": {"enabled": False}, "silent": {"command": "sleep", "args": ["20"]}}
    servers["fine"] = MCP_SERVER | {"required": True}
    assert '"silent"' in only_warning(await rig.turn("hi", codex_config={"mcp_servers": servers}), "mcp_server_failed")


@pytest.mark.parametrize(
    ("fields", "code", "words"),
    [
        ({"codex_config": {"modle": "a"}}, "settings_ignored", "codex_config: `modle`"),
        ({"codex_config": ["model"]}, "settings_ignored", "not an object"),
        ({"live": {"max_session_cost_usd": 1}}, "cost_not_counted", "codex_prices"),
        ({"images": [f"data:image/png;base64,{PNG}", "data:image/png,junk"]}, "input_not_delivered", "images.1"),
    ],
)
async def test_what_a_request_asked_for_in_vain_is_named(rig, fields, code, words):
    assert words in only_warning(await rig.turn("hi", **fields), code)


async def test_a_turn_that_lacked_nothing_has_no_warning(rig):
    (rig.cwd / "log").write_text("touch: cannot touch '.git/a': Read-only file system\nCould not resolve host: a\n")
    patch = {"text": "*** Begin Patch\n*** Update File: sandbox.py\n@@\n-a\n+b\n*** End Patch"}
    steps = script({"shell": "cat log"}, {"shell": "ls absent"}, {"tool": "apply_patch", "input": patch})
    turn = await rig.turn(steps, model="unknown-to-codex", images=[f"data:image/png;base64,{PNG}"], timeout_ms=5)
    assert (turn.outcome.is_error, turn.outcome.warnings) == (False, [])
