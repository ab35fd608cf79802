import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.examples import examples
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import TurnSpec
from turnpike_functions.agents.codex import warmth
from turnpike_functions.agents.codex.command import CodexOptions, Inputs
from turnpike_functions.agents.codex.configured import Configured
from turnpike_functions.agents.codex.launch import Launch
from turnpike_functions.turn.resolve import ResolvedTurn

FILES = Inputs(Path("/state"))
JOB = SimpleNamespace(shown=lambda path: path)
VALUES = st.recursive(
    st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=10,
)


def options(request=None, *, context=None, live=None, config=None, **turn):
    spec = TurnSpec(
        prompt="hi", request=request or {}, config=config or {}, iii_context=context, live=LiveSettings.parse(live)
    )
    return CodexOptions.of(ResolvedTurn(spec, Path("/w"), **turn))


def test_empty_fields_mean_the_defaults():
    assert options({"sandbox_mode": "", "approval_policy": ""}).exec_arguments(FILES, {"TAG": "t"}, "p", None) == [
        *("exec", "--json", "--profile=p", "--config=features.unbounded_connection_retries=false"),
        *('--config=approval_policy="never"', '--config=sqlite_home="/state"'),
        *('--config=shell_environment_policy.set.TAG="t"', "--sandbox=workspace-write", "--cd=/w"),
        "--skip-git-repo-check",
    ]


def test_values_stay_text_and_images_follow_the_thread():
    request = {"additional_directories": ["--oss"], "skip_git_repo_check": False}
    files = Inputs(Path("/state"), [Path("/i.png")])
    assert options(request, model="--help", native_id="th-1").exec_arguments(files, {}, "p", Path("/schema"))[6:] == [
        *("--model=--help", "--sandbox=workspace-write", "--cd=/w", "--output-schema=/schema", "--add-dir=/w/--oss"),
        *("resume", "th-1", "--image=/i.png"),
    ]


def test_a_request_wins_over_the_operator_who_wins_over_derived_settings():
    live = {"codex_config": {"a": 1, "b": {"c": 1}, "model_reasoning_effort": "low"}}
    request = {
        "reasoning_effort": "high",
        "codex_config": {"a": {"n": None}, "b.d": 2, "developer_instructions": "own"},
    }
    resolved = options(request, context="bus", live=live, config={"base_url": "http://u"})
    assert tomllib.loads(resolved.profile()) == {
        "openai_base_url": "http://u",
        "model_reasoning_effort": "low",
        "approval_policy": "never",
        "developer_instructions": "own",
        "a": '{"n":null}',
        "b": {"c": 1, "d": 2},
    }
    assert resolved.turn.spec.live.codex_config["b"] == {"c": 1}
    assert options(context="bus").instructions == "bus"


def test_switches_are_arguments_and_secrets_are_not():
    config = {"features": {"plugins": False}, "mcp_servers": {"a": {"env": {"KEY": "SECRET"}}}}
    resolved = options({"codex_config": config}, config={"base_url": "http://SECRET@u"})
    launch = Launch.of(resolved, Configured.read(resolved, Path("/no/home"), JOB), FILES, {}, "SECRET", "")
    for arguments in (resolved.exec_arguments(FILES, {}, "p", None), launch.arguments):
        assert "--config=features.plugins=false" in arguments
        assert "SECRET" not in " ".join(arguments)
    assert launch.thread["config"]["mcp_servers.a.env.KEY"] == "SECRET"


def test_relative_paths_start_at_the_home_as_in_a_profile():
    config = {
        "model_catalog_json": "a",
        "agents.b.config_file": "~/b",
        "skills.config": [{"path": "c"}, {"path": "/d"}],
    }
    resolved = options({"codex_config": config})
    launch = Launch.of(resolved, Configured.read(resolved, Path("/no/home"), JOB), FILES, {}, "", "")
    assert '--config=model_catalog_json="/no/home/a"' in launch.arguments
    assert launch.thread["config"]["skills.config"] == [{"path": "/no/home/c"}, {"path": "/d"}]
    assert launch.thread["config"]["agents.b.config_file"] == "~/b"


@pytest.mark.parametrize(
    ("config", "may_stay"),
    [
        ({"model_verbosity": "low"}, True),
        ({"notify": ["say", "done"]}, False),
        ({"mcp_servers.files.command": "serve"}, False),
        ({"features.memories": True}, False),
    ],
)
def test_no_process_is_kept_that_would_be_paused_with_work_of_its_own(config, may_stay):
    home = Path("/no/home")
    configured = Configured.read(options({"codex_config": config}), home, JOB)
    assert (warmth.fingerprint(configured, Path("/w"), home, home, JOB) is not None) == may_stay


@settings(derandomize=True, deadline=None, database=None, max_examples=examples())
@given(VALUES)
def test_any_setting_reads_back_equal(value):
    assert tomllib.loads(options({"codex_config": {"key": value}}).profile())["key"] == value


def test_many_settings_are_written_in_a_moment():
    began = time.process_time()
    profile = options({"codex_config": {f"a.k{n}": n for n in range(20_000)}}).profile()
    assert time.process_time() - began < 5
    assert len(tomllib.loads(profile)["a"]) == 20_000
