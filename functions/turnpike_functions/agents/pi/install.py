"""Finding the pi CLI and the Node.js that runs it. No Python package brings either. All of this blocks."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from turnpike_core.errors import AgentStartFailed

PI_VERSION = "1.10.0"
NODE_VERSION = "22.19"
HOW_TO_INSTALL = (
    f"with Node.js {NODE_VERSION} or later, run `npm install --global --ignore-scripts "
    f"@earendil-works/pi-coding-agent@{PI_VERSION}`"
)

_RUN_BY_NODE = re.compile(rb"#! ?/usr/bin/env node\s")


def locate(named: str, environment: Mapping[str, str]) -> Path:
    wanted = os.path.expanduser(named or "pi")  # noqa: PTH111 (a `Path` raises for a user that does not exist)
    if found := shutil.which(wanted, path=environment.get("PATH")):
        return Path(found).absolute()
    where = f'at "{named}"' if named else "on PATH"
    raise AgentStartFailed(f"there is no pi CLI {where}; {HOW_TO_INSTALL}, or set pi_executable to the path of one")


def node_for(executable: Path, environment: Mapping[str, str]) -> list[str]:
    """The start of the command that runs the CLI: Node.js, or nothing for a wrapper or a compiled pi.

    npm puts `pi` beside the `node` that installed it. That one comes first, so `PATH` can keep another for the agent.
    """
    try:
        with executable.open("rb") as file:
            if not _RUN_BY_NODE.match(file.read(32)):
                return []
    except PermissionError:  # A compiled program can be run without being readable.
        return []
    if node := shutil.which("node", path=executable.parent) or shutil.which("node", path=environment.get("PATH")):
        return [str(Path(node).absolute())]
    raise AgentStartFailed(
        f'pi needs Node.js {NODE_VERSION} or later, and there is none beside "{executable}" or on PATH'
    )


def is_older(version: str, least: str) -> bool:
    """A version that has no number is taken to be new enough."""
    found, wanted = ([int(part) for part in re.findall(r"[0-9]+", text)] for text in (version, least))
    return bool(found) and found < wanted
