"""What Codex will find in its configuration files, for the few keys that a handler must know before the turn."""

import os
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_functions.agents.codex.command import CodexOptions

_SYSTEM_FILE = Path("/etc/codex/config.toml")
_LOGIN_SETTINGS = ("cli_auth_credentials_store", "forced_login_method")
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Configured:
    home: Path
    model: str
    """The model, or empty if the choice is left to Codex."""
    has_mcp_servers: bool
    provider_name: str
    provider: JsonObject
    """The provider's table, which is empty for one that is built in."""
    login_settings: dict[str, str]
    """Where a login is stored, and which kind is allowed."""
    reviews_itself: bool
    """Whether requests for approval go to a model."""
    is_in_repository: bool
    untrusted: list[str]
    """The folders that a gated turn must not trust, under every name that Codex may know them by."""

    @classmethod
    def read(cls, options: CodexOptions, home: Path) -> Self:
        """The turn's settings outrank a project's files, which outrank the home's. No project chooses a login."""
        cwd, machine = options.turn.cwd, [_read(home / "config.toml"), _read(_SYSTEM_FILE)]
        files = [] if options.turn.is_gated else [_read(folder / "config.toml") for folder in _project(cwd, home)]
        own, layers = [options.settings, *machine], [options.settings, *files, *machine]
        name = _first(own, "model_provider") or "openai"
        tables = (as_object(as_object(layer.get("model_providers")).get(name)) for layer in reversed(own))
        return cls(
            home=home,
            model=options.turn.model or _first(layers, "model"),
            # A plugin may bring servers of its own.
            has_mcp_servers=any(layer.get("mcp_servers") or layer.get("plugins") for layer in layers),
            provider_name=name,
            provider={key: value for table in tables for key, value in table.items()},
            login_settings={key: value for key in _LOGIN_SETTINGS if (value := _first(own, key))},
            reviews_itself=_first(layers, "approvals_reviewer") in ("auto_review", "guardian_subagent"),
            is_in_repository=_root(cwd) is not None,
            untrusted=_untrusted(cwd, home) if options.turn.is_gated else [],
        )


def file_problem(home: Path) -> str | None:
    """Why Codex would refuse to start with the file in its home."""
    try:
        tomllib.loads((home / "config.toml").read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        pass
    except (OSError, ValueError) as error:
        return f"Codex's {home / 'config.toml'} cannot be read: {error}"
    return None


def _first(layers: list[JsonObject], key: str) -> str:
    return next(filter(None, (as_text(layer.get(key)) for layer in layers)), "")


def _root(cwd: Path) -> Path | None:
    return next((folder for folder in (cwd, *cwd.parents) if _has_content(folder / ".git")), None)


def _project(cwd: Path, home: Path) -> list[Path]:
    """Where a project keeps settings, from the turn's directory up to the root of its repository."""
    root = _root(cwd) or cwd
    folders = (folder / ".codex" for folder in (cwd, *cwd.parents) if folder.is_relative_to(root))
    return [folder for folder in folders if folder != home and _has_content(folder)]


def _untrusted(cwd: Path, home: Path) -> list[str]:
    """A project's settings could start programs, or give a subagent a role without hooks."""
    names = {Path(os.path.normpath(cwd)), Path(os.path.realpath(cwd))}
    if not any(_project(name, home) for name in names):
        return []
    folders = [str(folder) for name in names for folder in (name, *name.parents)]
    return sorted({*folders, *map(os.path.realpath, folders)})  # Codex looks for a folder's real path first.


def _has_content(path: Path) -> bool:
    """The sandbox of any command on the machine may make an empty folder of such a name, to mount over it."""
    try:
        return path.is_file() or any(path.iterdir())
    except OSError:
        return False


def _read(path: Path) -> JsonObject:
    """A file that cannot be read is left for Codex to complain of."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return {}
