"""This machine's Codex: where its executable and its tools are."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

from turnpike_core.errors import AgentStartFailed


class Installation(NamedTuple):
    executable: Path
    search_path: str
    """The `PATH` for the CLI's process."""
    changed_ns: int
    """When the executable last changed, which tells one version at this path from another."""
    is_pinned: bool

    @classmethod
    def at(cls, executable: Path, environment: Mapping[str, str]) -> Self:
        """The pinned CLI comes with tools of its own."""
        search_path, (pinned, tools) = environment.get("PATH", os.defpath), _pinned()
        if executable == pinned and tools:
            search_path = f"{tools}{os.pathsep}{search_path}"
        return cls(executable, search_path, executable.stat().st_mtime_ns, executable == pinned)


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


def _pinned() -> tuple[Path | None, Path | None]:
    """The CLI that the package brings, and the folder of its tools."""
    try:
        import codex_cli_bin

        return codex_cli_bin.bundled_codex_path(), codex_cli_bin.bundled_path_dir()
    except (ImportError, FileNotFoundError):
        return None, None
