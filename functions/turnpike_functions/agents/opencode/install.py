"""Finding the OpenCode CLI, which no Python package brings, and telling whether its version will do."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.threads import in_thread
from turnpike_functions.agents.driver import version_of
from turnpike_functions.hosts.base import Job

VERSION = "1.19.5"
_HOW_TO_INSTALL = f"run `npm install --global opencode-ai@{VERSION}`, or set opencode_executable to the path of one"

# OpenCode makes folders in all of these even to print its version.
_PLACES = ("XDG_DATA_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "TMPDIR")
# Asking takes half a second, so each file is asked once.
_versions: dict[tuple[Path, int, int], str] = {}


def locate(named: str, environment: Mapping[str, str]) -> Path:
    wanted = os.path.expanduser(named or "opencode")  # noqa: PTH111 (a `Path` raises for a user that does not exist)
    if found := shutil.which(wanted, path=environment.get("PATH")):
        return Path(found).absolute()
    where = f'at "{named}"' if named else "on PATH"
    raise AgentStartFailed(f"there is no OpenCode CLI {where}; {_HOW_TO_INSTALL}")


async def supported_version(executable: Path, job: Job) -> str:
    """Raises `AgentStartFailed` for any other. OpenCode 2 has other lines, plugins and tables, and starts a daemon."""
    status = await in_thread(executable.stat)
    key = (executable, status.st_ino, status.st_mtime_ns)
    if not (version := _versions.get(key)):
        async with job.apart() as apart:
            variables = dict.fromkeys(_PLACES, str(await apart.make_scratch()))
            version = await version_of([str(executable)], apart, variables)
    if version == "unknown" or not _numbers(VERSION) <= _numbers(version) < [2]:
        raise AgentStartFailed(
            f'"{executable}" is OpenCode {version}, and Turnpike runs OpenCode 1, from {VERSION} on; {_HOW_TO_INSTALL}'
        )
    return _versions.setdefault(key, version)


def _numbers(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]
