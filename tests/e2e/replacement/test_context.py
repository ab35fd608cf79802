"""What an agent is told besides its prompt: the iii context, and a project's own files."""

import pytest

from tests.harness import script
from tests.harness.sessions import Session
from tests.integration.codex_rig import MCP_SERVER

HEADING = "# iii runtime"
OWN_PROMPT_CHARACTERS = 1000  # Claude Code's own system prompt has more


def system_prompt(fleet):
    return "\n".join(block["text"] for block in fleet.model.requests[-1]["system"])


@pytest.fixture
def iii_command(deployed):
    """A script that runs a stand-in for the `iii` command, which prints the engine's address as it finds it."""
    (program := deployed.directory / "bin" / "iii").write_text('#!/bin/sh\necho "engine at $III_URL"\n')
    program.chmod(0o755)
    return script({"shell": "iii trigger engine::functions::list"})


@pytest.mark.unsandboxed("a sandbox is given the proxy's address in place of agent_engine_url")
def test_claude_is_taught_the_bus_and_may_use_it(deployed, claude, iii_command):
    claude.run(iii_command, append_system_prompt="Speak French.")
    prompt = system_prompt(deployed)
    assert OWN_PROMPT_CHARACTERS < prompt.index(HEADING) < prompt.index("Speak French.")
    assert "--address 127.0.0.1 --port 4000" in prompt
    assert "Ask the user before you install anything" in prompt
    assert "user:secret" not in deployed.model.requests[-1].text
    assert claude.last_output() == "engine at ws://127.0.0.1:4000"

    claude.run(iii_command, system_prompt="override")
    assert deployed.model.requests[-1]["system"][-1]["text"] == "override"
    assert len(system_prompt(deployed)) < OWN_PROMPT_CHARACTERS
    assert claude.last_output().startswith("engine at")


def test_the_configuration_or_a_request_switches_the_context_off(deployed, configure, claude, iii_command):
    claude.run(iii_command, iii_context=False, append_system_prompt="Speak French.")
    assert (HEADING in system_prompt(deployed), "Speak French." in system_prompt(deployed)) == (False, True)
    assert "engine at" not in claude.last_output()

    configure("claude-code", iii_context=False)
    claude.run(iii_command)
    assert (HEADING in system_prompt(deployed), "engine at" in claude.last_output()) == (False, False)
    claude.run(iii_context=True)
    assert HEADING in system_prompt(deployed)


@pytest.mark.unsandboxed("a sandbox is given the proxy's address in place of agent_engine_url")
def test_codex_is_taught_the_bus_unless_the_caller_has_instructions_of_its_own(deployed, caller, codex, iii_command):
    codex.run(iii_command)
    assert (HEADING in deployed.model.requests[-1].text, codex.last_output()) == (True, "engine at ws://127.0.0.1:4000")
    Session(caller, "codex").run(codex_config={"developer_instructions": "Speak French."})
    assert [words in deployed.model.requests[-1].text for words in (HEADING, "Speak French.")] == [False, True]


def test_a_projects_instructions_skill_and_server_work_on_a_first_turn_and_elsewhere(deployed, claude):
    skill = "---\\nname: tidy\\ndescription: Tidies\\n---\\nTIDY %s\\n"
    setup = f"mkdir -p .claude/skills/tidy; printf -- '{skill}' STEPS > .claude/skills/tidy/SKILL.md"
    setup += "; printf 'HOUSE %s' RULES > CLAUDE.md"
    claude.run(script({"shell": setup}, {"text": "set up"}), permission_mode="bypassPermissions")
    claude.run(new_conversation=True)
    assert "HOUSE RULES" not in deployed.model.requests[-1].text

    options = {"settingSources": ["project"], "skills": "all", "mcpServers": {"local": MCP_SERVER}}
    prompt = script({"tool": "Skill", "input": {"skill": "tidy"}}, {"tool": "mcp__local__ping"})
    for turns, fields in enumerate([{"new_conversation": True}, {"pool": "batch"}], 1):
        reply = claude.run(prompt, options=options, allowed_tools=["mcp__local"], **fields)
        assert (reply["handler"], "HOUSE RULES" in deployed.model.requests[-1].text) == ("ab"[turns - 1], True)
        assert deployed.model.requests[-1].text.count("TIDY STEPS") == turns
        calls = claude.events()[-2]["function_results"]
        assert [(call["function_id"], call["is_error"]) for call in calls] == [
            ("claude-code::Skill", False),
            ("local::ping", False),
        ]


def test_a_named_agent_takes_the_turn(deployed, claude):
    reviewer = {"description": "Reviews", "prompt": "You only REVIEW."}
    claude.run(options={"agent": "reviewer", "agents": {"reviewer": reviewer}})
    assert "You only REVIEW." in system_prompt(deployed)
