"""The examples in the README and the docs, as a new user meets them: copied as they stand, and not always in luck."""

import ast
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.harness import scaled, script
from tests.harness.sessions import Session, ending, failed
from turnpike_cli.main import main
from turnpike_dev.environment import SYSTEM_PATH

ROOT = Path(__file__).parents[3]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "skills/SKILL.md"]

# No registry has the engine's own command. This takes the forms of `iii trigger` that the examples use.
_III = """
import json, sys
from iii import register_worker
_, _, function_id, *words = sys.argv
pairs = (word.split("=") for word in words)
payload = json.loads(words[1]) if words[0] == "--json" else {k: v == "true" or v for k, v in pairs}
iii = register_worker()
try:
    print(json.dumps(iii.trigger({"function_id": function_id, "payload": payload})))
finally:
    iii.shutdown()
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def try_out(pooled, tmp_path):
    """Runs a command in a directory that holds the recipes. It must exit by itself."""
    for code in blocks("docs/recipes.md", "python"):
        (tmp_path / code.split()[1]).write_text(code)

    def run(*command, **variables):
        environment = {"HOME": str(tmp_path), "III_URL": pooled.engine.url, "OTEL_ENABLED": "false", **variables}
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": scaled(60)}
        return subprocess.run(command, cwd=tmp_path, env=environment, **options)

    return run


def test_the_quickstart_runs(try_out):
    (code,) = blocks("README.md", "python")
    assert try_out(sys.executable, "-c", code).stdout == "reply 1 a\n"


def test_each_page_that_imports_the_sdk_says_to_install_the_version_that_is_tested():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (sdk,) = (requirement for requirement in extras["dev"] if requirement.startswith("iii-sdk"))
    importing = [page for page in PAGES if any("from iii import" in code for code in blocks(page, "python"))]
    assert ROOT / "README.md" in importing
    assert [page.name for page in importing if f"pip install {sdk}" not in page.read_text()] == []


def test_the_batch_recipe_names_a_missing_pool_and_exits(try_out, tmp_path):
    batch = tmp_path / "batch.py"
    batch.write_text(batch.read_text().replace('pool="batch"', 'pool="missing"'))  # this fleet has the pool "batch"
    done = try_out(sys.executable, "batch.py", "hi", "https://git.example.invalid/api.git")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith('unknown_pool: there is no pool "missing"')
    assert "Traceback" not in done.stderr


def test_a_recipe_exits_after_a_mistake_of_its_own_too(try_out):
    assert "IndexError" in try_out(sys.executable, "long_turn.py").stderr


def test_the_recipes_allow_the_commands_that_their_prompts_need(try_out, repos, tmp_path):
    prompt = script({"shell": "sh -c 'echo $((6 * 7)) > SECURITY.md'"})
    done = try_out(sys.executable, "batch.py", prompt, repos.create("api", {"name": "api"}))
    assert "+42" in (tmp_path / "1.patch").read_text(), done


def test_the_recipes_repeat_a_call_that_was_refused_as_overloaded():
    passing = re.search(r"^PASSING = (.+)", blocks("docs/recipes.md", "python")[0], re.MULTILINE)
    assert "overloaded" in ast.literal_eval(passing[1])


def test_the_example_of_a_live_edit_keeps_all_that_it_does_not_change(try_out, caller, live, tmp_path):
    before = {"pools": {"batch": {"max_running": 8}}, "options": {"model": "${NO_SUCH_VARIABLE:opus}"}}
    live(**before, max_session_cost_usd=10)
    (tmp_path / "iii.py.txt").write_text(_III)
    iii = f'iii() {{ {shlex.quote(sys.executable)} iii.py.txt "$@"; }}'
    (example,) = (code for page in PAGES for code in blocks(page, "sh") if "configuration::set" in code)

    done = try_out("/bin/sh", "-ec", f"{iii}\n{example}", PATH=":".join(SYSTEM_PATH), EDITOR="sed -i.old s/10/25/")

    assert done.returncode == 0, done.stderr
    after = caller.call("configuration::get", {"id": "turnpike", "raw": True})["value"]
    assert after == before | {"max_session_cost_usd": 25}


def test_a_requests_cost_cap_holds_for_that_request_alone(caller):
    session = Session(caller)
    session.run()
    assert ending(session.run(max_session_cost_usd=0.0001)) == failed("max_session_cost_exceeded")
    assert not session.run()["is_error"]


def test_every_turnpike_command_in_the_docs_has_the_flags_that_it_is_given():
    lines = [line for page in PAGES for code in blocks(page, "(?:sh|console)") for line in code.splitlines()]
    call = re.compile(r"(?:\$ |\w+=\S+ )?turnpike ((?:'[^']*'|[^|>\\])+)")
    examples = [found[1] for line in lines if (found := call.match(line))]
    assert len(examples) > 10
    for example in examples:
        command, words = main, shlex.split(example, comments=True)
        while hasattr(command, "get_command"):
            command = command.get_command(None, words.pop(0))
        assert command, example
        flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert {word.partition("=")[0] for word in words if re.match(r"--?\w", word)} <= flags, example
