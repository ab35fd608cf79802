"""Leaving a turn to run and coming back to it, and draining and deleting from afar."""

import json
import re
import signal
from datetime import UTC, datetime

import pytest

from tests.e2e.commands.terminal import HOSTILE, SHOWN
from tests.harness import eventually, script
from tests.harness.sessions import Session, unique
from turnpike_cli.main import COMMANDS, SUMMARIES
from turnpike_dev.model.scripts import ASIDE

TIME = re.compile(r"^\d\d:\d\d:\d\d ", re.MULTILINE)


@pytest.fixture
def shell(pooled, new_shell):
    return new_shell(pooled.settings)


def test_the_help_lists_every_command():
    assert sorted(name for section in SUMMARIES.values() for name in section) == sorted(COMMANDS)


def test_a_detached_turn_is_found_by_its_id_and_waited_for(pooled, shell):
    session_id = f"{unique()} $HOME"
    started = shell.run(
        "run", "--agent", "codex", "-s", session_id, "--detach", script({"text": HOSTILE, "hold": "go"})
    )
    (turn_id,) = started.out.splitlines()
    assert f"turnpike tail -f --agent codex '{session_id}'" in started.err
    eventually(lambda: pooled.model.held("go"))

    shell.refuses("run", "--agent", "codex", "-s", session_id, "--detach", "more", saying="has a live turn")
    shell.refuses("result", turn_id, saying="is running on handler a", status=3)
    shell.refuses("result", turn_id, "--timeout", "0s", saying="has not settled", status=3)
    interrupted, waiting = (shell.start("result", turn_id, "--wait") for _ in range(2))
    for command in (interrupted, waiting):
        command.wait_for("is running")
    interrupted.process.send_signal(signal.SIGINT)
    interrupted.finish(130)
    pooled.model.release("go")

    assert waiting.finish().out == f"{SHOWN}\n"
    assert waiting.err == f'The turn is running on handler a.\n✓ done · session "{session_id}" · handler a\n'
    assert shell.json("result", turn_id) == {"agent": "codex", **Session(pooled.caller(), "codex").result(turn_id)}


def test_result_says_what_holds_a_turn_up_and_fails_with_it(shell, claude, unserved):
    started = shell.json("run", "-s", claude.id, "--pool", unserved, "--detach", "hi")
    turn_id = claude.status()["turn"]["turn_id"]
    assert started == {"session_id": claude.id, "started": True, "turn_id": turn_id}
    shell.refuses("result", turn_id, saying="is queued in pool unserved: ", status=3)
    assert json.loads(shell.run("result", turn_id, "--json", status=3).out)["state"] == "queued"

    claude.call("stop")
    shell.refuses("result", turn_id, "--wait", saying="■ stopped")
    failed = claude.run(pool="default", cwd="/no/such/place")
    shell.refuses("result", failed["turn_id"], saying=f"✗ failed ({failed['error_code']})")
    shell.refuses("run", "--pool", "nope", "--detach", "hi", saying='there is no pool "nope"')


def test_result_names_a_turn_that_is_unknown_or_that_two_agents_have(shell, caller):
    shell.refuses("result", turn_id := unique(), "--wait", saying=f'there is no turn "{turn_id}"')
    for agent in ("claude", "codex"):
        Session(caller, agent).run(turn_id=turn_id)
    shell.refuses("result", turn_id, saying="claude and codex each have a turn")
    assert shell.json("result", turn_id, "--agent", "codex")["agent"] == "codex"


def test_a_check_decides_the_exit_status_and_every_command_shows_it(shell, claude):
    passed = shell.run("run", "-s", claude.id, "--check", "echo unseen; test -f made", script({"shell": "touch made"}))
    assert ("✓ done, check passed" in passed.err, "unseen" in passed.err) == (True, False)
    assert "b/made" in shell.prints("diff", claude.id)

    failed = shell.run("run", "-s", claude.id, "--check", f"echo '{HOSTILE}'; exit 7", "hi", status=1)

    turn_id = claude.status()["last_turn"]["turn_id"]
    for text in (failed.err, shell.prints("result", turn_id, status=1), shell.prints("tail", claude.id)):
        assert re.search(rf"✗ check failed \(exit 7\).*\n.*  │ {re.escape(SHOWN)}\n", text)


def test_a_check_vouches_for_no_turn_that_follows_it(pooled, shell, claude, monkeypatch):
    monkeypatch.setattr("tests.harness.fake_agent.FakeCli.take_messages", lambda *_, **__: False)
    run = shell.start("run", "-s", claude.id, "--check", "true", script({"hold": "first"}), keyboard=True)
    run.wait_for("Running on")
    run.type("and more\r")
    eventually(lambda: claude.status()["waiting"])
    pooled.model.release("first")
    assert "The check did not run" in run.finish(1).screen


def test_tail_shows_each_prompt_and_message_in_its_place_and_when_things_happened(pooled, shell, claude):
    def story(*arguments):
        rows = shell.prints("tail", *arguments).splitlines()
        return [re.sub(r"^\d{4}-\d\d-\d\d ", "DAY ", TIME.sub("TIME ", row)) for row in rows]

    first, second, third = (unique() for _ in range(3))
    claude.run(f"two\nlines {HOSTILE}", turn_id=first)
    claude.start(prompt := script({"hold": "go"}, {"text": "bye"}), turn_id=second)
    eventually(lambda: pooled.model.held("go"))
    tail = shell.start("tail", claude.id, "--follow", env={"TZ": "UTC"})
    tail.wait_for(prompt)  # The turn has no event yet.
    claude.start(f"{ASIDE}hurry", on_busy="steer")
    tail.wait_for("hurry")
    pooled.model.release("go")
    claude.settled(second)
    tail.wait_for("bye")

    assert tail.out.count(prompt) == 1
    admitted = datetime.fromtimestamp(claude.result(first)["admitted_at_ms"] // 1000, UTC)
    assert tail.out.startswith(f"{admitted:%F} · turn {first}\n{admitted:%T} > two\n")
    assert story(claude.id)[:9] == [
        *(f"DAY · turn {first}", "TIME > two", f"TIME > lines {SHOWN}", "TIME reply 1", "TIME ✓ done · $0.0006", ""),
        *(f"DAY · turn {second}", f"TIME > {prompt}", f"TIME > {ASIDE}hurry"),
    ]
    assert story(claude.id, "--last", 2)[:2] == [f"DAY · turn {second}", f"TIME > {prompt}"]

    # A fork has its parent's turns, and none of their events.
    (fork := claude.fork()).run("in the fork", turn_id=third)
    assert [row for row in story(fork.id) if ">" in row] == ["TIME > in the fork"]
    claude.call("sessions::rewind", after_turn_id=first)
    assert f"DAY · turn {second} · undone by a rewind" in story(claude.id)


def test_tail_finds_prompts_on_every_page_of_a_long_history(shell, claude, monkeypatch):
    monkeypatch.setattr("turnpike_cli.story._TURNS_AT_ONCE", 2)
    for number in range(5):
        claude.run(f"prompt {number}")
    assert re.findall(r"> prompt (\d)", shell.prints("tail", claude.id)) == list("01234")
    assert re.findall(r"> prompt (\d)", shell.prints("tail", claude.id, "--last", 1)) == ["4"]


def test_run_shows_the_messages_of_others_and_does_not_repeat_its_users(pooled, shell, claude):
    run = shell.start("run", "-s", claude.id, script({"hold": "go"}), keyboard=True)
    run.wait_for("Running on")
    run.type(f"{ASIDE}mine\r")
    eventually(lambda: pooled.model.messages)
    claude.start(f"{ASIDE}theirs", on_busy="steer")
    run.wait_for(f"> {ASIDE}theirs")
    pooled.model.release("go")
    assert run.finish().screen.count("mine\n") == 1


def test_drain_waits_until_the_handler_has_finished_its_turn_and_left(pooled, shell, caller, add_handlers):
    pool, handler = add_handlers()
    session = Session(caller, pool=pool)
    turn_id = session.start(script({"hold": "go"}))
    eventually(lambda: pooled.model.held("go"))

    shell.refuses("drain", "nobody", saying='no handler has the id or name "nobody"')
    assert {"name": handler.name, "draining": True, "left": False}.items() <= shell.json("drain", handler.name).items()
    shell.refuses("drain", handler.name, "--timeout", "0s", saying="has not left yet", status=3)
    drain = shell.start("drain", handler.name, "--wait")
    drain.wait_for("is draining")
    pooled.model.release("go")

    assert drain.finish().out == f'Handler "{handler.name}" of pool {pool} has left.\n'
    assert (handler.wait(), session.result(turn_id)["state"]) == (0, "settled")


def test_delete_asks_first_on_a_terminal(shell, caller):
    (session := Session(caller, "codex", f"{unique()} {HOSTILE}")).run()
    for keys, status, is_kept in (("\r", 1, True), ("Y\r", 0, False)):
        delete = shell.start("delete", session.id, keyboard=True)
        delete.wait_for("[y/n]")
        delete.type(keys)
        assert SHOWN[-10:] in delete.finish(status).screen.replace("\n", "")
        assert bool(session.record) == is_kept

    session.run()
    assert "Deleted codex session" in shell.run("delete", session.id, "--yes", keyboard=True).screen


def test_delete_takes_only_the_session_that_is_meant_and_none_that_is_live(pooled, shell, claude):
    (twin := Session(claude.caller, "codex", claude.id)).run()
    claude.start(script({"hold": "go"}))
    shell.refuses("delete", claude.id, saying="choose with --agent")
    shell.refuses("delete", claude.id, "--agent", "claude", saying="`turnpike stop` it first")
    shell.refuses("delete", claude.id, "--agent", "pi", saying="no relay serves pi")
    shell.refuses("delete", "not-UTF-8-\udcff", saying='there is no session "not-UTF-8-')

    assert shell.json("delete", claude.id, "--agent", "codex") == {"session_id": claude.id, "deleted": True}

    assert (twin.record, claude.status()["live"]) == (None, True)


def test_the_console_learns_of_a_fork_and_a_rewind_that_a_command_made(shell, claude):
    def shown(session_id):
        return claude.caller.call("state::get", {"scope": "claude_sessions", "key": session_id})

    first = claude.run()["turn_id"]
    claude.run()
    shell.json("fork", claude.id, fork_id := unique())
    shell.json("rewind", claude.id, "--after", first)
    for session in (Session(claude.caller, session_id=fork_id), claude):
        eventually(lambda: shown(session.id) == session.record)  # noqa: B023
