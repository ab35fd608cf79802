"""The chat of docs/recipes.md, as it is printed."""

import re
import sys
from pathlib import Path

from tests.harness import eventually, scaled, script
from tests.harness.sessions import Session
from turnpike_dev.model.scripts import ASIDE

RECIPES = Path(__file__).parents[2] / "docs" / "recipes.md"


def test_the_chat_recipe_approves_steers_undoes_and_tries_two_approaches(
    pooled, caller, claude, new_shell, monkeypatch
):
    monkeypatch.setattr("turnpike_core.queries.turns._TURN_BYTES", 2**30)  # Each page of `turns::list` has one turn.
    shell = new_shell({"engine_url": pooled.engine.url}, program=[sys.executable])
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", RECIPES.read_text(), re.DOTALL):
        (shell.cwd / name).write_text(code)
    chat = shell.start("chat.py", claude.id, keyboard=True, env={"III_URL": pooled.engine.url, "OTEL_ENABLED": "false"})

    def tell(line, until, times=1):
        before = chat.screen.count(until)
        chat.type(f"{line}\r")
        eventually(lambda: chat.screen.count(until) == before + times, f"{until} after {line}")

    def write(word):
        return script({"shell": f"echo {word} >> notes"})

    def notes(session_id):
        return Session(caller, session_id=session_id).call("workspace::read", path="notes")["text"].split()

    tell(write("kept"), "[approval 1]")
    chat.type(f"{ASIDE}be brief\r")
    tell("/undo", "[there is no earlier turn")
    tell("/allow 1", "[end]")
    assert "be brief" in pooled.model.requests[-1].text
    assert pooled.model.requests[-1].turn.spec.request["permission_mode"] == "default"
    tell("/deny 1", "[an earlier answer stands]")

    question = {"tool": "ask", "input": {"questions": [{"question": "Which?"}, {"question": "Why?"}]}}
    tell(script(question, {"shell": "echo undone >> notes", "text": "[a]\n[b]"}), "[question 2]")
    tell("/allow 2 plum", "[wrong_answer]")
    tell("/allow 2 plum | ripe", "[approval 3]")
    tell("/allow 3", "[end]")
    assert ": | [a]\n  | [b]" in chat.screen
    assert notes(claude.id) == ["kept", "undone"]
    tell("/undo", "[undone]")

    tell(f"/try {write('this')} | {write('that')}", "[approval", times=2)
    forks = {word: (fork, n) for fork, n, word in re.findall(r"(\S+): \[approval (\d).*echo (th..)", chat.screen)}
    tell(f"/allow {forks['this'][1]}", "[end]")
    tell(f"/deny {forks['that'][1]} not that one", "[end]")
    assert "not that one" in pooled.model.requests[-1].text
    assert [notes(fork) for fork in (forks["this"][0], forks["that"][0])] == [["kept", "this"], ["kept"]]

    tell(f"/use {forks['this'][0]}\r{write('more')}", f"{forks['this'][0]}: [approval 6]")
    tell("/stop", "[aborted]")
    chat.type("\x04")
    chat.process.wait(scaled(60))
    assert chat.process.returncode == 0
