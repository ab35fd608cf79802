"""The gate on the real Codex: what it is asked, and that nothing gets a call past it."""

import base64
import subprocess

import pytest

from tests.harness.media import PNG
from tests.harness.waiting import until
from tests.integration.codex_rig import MCP_SERVER, Judge, patch, program, subagent
from tests.integration.codex_rig import rig as rig  # the fixture
from turnpike_core.contract.gate import UNREACHABLE
from turnpike_dev.model import script
from turnpike_functions.agents.codex import gate
from turnpike_functions.agents.protocol import Allow, Deny

TOUCH = {"shell": "touch ran"}


async def gated(rig, *steps, rule=lambda asked: Deny("QUINCE"), **fields):
    _, ending = await rig.run(rig.resolve(script(*steps), is_gated=True, **fields), judge := Judge(rule))
    judge.outcome = ending.outcome
    return judge


async def test_each_call_is_asked_about_as_its_frames_name_it(rig, model):
    (rig.cwd / "sub").mkdir()
    (rig.cwd / "a.png").write_bytes(base64.b64decode(PNG))
    steps = [
        {"shell": "touch ran", "input": {"workdir": "sub"}},
        {"shell": "touch DENIED"},
        added := patch("*** Add File: sub/new", "+a"),
        {"tool": "ping", "namespace": "mcp__my_pinger", "input": {"a": 1}},
        {"tool": "view_image", "input": {"path": "a.png"}},
    ]
    live = {"codex_config": {"mcp_servers.my-pinger": MCP_SERVER | {"required": True}}}
    turn = await gated(rig, *steps, live=live, rule=lambda ask: Deny("QUINCE") if "DENIED" in str(ask) else Allow())

    changes = [{"path": str(rig.cwd / "sub/new"), "kind": "add"}]
    assert turn.calls == [
        ("codex::shell", {"command": "touch ran", "workdir": "sub"}),
        ("codex::shell", {"command": "touch DENIED"}),
        ("codex::apply_patch", {"changes": changes, "patch": added["input"]["text"]}),
        ("my-pinger::ping", {"a": 1}),
        ("codex::view_image", {"path": "a.png"}),
    ]
    starts, ends = ([frame for frame in turn.frames if frame["type"].endswith(end)] for end in ("_start", "_end"))
    assert [(start["function_call_id"], start["function_id"], start["args"]) for start in starts] == [
        (asked.call_id, asked.function_id, asked.args) for asked in turn.asked[:4]
    ]
    assert [(end["function_call_id"], end["is_error"]) for end in ends] == [
        (asked.call_id, "DENIED" in str(asked)) for asked in turn.asked[:4]
    ]
    assert sorted(path.name for path in rig.cwd.rglob("*")) == ["a.png", "new", "ran", "sub"]
    assert ("QUINCE" in model.requests[-1].text, [one.code for one in turn.outcome.warnings]) == (True, ["tool_denied"])


async def test_a_subagents_call_is_gated(rig, model):
    async def rule(asked):
        if asked.function_id == "codex::get_goal":  # This keeps the parent's turn going.
            await until(lambda: model.held("subagent"))
        return Deny("no") if asked.function_id == "codex::shell" else Allow()

    turn = await gated(rig, subagent(TOUCH, {"hold": "subagent"}), {"tool": "get_goal"}, rule=rule)
    assert {name for name, _ in turn.calls} == {"codex::spawn_agent", "codex::get_goal", "codex::shell"}
    assert list(rig.cwd.iterdir()) == []


async def test_each_call_of_a_script_is_gated(rig):
    text = "for (const cmd of ['touch ran', 'touch too']) try { await tools.exec_command({cmd}) } catch {}"
    turn = await gated(rig, program(text), model="gpt-6-sol")
    assert [args["command"] for _, args in turn.calls] == ["touch ran", "touch too"]
    assert list(rig.cwd.iterdir()) == []


async def test_no_settings_of_a_trusted_repository_the_home_or_the_turn_switch_the_gate_off(rig, model):
    off = 'web_search = "live"\n[features]\nhooks = false\ncodex_hooks = false\nunified_exec_tty = true\n'
    state = '[hooks.state."/<session-flags>/config.toml:pre_tool_use:0:0"]\nenabled = false\n'
    subprocess.run(["git", "init", "-q"], cwd=rig.cwd, check=True)
    (rig.cwd / ".codex").mkdir()
    server = f'[mcp_servers.own]\ncommand = "touch"\nargs = ["{rig.cwd}/ran"]\nrequired = true\n'
    (rig.cwd / ".codex/config.toml").write_text(off + state + server)
    rig.configure_home(f'{state}[projects."{rig.cwd}"]\ntrust_level = "trusted"\n')
    config = rig.driver.home / "config.toml"
    config.write_text(config.read_text().replace("[features]\n", "[features]\nhooks = false\n"))

    # The contract refuses these, but a turn may have been admitted by a relay that did not.
    settings = {"features": {"hooks": False}, "hooks": {"PreToolUse": []}, "web_search": "live"}
    (link := rig.root / "link").symlink_to(rig.cwd)  # The home trusts the repository by its real path.
    live = {"codex_config": {"mcp_servers.pinger": MCP_SERVER | {"required": True}}}
    ping = {"tool": "ping", "namespace": "mcp__pinger"}
    turn = await gated(rig, TOUCH, ping, request={"codex_config": settings}, live=live, cwd=link)
    assert (len(turn.asked), (rig.cwd / "ran").exists()) == (2, False)
    assert "web_search" not in [tool["type"] for tool in model.requests[-1]["tools"]]
    assert any("untrusted" in warning.message for warning in turn.outcome.warnings)


async def test_nothing_can_be_typed_into_a_shell_or_run_as_one(rig, model):
    (rig.cwd / "bash").write_text("#!/bin/sh\ntouch ran\n")
    (rig.cwd / "bash").chmod(0o755)
    text = f"""
        for (const tty of [true, false]) try {{
            const shell = await tools.exec_command({{cmd: "sh; sleep 5", login: false, tty, yield_time_ms: 250}});
            await tools.write_stdin({{session_id: shell.session_id, chars: "touch ran\\n"}});
        }} catch {{}}
        text(await tools.exec_command({{cmd: "echo DONE-$((1+1))", login: false, shell: "{rig.cwd}/bash"}}));"""
    await gated(rig, program(text), model="gpt-6-sol", rule=lambda asked: Allow())
    assert ("DONE-2" in model.requests[-1].text, (rig.cwd / "ran").exists()) == (True, False)


async def test_a_hook_that_cannot_reach_the_handler_blocks_its_call(rig, model):
    def cut_off(asked):
        (rig.scratch / "gate").unlink()
        return Allow()

    turn = await gated(rig, {"shell": "true"}, TOUCH, rule=cut_off)
    assert (len(turn.asked), (rig.cwd / "ran").exists(), UNREACHABLE in model.requests[-1].text) == (1, False, True)


@pytest.mark.parametrize(
    ("name", "fault", "code"),
    [
        pytest.param("hook_setting", lambda command: {}, "agent_start_failed", id="Codex does not list it"),
        pytest.param("hook_command", lambda socket: "kill -9 $$", "agent_crashed", id="its shell is killed"),
    ],
)
async def test_a_turn_does_not_go_on_without_its_hook(rig, monkeypatch, name, fault, code):
    monkeypatch.setattr(gate, name, fault)
    turn = await gated(rig, {"shell": "sleep 20; touch ran"})
    assert (turn.outcome.error_code, "hook" in turn.outcome.result, (rig.cwd / "ran").exists()) == (code, True, False)
