"""Live configuration, through the engine's configuration worker."""

from tests.e2e.replacement.stock import CLIS
from tests.harness import eventually, script
from tests.harness.sessions import ENDED, ending, refused, unique


def stored(caller, config_id):
    return caller.call("configuration::get", {"id": config_id, "raw": True})["value"]


def test_the_stock_ids_are_seeded_with_the_defaults(caller):
    claude, codex = stored(caller, "claude-code"), stored(caller, "codex")
    assert (claude["iii_context"], claude["approval_gate"], claude["defaults"]["max_turns"]) == (True, False, 50)
    assert (codex["defaults"]["sandbox_mode"], stored(caller, "turnpike")["options"]) == ("workspace-write", {})
    assert (caller.call("claude::on-config-change"), caller.call("codex::on-config-change")) == (None, {"ok": True})
    for config_id, value in (("claude-code", claude), ("codex", codex)):
        assert "engine_url" not in value
        for wrong in ({"engine_url": "ws://127.0.0.1:1"}, {"defaults": {"modle": "x"}}, {"iii_context": "no"}):
            with refused("SCHEMA_INVALID"):
                caller.call("configuration::set", {"id": config_id, "value": value | wrong})


def test_a_change_reaches_the_next_turn_on_every_handler_and_not_a_running_one(deployed, caller, configure, claude):
    configure("claude-code", defaults={"append_system_prompt": "OLD WORDS"})
    turn = claude.start(script({"hold": "go", "shell": "true"}))
    eventually(lambda: deployed.model.held("go"))
    changes = deployed.relays[0].log.count("claude-code has changed")
    caller.call(
        "configuration::set", {"id": "claude-code", "value": {"defaults": {"append_system_prompt": "NEW WORDS"}}}
    )
    # Well before the relay's next poll, so it is the trigger that tells it.
    eventually(lambda: deployed.relays[0].log.count("claude-code has changed") > changes, timeout=5)
    deployed.model.release("go")
    claude.outcome(turn)
    assert "OLD WORDS" in deployed.model.requests[-1].text
    for pool in ("default", "batch"):
        claude.run(pool=pool)
        assert [words in deployed.model.requests[-1].text for words in ("OLD WORDS", "NEW WORDS")] == [False, True]


def test_default_options_apply_and_an_invalid_change_keeps_the_last_good_ones(deployed, configure, claude, codex):
    defaults = {"options": {"systemPrompt": "OUR WORDS"}, "codex_config": {"developer_instructions": "OUR WORDS"}}
    configure("turnpike", **defaults)
    configure("turnpike", options={"systemPromt": "typo"})
    assert "did you mean systemPrompt?); keeping its last good value" in deployed.relays[0].log
    configure("codex", defaults={"model": "gpt-5.4", "reasoning_effort": "low"})
    for session in (claude, codex):
        session.run()
        assert "OUR WORDS" in deployed.model.requests[-1].text
    assert (deployed.model.requests[-1]["model"], deployed.model.requests[-1]["reasoning"]["effort"]) == (
        "gpt-5.4",
        "low",
    )


def test_a_configured_cli_is_a_path_or_a_name_on_the_handlers_path(deployed, configure, claude, tmp_path):
    program = deployed.directory / "bin" / unique("claude")
    program.write_text(f'#!/bin/sh\necho started >> {tmp_path}/starts\nexec {CLIS["claude"]} "$@"\n')
    program.chmod(0o755)
    for starts, named in enumerate((str(program), program.name), 1):
        configure("claude-code", claude_executable=named)
        assert ending(claude.run()) == ENDED
        assert (tmp_path / "starts").read_text().count("started") == starts
