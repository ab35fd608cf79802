"""`turnpike run` with a person at the keyboard, and the commands that show and answer inputs."""

import json
import shlex
import sys

import pytest

from tests.e2e.commands.terminal import HOSTILE, SHOWN
from tests.harness import eventually, script
from tests.harness.sessions import Session
from turnpike_dev.model.scripts import ASIDE

READY = "type to steer"
ALLOW_SHELL = "Allow fake::shell?"
FRUIT = {"question": "Which fruit?", "options": [{"label": "plum"}, {"label": "pear", "description": "ripe"}]}
QUESTION = {"tool": "ask", "input": {"questions": [FRUIT, {"question": "Why?"}]}}


@pytest.fixture
def shell(pooled, new_shell):
    return new_shell(pooled.settings)


def resolutions(session):
    resolved = (frame for frame in session.events() if frame["type"] == "input_resolved")
    return [(frame["decision"], frame.get("reason") or frame.get("answers")) for frame in resolved]


def test_run_asks_its_user_and_what_was_typed_earlier_is_no_answer(pooled, shell, claude):
    plan = {"tool": "plan", "input": {"plan": f"first\nthen {HOSTILE}"}}
    steps = {"shell": "echo ran", "hold": "typed"}, QUESTION, plan, {"shell": "echo elsewhere"}, {"text": "all done"}
    run = shell.start("run", "-s", claude.id, script(*steps), keyboard=True)
    run.wait_for(READY)
    run.type("y")
    run.wait_for("> y█")
    pooled.model.release("typed")
    run.wait_for("│ command: echo ran")
    run.type(f" {ASIDE}!\r")

    for prompt, keys in [
        (ALLOW_SHELL, "y\r"),
        ("Answer [NUMBER", "2\r"),
        ("Answer [TEXT", "süß\r"),
        ("Allow this plan?", "n too long\r"),
    ]:
        run.wait_for(prompt)
        run.type(keys)
    run.wait_for("│ command: echo elsewhere")
    claude.respond(claude.open_input(), "deny", reason="says Ada")

    screen = run.finish().screen
    answers = {"Which fruit?": "pear", "Why?": "süß"}
    assert resolutions(claude) == [("allow", None), ("allow", answers), ("deny", "too long"), ("deny", "says Ada")]
    assert f"y {ASIDE}!" in pooled.model.requests[-1].text
    for words in ("└ ran", "2. pear  ripe", f"│   then {SHOWN}", "denied: says Ada", "all done"):
        assert words in screen
    assert (screen.count("✓ done"), run.echoes) == (1, True)


def test_a_message_that_comes_too_late_is_followed_as_the_next_turn(pooled, shell, claude, monkeypatch):
    monkeypatch.setattr("tests.harness.fake_agent.FakeCli.take_messages", lambda *_, **__: False)
    earlier = claude.start(script({"hold": "earlier"}))
    options = "--on-busy", "enqueue", "--permission-mode", "plan"
    run = shell.start("run", "-s", claude.id, *options, script({"text": "first", "hold": "first"}), keyboard=True)
    run.wait_for("Waiting behind")
    run.type(script({"text": "second"}) + "\rhalf")
    run.wait_for("> half█")
    assert claude.status()["waiting"] == 1  # The message is not for the earlier turn.

    pooled.model.release("earlier")
    claude.settled(earlier)
    eventually(lambda: pooled.model.held("first") and claude.status()["waiting"] == 1)
    pooled.model.release("first")

    rows = [row for row in run.finish().screen.splitlines() if row.endswith(("first", "second", "next turn."))]
    assert [row.split()[-1][-5:] for row in rows] == ["first", "turn.", "econd"]
    assert (run.screen.count("✓ done"), "Not sent (the line was not finished): half" in run.screen) == (2, True)
    assert pooled.model.requests[-1].turn.spec.request["permission_mode"] == "plan"


def test_the_end_of_input_leaves_a_question_open_and_ctrl_c_stops_its_turn(shell, claude):
    run = shell.start("run", "-s", claude.id, script({"shell": "true"}), keyboard=True)
    run.wait_for(ALLOW_SHELL)
    run.type("\x04")
    run.wait_for(f"turnpike respond {claude.open_input()['input_id']} allow")
    assert run.echoes

    run.type("\x03")

    assert "■ stopped" in run.finish(130).screen
    assert (claude.status()["live"], run.echoes) == (False, True)


def test_a_question_ends_when_its_input_expires(shell, claude):
    run = shell.run("run", "-s", claude.id, "--input-timeout", "1s", script({"shell": "true"}), keyboard=True)
    assert "denied, as nobody answered in time" in run.screen


def test_lines_for_a_turn_that_is_stopped_as_it_waits_do_not_steer_the_one_ahead(pooled, shell, claude):
    earlier = claude.start(script({"hold": "ahead"}))
    run = shell.start("run", "-s", claude.id, "--on-busy", "enqueue", "hello", keyboard=True)
    run.wait_for("Waiting behind")
    run.type("for mine\rhalf")
    run.wait_for("> half█")

    claude.call("stop", turn_id=claude.call("turns::list")["turns"][-1]["turn_id"])

    run.wait_for("Not sent (the turn was stopped): for mine")
    run.finish(1)
    pooled.model.release("ahead")
    claude.settled(earlier)


def test_a_job_in_the_background_leaves_the_keyboard_alone(pooled, new_shell, claude):
    command = shlex.join([sys.executable, "-m", "turnpike_cli", "run", "-s", claude.id, script({"shell": "true"})])
    new_shell(pooled.settings, program=["/bin/sh"]).run("-mc", f"{command} & wait $!", keyboard=True)
    assert not pooled.model.requests[-1].turn.waits_for_input


def test_a_suspended_job_gives_the_terminal_back(pooled, new_shell):
    command = shlex.join([sys.executable, "-m", "turnpike_cli", "run", script({"hold": "resumed"})])
    shell = new_shell(pooled.settings, program=["/bin/sh"])
    run = shell.start("-mc", f"{command}; echo suspended; read line; fg", keyboard=True)
    run.wait_for(READY)

    run.type("\x1a")
    run.wait_for("suspended")
    assert run.echoes

    run.type("for the shell\rearly\r")
    run.wait_for("Not sent (it was typed ahead): early")
    assert not run.echoes
    pooled.model.release("resumed")
    assert run.finish().echoes


def test_the_operators_choice_not_to_wait_is_respected(pooled, shell, live):
    live(on_input="deny")
    shell.run("run", script({"shell": "true"}), keyboard=True)
    assert not pooled.model.requests[-1].turn.waits_for_input


@pytest.mark.parametrize(
    ("agent", "max_format", "why"), [("opencode", 2, "OpenCode cannot be steered"), ("claude", 1, "invalid request")]
)
def test_where_turns_can_neither_wait_nor_be_steered_they_still_run(fleet, new_shell, agent, max_format, why):
    fleet.add_services(agents=agent, max_format=max_format)
    run = new_shell(fleet.settings).start("run", "--agent", agent, script({"hold": "go"}), keyboard=True)
    run.wait_for("Running on")
    run.type("hello\r")
    run.wait_for(f"Not sent ({why}")
    fleet.model.release("go")
    run.finish()


def test_a_script_is_asked_nothing_and_is_told_how_to_answer(pooled, shell, claude):
    prompt = script({"shell": "echo ran"}, {"text": "done"})
    run = shell.start("run", "-s", claude.id, "--json", "--on-input", "wait", prompt, stdin="y\n")
    run.wait_for("deny --reason TEXT")
    (command,) = (row.split() for row in run.err.splitlines() if row.endswith(" allow"))

    assert shell.prints(*command[1:]).startswith("Allowed.")

    assert json.loads(run.finish().out)["result"] == "done"
    assert (claude.last_output(), len(claude.call("turns::list")["turns"])) == ("ran", 1)


def test_run_steers_a_live_turn_and_shows_it_from_there(pooled, shell, claude):
    claude.start(script({"text": "before", "shell": "true"}, {"shell": "true", "hold": "go"}, {"text": "after"}))
    eventually(lambda: pooled.model.held("go") and len(claude.events()) >= 3)
    run = shell.start("run", "-s", claude.id, "--on-busy", "steer", f"{ASIDE}hurry")
    run.wait_for("to take the message")
    pooled.model.release("go")
    assert run.finish().out == "after\n"
    assert "hurry" in pooled.model.requests[-1].text


def test_every_command_shows_a_parked_turn_and_respond_wakes_it(shell, caller, add_handlers):
    pool, _ = add_handlers(agents="codex", hold_seconds=0)
    session = Session(caller, "codex", pool=pool, on_input="wait")
    turn_id = session.start(script(QUESTION, {"shell": f"echo '{HOSTILE}'"}))
    question = session.parked()

    assert shell.json("inputs", session.id) == {"agent": "codex", **question}
    assert f"turnpike respond {question['input_id']} allow --answer TEXT --answer TEXT" in shell.prints("inputs")
    assert "needs_input on no handler" in (status := shell.prints("status", session.id))
    assert f"fake::ask asks; `turnpike inputs {session.id}`" in status
    assert "needs_input" in shell.prints("sessions", "--starting-with", session.id)
    assert "needs_input" in shell.prints("turns", session.id)
    assert "1 turn needing input" in shell.prints("top")

    allow = "respond", question["input_id"], "allow"
    shell.refuses(*allow, "--answer", "plum", saying='one --answer for each: "Which fruit?", "Why?"')
    shell.refuses("respond", "nothing", "allow", saying='there is no input "nothing"')
    assert shell.json(*allow, "--answer", "plum", "--answer", "a=b")["accepted"]
    shell.refuses("respond", question["input_id"], "deny", saying="allowed already")

    approval = session.open_input(after=question)["input_id"]
    shell.refuses("respond", approval, "allow", "--answer", "yes", saying="takes no --answer")
    shell.prints("respond", approval, "deny", "--reason", "not that")
    session.settled(turn_id)
    tail = shell.prints("tail", session.id)
    for words in ("? fake::ask asks", "answered: plum; a=b", f"│ command: echo '{SHOWN}'", "denied: not that"):
        assert words in tail
    assert shell.prints("inputs", session.id) == "Nothing waits for an answer.\n"
