"""Shell completion."""

import json
import socket
import sys

import pytest
from click.shell_completion import ShellComplete

from tests.e2e.commands.terminal import HOSTILE
from tests.harness import scaled, script
from tests.harness.sessions import Session, unique
from turnpike_cli.main import main
from turnpike_dev.processes import reserved_port
from turnpike_dev.services import settings_environment

# On a busy machine the usual second can pass before Redis has answered.
PATIENT_TURNPIKE = f"""#!{sys.executable}
from turnpike_cli import completing, main
completing._SECONDS = {scaled(30)}
main.main()
"""


@pytest.fixture
def offered(pooled, monkeypatch, tmp_path, capsys):
    """What is offered for the last of these words."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("turnpike_cli.completing._SECONDS", scaled(30))
    for name, value in settings_environment(pooled.settings).items():
        monkeypatch.setenv(name, value)

    def complete(*words):
        items = ShellComplete(main, {}, "turnpike", "").get_completions(list(words[:-1]), words[-1])
        assert capsys.readouterr() == ("", "")
        return [item.value for item in items]

    return complete


def test_ids_and_names_are_completed_from_redis(offered, caller):
    stem = unique()
    older, newer = Session(caller, "codex", f"{stem}-süß"), Session(caller, "claude", f"{stem}:2", on_input="wait")
    turn_ids = [older.run(f"about {stem}")["turn_id"] for _ in range(2)]
    Session(caller, session_id=f"not-{stem}").run()
    newer.start(script({"shell": "true"}))
    input_id = newer.open_input()["input_id"]

    for words in (["status"], ["diff"], ["delete"], ["inputs"], ["workspace", "ls"]):
        assert offered(*words, stem) == [newer.id, older.id], words
    assert (offered("tail", "--agent", "codex", stem), offered("run", "hi", "-s", stem)) == ([older.id], [newer.id])
    assert offered("rewind", older.id, "--after", "") == turn_ids[::-1]
    assert offered("rewind", "no-such-session", "--after", "") == []
    assert offered("respond", input_id[:8]) == [input_id]
    assert (offered("pause", "ba"), offered("run", "--pool", "de")) == (["batch"], ["default"])
    assert (offered("re"), offered("result", "--wa")) == (
        ["relay", "result", "respond", "rewind", "resume"],
        ["--wait"],
    )
    assert offered("drain", "") == ["a", "b"]
    newer.call("stop")


def test_nothing_is_offered_and_nothing_is_said_if_redis_is_down_or_mute_or_the_settings_are_wrong(
    offered, monkeypatch
):
    monkeypatch.setattr("turnpike_cli.completing._SECONDS", 0.1)
    with reserved_port() as port:
        words = "drain", "--redis-url", f"redis://127.0.0.1:{port}", ""
        assert offered(*words) == []
        with socket.create_server(("127.0.0.1", port)):
            assert offered(*words) == []
    assert offered("drain", "--config", "missing.yaml", "") == []


def test_bash_completes_an_id_and_is_offered_none_that_it_could_take_for_a_command(pooled, new_shell, caller):
    shell, stem = new_shell(pooled.settings, program=["/bin/bash"]), unique()
    for ending in ("-plain", "$(touch owned)", "; touch owned", "\nplain,`touch owned`", "*", ",x", "\\", HOSTILE):
        Session(caller, session_id=stem + ending).run()
    (shell.cwd / "rc").write_text('PS1="ready> "; eval "$(turnpike completion bash)"')
    (shell.home / "turnpike").write_text(PATIENT_TURNPIKE)
    (shell.home / "turnpike").chmod(0o755)
    path = f"{shell.home}:{shell.environment['PATH']}"
    bash = shell.start("--rcfile", "rc", "-i", env={"PATH": path}, keyboard=True)
    bash.wait_for("ready> ")

    # Were any other id offered, bash would stop at what they have in common.
    bash.type(f"turnpike status --json {stem[:-2]}\t >found; exit\r")

    assert bash.process.wait(scaled(60)) == 0, bash.screen
    assert json.loads((shell.cwd / "found").read_text())["session_id"] == f"{stem}-plain"
