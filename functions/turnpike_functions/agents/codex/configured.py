"""What Codex will find in its configuration files, for the few keys that a handler must know before the turn."""

import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_text
from turnpike_functions.agents.codex.command import CodexOptions

_SYSTEM_FILE = Path("/etc/codex/config.toml")
_MAX_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class Configured:
    model: str
    """The model, or empty if the choice is left to Codex."""
    has_mcp_servers: bool

    @classmethod
    def read(cls, options: CodexOptions, home: Path) -> Self:
        """A project's files outrank the turn's settings, which outrank the home's file."""
        projects = map(_read, _project_files(options.turn.cwd))
        layers = [*projects, options.settings, _read(home / "config.toml"), _read(_SYSTEM_FILE)]
        models = (options.turn.model, *(as_text(layer.get("model")) for layer in layers))
        # A plugin may bring servers of its own.
        has_servers = any(layer.get("mcp_servers") or layer.get("plugins") for layer in layers)
        return cls(next(filter(None, models), ""), has_servers)


def _project_files(cwd: Path) -> Iterator[Path]:
    """The project's configuration files, from the turn's directory up to the root of its repository."""
    folders = [cwd, *cwd.parents]
    root = next((index for index, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    return (folder / ".codex/config.toml" for folder in folders[: root + 1])


def _read(path: Path) -> JsonObject:
    """A file that cannot be read is left for Codex to complain of."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
            return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return {}
