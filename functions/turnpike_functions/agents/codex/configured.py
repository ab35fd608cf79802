"""What Codex will find in its configuration files, for the few keys that a handler must know before the turn."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.files import read_regular
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_functions.agents.codex.command import CodexOptions
from turnpike_functions.hosts.base import Job

SYSTEM_FILE = Path("/etc/codex/config.toml")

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
    repository: Path | None
    has_project: bool
    """Whether the turn reads a project's `.codex` folder."""
    untrusted: list[str]
    """The folders that a gated turn must not trust, under every name that Codex may know them by."""
    layers: list[JsonObject] = field(repr=False, compare=False)
    """The turn's settings and each file's, the highest first."""

    @classmethod
    def read(cls, options: CodexOptions, home: Path, job: Job) -> Self:
        """The turn's settings outrank a project's files, which outrank the home's. No project chooses a login."""
        cwd, machine = options.turn.cwd, [_read(home / "config.toml"), *map(_read, _shown(SYSTEM_FILE, job))]
        folders = [] if options.turn.is_gated else _project(cwd, home, job)
        files = [_read(file) for folder in folders for file in _shown(folder / "config.toml", job)]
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
            repository=_root(cwd, job),
            has_project=bool(folders),
            untrusted=_untrusted(cwd, home, job) if options.turn.is_gated else [],
            layers=layers,
        )


def read_strictly(file: Path) -> JsonObject:
    """One of the operator's files. Raises `AgentStartFailed` if Codex would refuse to start with it."""
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise AgentStartFailed(f"Codex's {file} cannot be read: {error}") from None


def _first(layers: list[JsonObject], key: str) -> str:
    return next(filter(None, (as_text(layer.get(key)) for layer in layers)), "")


def _root(cwd: Path, job: Job) -> Path | None:
    return next((folder for folder in (cwd, *cwd.parents) if _has_content(folder / ".git", job)), None)


def _project(cwd: Path, home: Path, job: Job) -> list[Path]:
    """Where a project keeps settings, from the turn's directory up to the root of its repository."""
    root = _root(cwd, job) or cwd
    folders = (folder / ".codex" for folder in (cwd, *cwd.parents) if folder.is_relative_to(root))
    return [folder for folder in folders if folder != home and _has_content(folder, job)]


def _untrusted(cwd: Path, home: Path, job: Job) -> list[str]:
    """A project's settings could start programs, or give a subagent a role without hooks."""
    names = {Path(os.path.normpath(cwd)), Path(os.path.realpath(cwd))}
    if not any(_may_have_settings(name, job) if job.host.isolates else _project(name, home, job) for name in names):
        return []
    folders = [str(folder) for name in names for folder in (name, *name.parents)]
    return sorted({*folders, *map(os.path.realpath, folders)})  # Codex looks for a folder's real path first.


def _may_have_settings(cwd: Path, job: Job) -> bool:
    """A link can lead elsewhere in a sandbox than outside, so neither it nor a repository's root is relied on."""
    for path in (shown / ".codex" for folder in (cwd, *cwd.parents) for shown in _shown(folder, job)):
        try:
            if path.is_symlink() or any(path.iterdir()):
                return True
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError:  # A file can be read in a folder that cannot be listed.
            return True
    return False


def _has_content(path: Path, job: Job) -> bool:
    """The sandbox of any command on the machine may make an empty folder of such a name, to mount over it."""
    try:
        return os.path.lexists(path) and any(seen.is_file() or any(seen.iterdir()) for seen in _shown(path, job))
    except OSError:
        return False


def _shown(path: Path, job: Job) -> Iterator[Path]:
    with suppress(OSError):
        yield job.shown(path)


def _read(path: Path) -> JsonObject:
    """A file that cannot be read is left for Codex to complain of."""
    with suppress(OSError, ValueError, RecursionError):
        return tomllib.loads(read_regular(path, _MAX_FILE_BYTES).decode("utf-8-sig"))
    return {}
