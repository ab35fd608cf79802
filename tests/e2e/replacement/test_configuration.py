"""Live configuration, through the engine's configuration worker."""

import pytest

from tests.e2e.replacement.stock import CLIS
from tests.harness import BusOptions, eventually, script
from tests.harness.sessions import ENDED, Session, ending, refused, unique

STOCK_FILE = """\
engine_url: ws://127.0.0.1:49134
defaults: {max_turns: 9}
events_stream: team::events
raw_events_stream: team::raw
"""


def stored(caller, config_id):
    return caller.call("configuration::get", {"id": config_id, "raw": True})["value"]


def left_by_a_stock_worker(caller, config_id, value):
    entry = {"id": config_id, "name": "Stock", "description": "", "schema": {"type": "object"}}
    caller.call("configuration::register", entry | {"initial_value": value})


def assert_gate_is_on(caller):
    with refused("invocation_failed", "approval gate"):
        Session(caller).start(options={"extraArgs": {"bare": None}})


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


@pytest.mark.parametrize(
    "engine", [pytest.param("register"), pytest.param("ensure", marks=pytest.mark.fleet(bus=BusOptions(ensure=True)))]
)
def test_the_file_only_seeds(fleet, engine):
    caller = fleet.caller()
    operators = {"approval_gate": True, "terminal": {"auto_install": False}, "external_sessions": True}
    left_by_a_stock_worker(caller, "claude-code", operators)
    relay = fleet.add_relay(config={"claude": {"approval_gate": False}, "codex": {"defaults": {"model": "seeded"}}})
    assert caller.has_function("configuration::ensure") == (engine == "ensure")
    assert (stored(caller, "claude-code"), stored(caller, "codex")["defaults"]["model"]) == (operators, "seeded")
    assert_gate_is_on(caller)

    caller.call("configuration::set", {"id": "codex", "value": {"base_url": "http://127.0.0.1:1"}})
    caller.call("configuration::set", {"id": "claude-code", "value": operators | {"iii_context": False}})
    relay.restart()
    assert stored(caller, "codex") == {"base_url": "http://127.0.0.1:1"}
    assert "is invalid" not in relay.log


def test_a_stored_value_with_faults_gives_its_valid_keys_and_never_opens_the_gate(fleet):
    caller = fleet.caller()
    value = {"approval_gate": "${NO_SUCH_VARIABLE}", "novelty": 1, "defaults": {"max_turns": 0, "model": "kept"}}
    left_by_a_stock_worker(caller, "team-claude", value)
    relay, _ = fleet.add_services(agents="claude", config_ids={"claude": "team-claude"})
    assert all(words in relay.log for words in ("team-claude is invalid", "novelty", "defaults.max_turns"))
    assert_gate_is_on(caller)
    Session(caller).run()
    assert (fleet.model.requests[-1]["model"], stored(caller, "team-claude")) == ("kept", value)


def test_the_last_good_value_outlasts_its_relay(fleet):
    caller = fleet.caller()
    relay = fleet.add_relay(config={"claude": {"approval_gate": True}})
    relay.stop()
    left_by_a_stock_worker(caller, "claude-code", {"approval_gate": False, "defaults": {"max_turns": "many"}})
    successor = fleet.add_relay()
    eventually(lambda: "defaults.max_turns: Input should be a valid integer); keeping its last" in successor.log)
    caller.wait_for_function("claude::start")
    assert_gate_is_on(caller)


def test_a_stock_file_renames_its_own_agents_streams(fleet):
    fleet.add_services(config=STOCK_FILE)
    caller = fleet.caller()
    assert stored(caller, "claude-code")["defaults"]["max_turns"] == 9
    for agent, streams in {
        "claude": ("team::events", "team::raw"),
        "codex": ("agent::events", "codex::events"),
    }.items():
        session = Session(caller, agent)
        session.run()
        events = [session.events(), session.events("raw")]
        eventually(
            lambda s=session, streams=streams, events=events: [caller.stream(name, s.id) for name in streams] == events
        )
        assert not caller.stream("claude::events", session.id)


def test_the_warning_about_codexs_cost_cap_is_about_the_settings_in_force(fleet):
    caller, cap = fleet.caller(), {"max_session_cost_usd": 25}
    left_by_a_stock_worker(caller, "turnpike", cap | {"codex_prices": {"*": {"input": 5, "output": 10}}})
    relay = fleet.add_relay(config=cap)

    def warnings():
        caller.call("turnpike::on-config-change")
        return relay.log.count("does not limit Codex")

    assert warnings() == 0
    caller.call("configuration::set", {"id": "turnpike", "value": cap})
    assert [warnings(), warnings()] == [1, 1]
