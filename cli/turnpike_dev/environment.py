"""A complete environment for the agent CLIs that owes nothing to the user's own: no login, no settings, no network."""

import os
from pathlib import Path

import tomlkit

SYSTEM_PATH = ("/usr/bin", "/bin", "/usr/sbin", "/sbin")
DUMMY_KEY = "scripted-model-needs-no-key"


def agent_environment(home: Path, model_url: str, *, retries: int = 0) -> dict[str, str]:
    """Create `home`, and return the variables under which both CLIs live there and ask only the model given."""
    claude_home, codex_home, temporary = home / ".claude", home / ".codex", home / "tmp"
    for directory in (claude_home, codex_home, temporary):
        directory.mkdir(parents=True, exist_ok=True)
    (codex_home / "config.toml").write_text(_codex_config(model_url, retries))
    environment = {
        "PATH": os.pathsep.join(SYSTEM_PATH),
        "HOME": str(home),
        "TMPDIR": str(temporary),
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "CLAUDE_CONFIG_DIR": str(claude_home),
        "ANTHROPIC_BASE_URL": model_url,
        "ANTHROPIC_API_KEY": DUMMY_KEY,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": str(retries),
        "CODEX_HOME": str(codex_home),
        "OPENAI_API_KEY": DUMMY_KEY,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_AUTHOR_NAME": "Turnpike",
        "GIT_AUTHOR_EMAIL": "turnpike@example.invalid",
        "GIT_COMMITTER_NAME": "Turnpike",
        "GIT_COMMITTER_EMAIL": "turnpike@example.invalid",
    }
    if os.geteuid() == 0:
        environment["IS_SANDBOX"] = "1"  # without it, Claude Code refuses `bypassPermissions` to root
    return environment


def _codex_config(model_url: str, retries: int) -> str:
    provider = {
        "name": "scripted",
        "base_url": f"{model_url}/v1",
        "env_key": "OPENAI_API_KEY",
        "wire_api": "responses",
        "request_max_retries": retries,
        "stream_max_retries": retries,
    }
    return tomlkit.dumps(
        {
            # A model that the pinned Codex knows, so that it offers `exec_command` and prints no warning.
            "model": "gpt-5.5",
            "model_provider": "scripted",
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "features": {"plugins": False},
            "model_providers": {"scripted": provider},
        }
    )
