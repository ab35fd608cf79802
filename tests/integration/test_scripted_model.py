"""The scripted model, as the real CLIs and a plain HTTP client meet it."""

import json
import signal
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import claude_agent_sdk
import codex_cli_bin
import pytest

from tests.harness import eventually
from turnpike_dev.environment import agent_environment
from turnpike_dev.model import script
from turnpike_functions.turn.prompts import CARRY_ON

CLAUDE = Path(claude_agent_sdk.__file__).parent / "_bundled" / "claude"
COMMANDS = {
    "claude": [CLAUDE, "--permission-mode", "bypassPermissions", "-p"],
    "codex": [codex_cli_bin.bundled_codex_path(), "exec", "--skip-git-repo-check", "-s", "danger-full-access"],
}


def ask(model, *messages):
    body = json.dumps({"model": "m", "messages": messages}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{model.url}/v1/messages", body) as response:
        return {"role": "assistant", "content": json.load(response)["content"]}


def user(content):
    return {"role": "user", "content": content}


def result_of(answer):
    return user([{"type": "tool_result", "tool_use_id": answer["content"][-1]["id"]}])


@pytest.mark.parametrize("agent", COMMANDS)
def test_the_real_cli_runs_a_script(agent, model, tmp_path):
    prompt = script(
        {"thinking": "two at once", "text": "Starting.", "tools": [{"shell": "echo a >a"}, {"shell": "echo b >b"}]},
        {"shell": "cat a b >both"},
        {"text": "do", "chunks": 2},
    )
    done = subprocess.run(
        [*COMMANDS[agent], f"Please follow {prompt} now."],
        env=agent_environment(tmp_path / "home", model.url),
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == "dodo", done.stderr
    assert (tmp_path / "both").read_text() == "a\nb\n"
    assert len(model.requests) == 3


@pytest.mark.parametrize(
    "filler",
    [CARRY_ON, "[Request interrupted by user]", "<system-reminder>x</system-reminder>", "<task-notification>done"],
)
def test_a_script_goes_on_after_words_that_are_not_a_new_prompt(model, filler):
    prompt = user(script({"shell": "one"}, {"shell": "two"}))
    first = ask(model, prompt)
    made_up = {"role": "assistant", "content": "No response requested."}
    second = ask(model, prompt, first, result_of(first), made_up, user(filler))
    assert second["content"][0]["input"] == {"command": "two"}


@pytest.mark.parametrize("place", ["system", "reminder", "result"])
@pytest.mark.parametrize(("words", "command"), [("ASIDE be quick", "two"), (script({"shell": "other"}), "other")])
def test_a_message_that_claude_code_folds_in_is_a_prompt_unless_it_is_an_aside(model, place, words, command):
    prompt = user(script({"shell": "one"}, {"shell": "two"}))
    (result,) = result_of(first := ask(model, prompt))["content"]
    folded = f"The user sent a new message while you were working:\n{words}\n\nThis is how Claude Code surfaces them."
    reminder = f"<system-reminder>\n{folded}\n</system-reminder>"
    after = {
        "system": [user([result]), {"role": "system", "content": folded}],
        "reminder": [user([result, {"type": "text", "text": reminder}])],
        "result": [user([result | {"content": [{"type": "text", "text": f"output\n\n{reminder}"}]}])],
    }
    assert ask(model, prompt, first, *after[place])["content"][0]["input"] == {"command": command}


def test_a_new_prompt_ends_the_script_and_the_reply_counts_the_history(model):
    prompt = user(script({"shell": "one"}, {"shell": "two"}))
    first = ask(model, prompt)
    assert ask(model, prompt, first, result_of(first), user("hello"))["content"][0]["text"] == "reply 2"


def test_text_that_was_cut_short_is_served_again(model):
    prompt = user(script({"text": "ab", "chunks": 2}))
    assert ask(model, prompt, {"role": "assistant", "content": "ab"}, user(CARRY_ON))["content"][0]["text"] == "abab"


def test_a_tool_call_without_its_result_is_refused(model):
    prompt = user(script({"shell": "one"}))
    with pytest.raises(urllib.error.HTTPError, match="400"):
        ask(model, prompt, ask(model, prompt), user("hello"))


def test_an_error_is_served_as_often_as_scripted(model):
    prompt = user(script({"error": 529, "times": 1, "text": "better"}))
    with pytest.raises(urllib.error.HTTPError, match="529"):
        ask(model, prompt)
    assert ask(model, prompt)["content"][0]["text"] == "better"


def test_a_held_answer_waits_for_its_release(model):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, model, user(script({"hold": "go", "text": "late"})))
        eventually(lambda: model.held("go"))
        assert not answer.done()
        model.release("go")
        assert answer.result()["content"][0]["text"] == "late"
    assert not model.held("go")


@pytest.mark.parametrize(("agent", "resume"), [("claude", ["--continue"]), ("codex", ["resume", "--last"])])
def test_the_real_cli_carries_on_with_a_script_after_an_interruption(agent, resume, model, tmp_path):
    prompt = script({"shell": "echo 0 >>steps"}, {"hold": "cut", "shell": "echo 1 >>steps"}, {"text": "done"})
    place = {"env": agent_environment(tmp_path / "home", model.url), "cwd": tmp_path, "stdin": subprocess.DEVNULL}
    with subprocess.Popen([*COMMANDS[agent], prompt], **place) as first:
        try:
            eventually(lambda: model.held("cut"))
        finally:
            first.send_signal(signal.SIGINT)
    eventually(lambda: not model.held("cut"))
    model.release("cut")
    second = subprocess.run([*COMMANDS[agent], *resume, CARRY_ON], capture_output=True, text=True, **place)
    assert second.stdout.strip() == "done", second.stderr
    assert (tmp_path / "steps").read_text() == "0\n1\n"
