"""`turnpike run` against a deployment."""

import base64
import json
import signal
import subprocess
import sys

import pytest

from tests.e2e.commands.terminal import HOSTILE, SHOWN
from tests.harness import BusOptions, eventually, scaled, script
from tests.harness.media import PNG
from tests.harness.sessions import Session

MAY = "--permission-mode", "bypassPermissions"


@pytest.fixture
def shell(shared_fleet, new_shell):
    return new_shell({"engine_url": shared_fleet.engine.url})


def test_a_turn_is_shown_as_it_happens_and_only_that_turn(shared_fleet, shell):
    session = Session(shared_fleet.caller())
    session.run(script({"text": "an earlier turn"}))
    prompt = script({"text": "looking", "shell": "seq 100"}, {"text": f"found\n{HOSTILE}", "hold": "answer"})

    run = shell.start("run", "-s", session.id, *MAY, "-", stdin=prompt)
    run.wait_for("96 more lines")
    shared_fleet.model.release("answer")

    assert run.finish().out == f"looking\nfound\n{SHOWN}\n"
    assert "● Bash seq 100\n  └ 1\n" in run.err
    assert "$0.0012 ($0.0018 in all)" in run.err
    assert session.record["cwd"] == ""  # the handlers may be on other machines


def test_on_a_terminal_words_appear_while_they_are_written_and_ctrl_c_stops_the_turn(shared_fleet, shell):
    session = Session(shared_fleet.caller())
    prompt = script({"text": f"{HOSTILE} ", "chunks": 3000, "delay": 0.2})
    run = shell.start("run", "-s", session.id, prompt, terminal=True)
    run.wait_for(SHOWN)
    shell.refuses("run", "-s", session.id, "me too", saying="has a live turn")

    run.process.send_signal(signal.SIGINT)

    assert "■ stopped" in run.finish(130).screen
    assert not session.status()["live"]


@pytest.mark.fleet(bus=BusOptions().like("0.26"))
def test_from_engine_0_26_on_words_appear_while_they_are_written_too(fleet, new_shell):
    fleet.add_services(agents="claude")
    prompt = script({"text": "PLUM ", "chunks": 3000, "delay": 0.2})
    new_shell({"engine_url": fleet.engine.url}).start("run", prompt, terminal=True).wait_for("PLUM PLUM")


def test_a_turn_queues_behind_a_live_one_and_shows_only_its_own_words_and_no_others_cost(shared_fleet, shell):
    session = Session(shared_fleet.caller())
    session.start(script({"text": "the first turn", "hold": "first"}))
    prompt = script({"text": "the second turn", "shell": "true"}, {"text": "is done", "hold": "second"})

    run = shell.start("run", "-s", session.id, "--set", "on_busy=enqueue", *MAY, prompt)
    run.wait_for("Waiting behind the session's live turn")
    shared_fleet.model.release("first")
    run.wait_for("the second turn")
    shared_fleet.model.release("second")

    assert run.finish().out == "the second turn\nis done\n"
    assert run.err.endswith("s · $0.0018 in all\n")


def test_a_turn_interrupts_a_live_one(shared_fleet, shell):
    session = Session(shared_fleet.caller())
    first = session.start(script({"hold": "never"}))
    eventually(lambda: shared_fleet.model.held("never"))
    run = shell.run("run", "-s", session.id, "--set", "on_busy=interrupt", script({"text": "urgent"}))
    assert (run.out, session.outcome(first)["stop_reason"]) == ("urgent\n", "aborted")


def test_run_and_tail_show_that_a_tool_was_denied(shared_fleet, new_shell):
    shell, session = new_shell(shared_fleet.settings), Session(shared_fleet.caller())
    warning = "warning (tool_denied): "
    assert warning in shell.run("run", "-s", session.id, script({"shell": "python3 -c 'print(1)'"})).err
    assert warning in shell.run("tail", session.id).out
    assert warning in shell.run("tail", session.id, "--json").err


def test_a_turn_that_nobody_reads_any_more_is_stopped(shared_fleet, shell):
    session = Session(shared_fleet.caller())
    prompt = script({"text": "one", "shell": "true"}, {"hold": "never"})
    command = [sys.executable, "-m", "turnpike_cli", "run", "-s", session.id, *MAY, prompt]
    with subprocess.Popen(command, env=shell.environment, cwd=shell.cwd, stdout=subprocess.PIPE) as run:
        run.stdout.close()
        assert run.wait(scaled(60)) == 1
    eventually(lambda: not session.status()["live"])
    assert session.events()[-2]["message"]["stop_reason"] == "aborted"


def test_failures_and_refusals_are_named_and_exit_with_1(shared_fleet, shell):
    failed = shell.run("run", "-s", "", script({"error": 429}), status=1)
    assert "Continue with: turnpike run -s run-" in failed.err  # an unset variable must not hide the session
    assert "✗ failed (rate_limited)" in failed.err
    assert 'there is no pool "nope"' in shell.run("run", "--pool", "nope", "hi", status=1).err
    shell.refuses("run", " ", saying="the prompt is empty", status=2)
    shell.refuses("run", "--set", "max_truns=1", "hi", saying='"max_truns"', status=2)
    shell.refuses("run", "--set", "turn_id=mine", "hi", saying="turn_id, which this command sets itself", status=2)
    shell.refuses("run", "--ref", "main", "hi", saying="--ref needs --repo", status=2)


def test_json_is_the_reply_alone_and_set_gives_any_field(shared_fleet, shell):
    fields = "--set", "reasoning_effort=low", "--set", "iii_context=false"
    run = shell.run("run", "--json", "--agent", "codex", "--permission-mode", "plan", *fields, "hi")
    assert "does not limit Codex; use --set sandbox_mode" in run.err
    reply = json.loads(run.out)
    assert (reply["result"], reply["stop_reason"]) == ("reply 1", "end")
    assert shared_fleet.model.requests[-1]["reasoning"]["effort"] == "low"


def test_a_lost_relay_costs_neither_a_frame_nor_a_second_prompt(fleet, new_shell):
    relay = fleet.add_relay(wait=False, agents=["claude"], lease_seconds=scaled(1))
    fleet.add_handler("a", agents=["claude"])
    fleet.wait_ready()
    prompt = script({"text": "before", "shell": "true"}, {"text": "after", "hold": "answer"})
    run = new_shell(fleet.settings).start("run", *MAY, prompt)
    run.wait_for("before")
    eventually(lambda: fleet.model.held("answer"))

    relay.kill()
    fleet.model.release("answer")
    relay.start()

    assert run.finish().out == "before\nafter\n"
    assert len(fleet.model.requests) == 2


def test_files_and_images_are_sent_from_the_callers_disk(shared_fleet, shell, tmp_path):
    (image := tmp_path / "picture").write_bytes(base64.b64decode(PNG))
    (notes := tmp_path / r"no\xe9tes").write_text("PLUM")
    session = Session(shared_fleet.caller())
    sent = "--image", str(image), "--file", str(notes), "--file", f"docs/copy={notes}"
    shell.run("run", "-s", session.id, *MAY, *sent, script({"shell": r"cat 'no\xe9tes' docs/copy"}))
    assert (session.last_output(), PNG in shared_fleet.model.requests[-1].text) == ("PLUMPLUM", True)
    shell.refuses("run", "--image", str(notes), "hi", saying="not a PNG", status=2)
    shell.refuses("run", "--file", str(tmp_path / "absent"), "hi", saying="No such file", status=2)
