"""The files that iii's tools and agents read, against what the relay registers."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import yaml

from turnpike_cli.main import COMMANDS
from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings, variable

ROOT = Path(__file__).parents[3]
SKILL = (ROOT / "skills/SKILL.md").read_text()


def read(name):
    return yaml.safe_load((ROOT / name).read_text())


def registered(caller):
    """The relay's function ids, each with whether it is internal."""
    functions = caller.call("engine::functions::list", {"include_internal": True})["functions"]
    marks = {
        function["function_id"]: function.get("metadata") or {} for function in functions if not function.get("private")
    }
    return {function_id: mark.get("internal", False) for function_id, mark in marks.items() if "turnpike" in mark}


def test_the_manifest_has_only_keys_that_the_engine_takes_and_starts_the_relay():
    manifest, project = read("iii.worker.yaml"), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    # With `deploy: bundle` the engine refuses `setup`, and with `runtime` compose wants a VM.
    assert set(manifest) <= {"iii", "name", "description", "manifest", "tags", "scripts", "env", "resources"}
    assert set(manifest["scripts"]) <= {"setup", "install", "start"}
    assert (manifest["description"], (ROOT / manifest["manifest"]).is_file()) == (project["description"], True)
    *_, program, command = shlex.split(manifest["scripts"]["start"])
    assert (Path(program).name in project["scripts"], COMMANDS[command]) == (True, "services:relay")


def test_the_compose_example_runs_this_worker_with_real_settings_and_lets_it_drain():
    compose = read("infra/worker-compose.yaml")
    (container,) = compose["containers"].values()
    assert (ROOT / "infra" / container["worker"].removeprefix("path://") / "iii.worker.yaml").is_file()
    ours = {name for name in map(variable, Settings.model_fields) if name.startswith("TURNPIKE_")}
    assert set(container["environment"]) <= ours  # compose refuses its own III_* variables
    stop_seconds = 60 * int(compose["stop_timeout"].removesuffix("m"))
    assert float(container["environment"]["TURNPIKE_DRAIN_SECONDS"]) < stop_seconds


def test_the_permissions_deny_answering_and_what_is_internal_and_allow_only_questions(fleet):
    fleet.add_relay(agents=list(AGENTS))
    functions, rules = registered(fleet.caller()), read("iii-permissions.yaml")["rules"]
    denied = {rule[1:] for rule in rules if rule.startswith("!")}
    allowed = {rule for rule in rules if not rule.startswith("!")}
    assert denied == {
        function_id for function_id, internal in functions.items() if internal or function_id.endswith("::respond")
    }
    assert allowed == {
        function_id for function_id in functions if function_id.endswith(("status", "result", "sessions::list"))
    }


def test_the_skill_teaches_every_function_and_its_examples_work(caller):
    assert yaml.safe_load(SKILL.split("---")[1])["name"] == read("iii.worker.yaml")["name"]
    examples = [shlex.split(line) for line in re.findall(r"^iii trigger .*", SKILL, re.MULTILINE)]
    public = {function_id for function_id, internal in registered(caller).items() if not internal}
    taught = {words[2].replace("codex::", "claude::") for words in examples}
    assert taught == {function_id.replace("codex::", "claude::") for function_id in public} - {
        "run::start_and_wait",
        "claude::respond",
        "turnpike::handlers::drain",
    }

    for _, _, function_id, *_, payload in examples:
        schema = caller.call("engine::functions::info", {"function_id": function_id}).get("request_schema") or {}
        assert set(json.loads(payload)) <= set(schema.get("properties", ())), function_id
        reply = caller.call(function_id, json.loads(payload))
        while function_id == "claude::result" and reply["state"] != "settled":
            reply = caller.call(function_id, json.loads(payload))
        assert not {"is_error", "busy"} & {key for key, value in reply.items() if value}, reply
    assert caller.call("claude::result", {"turn_id": reply["turn_id"], "wait_ms": 600_000})["outcome"]["result"]
