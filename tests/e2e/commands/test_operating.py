"""The commands that read and steer sessions and pools. All of them run here while the engine is down."""

import json
import re
import signal
import subprocess
import sys

import pytest

from tests.e2e.commands.terminal import HOSTILE, SHOWN
from tests.harness import Fleet, eventually, script
from tests.harness.sessions import MAY_RUN_COMMANDS, Session

pytestmark = pytest.mark.xdist_group("commands")

ODD = f"odd {HOSTILE}"
FILES = r"printf 'caf\303\251\0' > data.bin; mkdir bin; echo true > bin/go; chmod +x bin/go; printf '\033[2Jwritten'"


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """Three sessions with a turn behind them, and "busy", with a running turn and two that wait."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.add_services(handlers=["h1"], config={"pools": {"batch": {}}})
        caller = fleet.caller()
        Session(caller, session_id=ODD, **MAY_RUN_COMMANDS).run(
            script({"shell": FILES}, {"text": HOSTILE}), turn_id="wrote"
        )
        Session(caller, session_id="twin").run(script({"error": 400}))
        Session(caller, "codex", "twin").run()
        busy = Session(caller, session_id="busy", on_busy="enqueue")
        for turn_id in ("first", "second", "third"):
            busy.start(script({"hold": "never"}), turn_id=turn_id)
        eventually(lambda: fleet.model.held("never"))
        fleet.close_callers()
        fleet.engine.kill()
        yield fleet


@pytest.fixture
def shell(deployment, new_shell):
    return new_shell(deployment.settings)


def test_sessions_are_listed_filtered_and_paged(shell):
    rows = shell.run("sessions", terminal=True).screen.splitlines()
    assert rows[0].split() == ["SESSION", "AGENT", "STATUS", "POOL", "TURNS", "COST", "AGO"]
    assert (rows[1].split()[0], rows[2].strip()) == ("odd", SHOWN)  # a long id folds, and is never cut
    assert rows[3].split()[:4] == ["twin", "claude", "error", "default"]

    first = shell.json("sessions", "--limit", 3)
    rest = shell.json("sessions", "--cursor", first["next_cursor"], "--since", "1h")
    listed = [(found["agent"], found["session_id"]) for found in first["sessions"] + rest["sessions"]]
    assert listed == [("claude", ODD), ("claude", "twin"), ("claude", "busy"), ("codex", "twin")]
    assert rest["next_cursor"] is None
    assert [found["session_id"] for found in shell.json("sessions", "--status", "error")["sessions"]] == ["twin"]


def test_tail_prints_a_feed_for_people_or_whole(shell):
    text = re.sub(r"(?m)^\d\d:\d\d:\d\d ", "", shell.run("tail", ODD).out)
    assert f"  └ \\x1b[2Jwritten\n{SHOWN}\n✓ done · $0.0012\n" in text

    events = [json.loads(line) for line in shell.run("tail", ODD, "--json", "--last", 3).out.splitlines()]
    assert [item["event"]["type"] for item in events] == ["message_complete", "turn_end", "agent_end"]
    assert events[0]["event"]["message"]["content"][0]["text"] == HOSTILE


def test_turns_are_listed_and_a_session_is_forked_and_rewound(shell):
    (turn,) = map(json.loads, shell.run("turns", ODD, "--json").out.splitlines())
    assert shell.json("fork", ODD, "copy", "--after", turn["turn_id"]) == {"session_id": "copy", "files": True}
    assert "Rewound" in shell.run("rewind", "copy", "--after", turn["turn_id"]).out
    (row,) = shell.run("turns", "copy").out.splitlines()[1:]
    assert (row.split()[:3], row.split()[4:6]) == ([turn["turn_id"], "end", "$0.0012"], ["yes", "SCRIPT"])


def test_live_turns_are_watched_paused_and_stopped(shell):
    assert "running on h1" in shell.run("status", "busy").out
    top = shell.start("top", terminal=True)
    tail = shell.start("tail", "busy", "--follow")
    top.wait_for("busy     claude  h1")

    assert shell.json("stop", "busy", "--turn", "second") == {"session_id": "busy", "stopped": True, "turns": 1}
    status = shell.json("status", "busy")
    assert (status["turn"]["turn_id"], status["waiting"]) == ("first", 1)

    assert "Paused pool default, with 1 running" in shell.run("pause").out
    assert "Stopped 1 turn" in shell.run("stop", "busy", "--turn", "first").out
    tail.wait_for("■ stopped")
    top.wait_for("No turns are running.")
    top.wait_for("paused")
    eventually(lambda: shell.json("top")["pools"][-1]["held"] == 1)

    assert "Resumed pool default, with 1 queued" in shell.run("resume").out
    eventually(lambda: [turn["turn_id"] for turn in shell.json("top")["turns"]] == ["third"])
    assert shell.json("stop", "busy")["turns"] == 1
    eventually(lambda: not shell.json("status", "busy")["live"])
    assert max(map(len, top.screen.replace("Turnpike", "\nTurnpike").splitlines())) <= 80
    for watcher, status in ((top, 0), (tail, 130)):
        watcher.process.send_signal(signal.SIGINT)
        watcher.finish(status)
    shell.refuses("stop", "busy", saying="Nothing to stop")


def test_what_is_unknown_is_named(shell):
    assert 'there is no session "no \\u001b]0;owned' in shell.run("status", f"no {HOSTILE}", status=1).err
    for command in (["tail"], ["stop"], ["workspace", "export"]):
        arguments = ["not-UTF-8-\udcff", "out"][: len(command)]
        shell.refuses(*command, *arguments, saying='there is no session "not-UTF-8-')
    shell.refuses("status", "twin", saying="choose with --agent")
    shell.refuses("stop", ODD, "--turn", "t-404", saying='"t-404"')
    shell.refuses("pause", "nope", saying='there is no pool "nope"')
    shell.refuses("sessions", "--pool", "nope", saying='there is no pool "nope"')
    shell.refuses("sessions", "--cursor", "nope", saying='cursor "nope"')
    shell.refuses("sessions", "--since", "lately", saying='"lately" is not a time', status=2)
    shell.refuses("tail", ODD, "--from-seq", 999, saying="999 is past the end")


def test_rotating_epochs_keeps_the_events(shell):
    before = shell.json("tail", "twin", "--agent", "codex", "--last", 1)
    assert f"{len(shell.json('sessions')['sessions'])} sessions" in shell.run("rotate-epochs").out
    after = shell.json("tail", "twin", "--agent", "codex", "--last", 1)
    assert after["epoch"] != before["epoch"]
    assert (after["seq"], after["event"]) == (before["seq"], before["event"])


def test_a_workspace_is_listed_and_printed_safely_for_a_terminal_and_exactly_for_a_pipe(shell):
    rows = [row.split() for row in shell.run("workspace", "ls", ODD).out.splitlines()]
    assert rows == [["type", "size", "path"], ["directory", "bin"], ["file", "6", "data.bin"]]
    cat = [sys.executable, "-m", "turnpike_cli", "workspace", "cat", ODD, "data.bin"]
    assert subprocess.check_output(cat, env=shell.environment, cwd=shell.cwd) == "café\0".encode()
    assert shell.run("workspace", "cat", ODD, "data.bin", terminal=True).screen.strip() == "café\\x00"
    assert "+++ b/bin/go\n@@ -0,0 +1 @@\n+true\n" in shell.run("workspace", "diff", ODD, "--turn", "wrote").out
    shell.refuses("workspace", "export", ODD, "out", "--turn", "t-404", saying='no turn "t-404"')


def test_a_workspace_is_exported_with_no_handler(deployment, shell):
    deployment.handlers["h1"].freeze()
    try:
        shell.run("workspace", "export", ODD, "out")
        shell.refuses("workspace", "export", ODD, "out", saying="not an empty directory")
    finally:
        deployment.handlers["h1"].thaw()
    assert (shell.cwd / "out/data.bin").read_bytes() == "café\0".encode()
    assert (shell.cwd / "out/bin/go").stat().st_mode & 0o100
