"""A turn of the real Claude Code CLI that ran without something says so."""

import asyncio
import time

from tests.harness.agents import Listener
from tests.harness.sessions import subagent
from tests.integration.claude_rig import rig as rig  # the fixture
from tests.integration.claude_rig import tool
from turnpike_dev.model import script

PYTHON = {"shell": "python3 -c 'print(1)'"}


def assert_warned(ending, *expected):
    """Each of `expected` is a code and a word of its message."""
    found = sorted((warning.code, warning.message) for warning in ending.outcome.warnings)
    assert [code for code, _ in found] == sorted(code for code, _ in expected), found
    for code, word in expected:
        assert any(code == its and word in message for its, message in found), found


async def test_each_turn_of_a_warm_process_has_its_own_warnings(rig):
    request = {"allowed_tools": [], "options": {"skills": ["no-such-skill", "simplify"]}}
    skill = ("skill_missing", "no-such-skill")
    process = await rig.start(rig.resolve(request=request))
    for step, expected in (
        (PYTHON, [("tool_denied", '"Bash" was denied; allow it with allowed_tools')]),
        ({"text": "ok"}, []),
        (subagent(script(PYTHON), background=False), [("tool_denied", '"Bash"')]),
    ):
        resolved = rig.resolve(script(step), request=request, native_id=process.native_id)
        assert_warned(await process.run(resolved), skill, *expected)
        assert process.suits(resolved)
        rig.job.tree.park()
        rig.job.tree.allow_until(time.monotonic() + 600)


async def test_the_gates_denials_and_unanswered_questions_are_named(rig):
    choices = [{"label": label, "description": label} for label in "ab"]
    question = {"question": "Which port?", "header": "Port", "multiSelect": False, "options": choices}
    resolved = rig.resolve(
        script(PYTHON, tool("AskUserQuestion", questions=[question])), config={"approval_gate": True}
    )
    _, ending = await rig.run(
        resolved, Listener(lambda function_id, args: "NOT TODAY" if "Bash" in function_id else None)
    )
    assert_warned(ending, ("tool_denied", 'gate denied the tool "Bash": NOT TODAY'), ("question_unanswered", "port?"))


async def test_all_that_did_not_load_is_named(rig):
    hooks = {"SessionStart": "/no/such/hook", "PreToolUse": "exit 2"}
    options = {
        "mcpServers": {
            "missing": {"command": "/no/such/server"},
            "odd": {"type": "pigeon", "url": "coop"},
            "silent": {"command": "sleep", "args": ["600"]},
        },
        "env": {"MCP_TIMEOUT": "300"},
        "plugins": [{"type": "local", "path": "/no/such/plugin"}],
        "additionalDirectories": ["/no/such/directory", ".."],
        "agents": {"poet": {"description": "Rhymes", "prompt": "Rhyme."}},
        "tools": ["Bash", "Agent", "Bsah"],
        "permissionMode": "auto",
        "outputFormat": {"type": "json_schema", "schema": {"type": "object"}},
        "settings": {"hooks": {at: [{"hooks": [{"type": "command", "command": run}]}] for at, run in hooks.items()}},
    }
    _, ending = await rig.run(rig.resolve(script(PYTHON), request={"options": options}, model="claude-haiku-4-5"))
    assert_warned(
        ending,
        *(("mcp_server_failed", f'"{name}"') for name in options["mcpServers"]),
        ("plugin_failed", "/no/such/plugin"),
        ("directory_missing", "/no/such/directory"),
        ("tool_missing", "Bsah"),
        ("permission_mode_changed", "auto"),
        ("structured_output_missing", "outputFormat"),
        ("hook_failed", "/no/such/hook"),
        ("tool_denied", "Bash"),
    )


async def test_a_process_that_would_not_repeat_its_warning_is_not_kept(rig):
    process = await rig.start(resolved := rig.resolve(request={"options": {"settings": {"permissions": {"allow": 5}}}}))
    assert_warned(await process.run(resolved), ("settings_ignored", "permissions.allow"))
    assert not process.reusable


async def test_a_fallback_model_is_named(rig):
    rig.model.refuse(lambda request: request["model"] == rig.model.requests[0]["model"], 404)
    _, ending = await rig.run(rig.resolve())
    assert_warned(ending, ("model_fallback", rig.model.requests[-1]["model"]))


async def test_a_start_up_hook_may_print_megabytes(rig):
    hooks = {"SessionStart": [{"hooks": [{"type": "command", "command": "seq 300000"}]}]}
    async with asyncio.timeout(60):
        _, ending = await rig.run(rig.resolve(request={"options": {"settings": {"hooks": hooks}}}))
    assert (ending.outcome.result, ending.outcome.warnings) == ("reply 1", [])
