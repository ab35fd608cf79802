"""The environment and the configuration of a scripted run, in which no agent CLI can reach a login or a real model."""

import os
from collections.abc import Collection
from pathlib import Path

from turnpike_core.agents import AGENTS
from turnpike_core.agents.entry import ScriptedRun
from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.live import LiveSettings
from turnpike_core.values.jsonio import JsonObject

SYSTEM_PATH = ("/usr/bin", "/bin", "/usr/sbin", "/sbin")
DUMMY_KEY = "scripted-model-needs-no-key"


def agent_environment(home: Path, model_url: str, *, retries: int = 0) -> dict[str, str]:
    """Create `home`, and return the variables under which every agent's CLI lives there and asks only that model."""
    (temporary := home / "tmp").mkdir(parents=True, exist_ok=True)
    environment = {
        "PATH": os.pathsep.join(SYSTEM_PATH),
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_AUTHOR_NAME": "Turnpike",
        "GIT_AUTHOR_EMAIL": "turnpike@example.invalid",
        "GIT_COMMITTER_NAME": "Turnpike",
        "GIT_COMMITTER_EMAIL": "turnpike@example.invalid",
    }
    for entry in AGENTS.values():
        (agent_home := entry.home(environment)).mkdir(parents=True, exist_ok=True)
        environment[entry.home_variable] = str(agent_home)
        environment |= entry.scripted_environment(ScriptedRun(model_url, DUMMY_KEY, agent_home, retries))
    return environment


def scripted_seeds(seeds: JsonObject) -> JsonObject:
    """The live keys and the agents' sections of a configuration file, without the keys that no entry allows."""
    allowed = set(LiveSettings.model_fields)
    for name, entry in AGENTS.items():
        if entry.live_keys:
            allowed -= entry.live_keys.model_fields.keys() - entry.scripted_keys
        allowed |= {f"{name}.{key}" for key in (*AgentConfig.model_fields, *entry.scripted_keys)}
    return _only(allowed, seeds)


def _only(paths: Collection[str], values: JsonObject, within: str = "") -> JsonObject:
    kept = {}
    for key, value in values.items():
        if (path := within + key) in paths:
            kept[key] = value
        elif isinstance(value, dict) and (inner := _only(paths, value, f"{path}.")):
            kept[key] = inner
    return kept
