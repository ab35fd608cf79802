"""This machine's Codex: where its executable is, and whether it is logged in."""

import os
import shutil
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from turnpike_core.errors import AgentStartFailed
from turnpike_core.values.shapes import as_object, as_text

_KEY_VARIABLES = ("CODEX_API_KEY", "CODEX_ACCESS_TOKEN", "OPENAI_API_KEY")


class Installation(NamedTuple):
    executable: Path
    search_path: str
    """The `PATH` for the CLI's process."""
    changed_ns: int
    """When the executable last changed, which tells one version at this path from another."""

    @classmethod
    def at(cls, executable: Path, environment: Mapping[str, str]) -> Self:
        """The pinned CLI comes with tools of its own."""
        search_path, (pinned, tools) = environment.get("PATH", os.defpath), _pinned()
        if executable == pinned and tools:
            search_path = f"{tools}{os.pathsep}{search_path}"
        return cls(executable, search_path, executable.stat().st_mtime_ns)


def locate(named: str, environment: Mapping[str, str]) -> Path:
    """The named CLI, else the pinned one, else the one on `PATH`."""
    if not named and (pinned := _pinned()[0]):
        return pinned
    wanted = os.path.expanduser(named or "codex")  # noqa: PTH111 (a `Path` would drop "./")
    if found := shutil.which(wanted, path=environment.get("PATH")):
        return Path(found).absolute()
    if named:
        raise AgentStartFailed(f'failed to spawn codex: "{named}" is not an executable file; correct codex_executable')
    raise AgentStartFailed("failed to spawn codex: it is not installed; install iii-turnpike[codex], or put it on PATH")


def login_problem(home: Path, environment: Mapping[str, str]) -> str | None:
    """Why Codex seems to have no login. This looks for signs of one, and reads no credentials."""
    try:
        config = tomllib.loads((home / "config.toml").read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        config = {}
    except (OSError, ValueError) as error:
        return f"Codex's {home / 'config.toml'} cannot be read: {error}"
    name = as_text(config.get("model_provider")) or "openai"
    provider = as_object(as_object(config.get("model_providers")).get(name))
    if variable := as_text(provider.get("env_key")):
        return None if environment.get(variable) else f'Codex\'s model provider "{name}" has no key; set {variable}'
    if name != "openai" and not provider.get("requires_openai_auth"):
        return None
    in_keyring = config.get("cli_auth_credentials_store") in ("keyring", "auto")
    if in_keyring or (home / "auth.json").is_file() or any(map(environment.get, _KEY_VARIABLES)):
        return None
    return f"Codex is not logged in under {home}; run `codex login` there, or set CODEX_API_KEY"


def _pinned() -> tuple[Path | None, Path | None]:
    """The CLI that the package brings, and the folder of its tools."""
    try:
        import codex_cli_bin

        return codex_cli_bin.bundled_codex_path(), codex_cli_bin.bundled_path_dir()
    except (ImportError, FileNotFoundError):
        return None, None
