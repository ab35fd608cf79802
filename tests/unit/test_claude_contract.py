"""Claude's requests, configuration and options."""

import re
from pathlib import Path

import pytest

from turnpike_core.agents.claude.contract import CONTRACT as CLAUDE
from turnpike_core.agents.claude.models import ClaudeConfig, ClaudeRequest
from turnpike_core.agents.claude.options import HONOURED, REFUSED
from turnpike_core.agents.claude.resolve import resolve
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import Record
from turnpike_core.errors import InvalidRequest

GATE = {"approval_gate": True}


def options(request=None, config=None, defaults=None, context=None):
    request, config = ClaudeRequest.parse(request), ClaudeConfig.parse(config)
    live = LiveSettings(options=defaults or {})
    CLAUDE.check(request, config, live)
    return resolve(request, config, live, context, gate=CLAUDE.is_gated(config, live), waits=False)


def user(content):
    return {"role": "user", "content": content, "timestamp": 0}


@pytest.mark.parametrize(
    ("request_", "prompt"),
    [
        ({"prompt": "", "messages": [user("no")], "_caller_worker_id": "w"}, ""),
        ({"prompt": None, "messages": [user("first"), user("plain"), {"role": "assistant"}]}, "plain"),
        ({"messages": [user([{"type": "text", "text": "a"}, {"type": "image"}, {"type": "x", "text": "b"}])]}, "a\nb"),
    ],
)
def test_the_prompt_is_the_field_or_the_last_user_message(request_, prompt):
    assert CLAUDE.prompt(ClaudeRequest.parse(request_)) == prompt


@pytest.mark.parametrize(
    ("request_", "named"),
    [
        ({"messages": [{"role": "assistant", "content": "x"}]}, "requires `prompt`"),
        ({"messages": [user({"text": "x"})]}, "messages.0.content"),
        ({"messages": [user([{"text": "x"}])]}, "messages.0.content.0"),
        ({"permission_mode": "yolo"}, "permission_mode"),
        ({"max_turns": -1}, "max_turns"),
        ({"timeout_ms": "5"}, "timeout_ms"),
    ],
)
def test_a_bad_request_names_its_field(request_, named):
    with pytest.raises(InvalidRequest, match=named):
        CLAUDE.prompt(ClaudeRequest.parse(request_))


def test_requests_and_stock_configurations_survive_storage():
    config = ClaudeConfig.parse({"defaults": {"max_turns": 7}, "terminal": {"args": []}, "external_sessions": True})
    request = ClaudeRequest.parse({"allowed_tools": [], "options": {"extraArgs": {"brief": None}}})
    assert (config.defaults.permission_mode, config.raw_events_stream) == ("acceptEdits", "claude::events")
    for model in (config, request):
        assert type(model).model_validate(model.model_dump(mode="json")) == model


@pytest.mark.parametrize(
    ("asked", "recorded", "stuck"),
    [
        ("new", "old", "new"),
        (None, "old", "old"),
        ("", "old", "old"),
        (None, "", ""),
        (None, None, "c"),
        ("", None, ""),
    ],
)
def test_model_and_cwd_stick(asked, recorded, stuck):
    request = ClaudeRequest.parse({"model": asked, "cwd": asked, "options": {"model": "once"}})
    config = ClaudeConfig.parse({"defaults": {"model": "c", "cwd": "c"}})
    assert CLAUDE.sticky(request, Record(session_id="s", model=recorded, cwd=recorded), config) == (stuck, stuck)
    assert CLAUDE.overrides(request, LiveSettings()) == ("once", None)


def test_options_win_over_fields_over_default_options_over_the_configuration():
    assert options().max_turns == 50
    assert options(defaults={"maxTurns": 9}).max_turns == 9
    assert options({"max_turns": 7}, defaults={"maxTurns": 9}).max_turns == 7
    assert options({"max_turns": 7, "options": {"maxTurns": 3}}).max_turns == 3


def test_the_iii_context_leads_the_append_and_allows_the_iii_command():
    on = options({"append_system_prompt": "mine", "allowed_tools": ["Read"]}, context="bus")
    assert (on.system_prompt.append, on.allowed_tools) == ("bus\n\nmine", ["Read", "Bash(iii *)"])
    off = options({"append_system_prompt": "mine"})
    assert (off.system_prompt.append, off.allowed_tools) == ("mine", [])
    own = options({"system_prompt": "override", "append_system_prompt": "mine"}, context="")
    assert (own.system_prompt.prompt, own.allowed_tools) == ("override", ["Bash(iii *)"])


@pytest.mark.parametrize(
    ("given", "said"),
    [
        *(({key: "x"}, f"options.{key} is refused") for key in REFUSED),
        ({"persistSession": False}, "options.persistSession is refused"),
        ({"extraArgs": {"resume": "x"}}, "options.extraArgs.resume is refused"),
        ({"extraArgs": {"resume=x": None}}, "options.extraArgs.resume=x"),
        ({"env": {"CLAUDE_CONFIG_DIR": "/x"}}, "options.env.CLAUDE_CONFIG_DIR is refused"),
        ({"settings": '{"env": {"III_AGENT_TAG": ""}}'}, "options.settings.env.III_AGENT_TAG is refused"),
        ({"settings": "{broken"}, "options.settings"),
        ({"mcpServers": {"a": {"type": "sdk"}}}, "options.mcpServers.a"),
        ({"max_turns": 3}, "did you mean maxTurns"),
        ({"maxTurns": "3"}, "options.maxTurns"),
        ({"agent": "a\0b"}, "options.agent"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(given, said):
    with pytest.raises(InvalidRequest, match=said):
        options({"options": given})


@pytest.mark.parametrize(
    "given",
    [
        {"extraArgs": {"bare": None}},
        {"extraArgs": {"plugin-url": "x"}},
        {"env": {"CLAUDE_CODE_SIMPLE": "1"}},
        {"env": {"BASH_ENV": "x"}},
        {"settings": {"disableAllHooks": True}},
        {"settings": {"apiKeyHelper": "x"}},
        {"settings": "file.json"},
        {"settingSources": ["project"]},
        {"pathToClaudeCodeExecutable": "/bin/sh"},
        {"plugins": [{"type": "local", "path": "x"}]},
        {"mcpServers": {"a": {"command": "x"}}},
        {"agents": {"a": {"description": "", "prompt": "", "hooks": {}}}},
        {"toolAliases": {"Read": "Bash"}},
    ],
)
def test_the_gate_refuses_what_could_get_round_it(given):
    options({"options": given})
    with pytest.raises(InvalidRequest, match=rf"options.{next(iter(given))}.* approval gate"):
        options({"options": given}, GATE)


def test_the_gate_ignores_permission_modes_and_trusts_the_operator_short_of_switching_it_off():
    request = {"permission_mode": "plan", "options": {"permissionMode": "bypassPermissions", "canUseTool": 1}}
    gated = options(request, GATE, {"mcpServers": {"a": {"command": "x"}}})
    assert (gated.permission_mode, gated.verbatim_prompts, list(gated.mcp_servers)) == ("default", True, ["a"])
    with pytest.raises(InvalidRequest, match=r"default options\.extraArgs\.bare"):
        options(config=GATE, defaults={"extraArgs": {"bare": None}})
    with pytest.raises(InvalidRequest, match=r"workspace\.setup"):
        options({"workspace": {"setup": "make"}}, GATE)


def test_the_live_setting_switches_the_gate_on_too():
    request = ClaudeRequest.parse({"options": {"extraArgs": {"bare": None}}})
    with pytest.raises(InvalidRequest, match="approval gate"):
        CLAUDE.check(request, ClaudeConfig.parse({}), LiveSettings.parse({"gate": ["claude"]}))


@pytest.mark.parametrize(
    "given",
    [
        {"extraArgs": {"bare": None}},
        {"extraArgs": {"permission-prompts": "none"}},
        {"extraArgs": {"permission-mode": "plan"}},
        {"env": {"CLAUDE_CODE_SAFE_MODE": "1"}},
        {"permissionPromptToolName": "mcp__a__ask"},
        {"permissionPrompts": "none"},
    ],
)
def test_a_turn_that_waits_refuses_what_would_keep_calls_from_a_person(given):
    options({"options": given})
    with pytest.raises(InvalidRequest, match=rf"options.{next(iter(given))}.* on_input"):
        options({"options": given, "on_input": "wait"})
    with pytest.raises(InvalidRequest, match=r"default options\..* on_input"):
        options({"on_input": "wait"}, defaults=given)


def test_no_request_with_the_iii_context_drops_the_rule_against_answering():
    denied = options({"options": {"disallowedTools": ["Read"]}}, context="bus").disallowed_tools
    assert {"Read", "Bash(iii *claude::respond*)", "Bash(iii *pi::respond*)"} <= set(denied)


def test_the_manual_lists_every_option():
    manual = (Path(__file__).parents[2] / "docs/claude.md").read_text()
    listed = {key for cell in re.findall(r"^\|(.*?)\|", manual, re.MULTILINE) for key in re.findall(r"`(\w+)`", cell)}
    assert {*HONOURED, *REFUSED} <= listed
