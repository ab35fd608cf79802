"""Finding the pi CLI and the Node.js that runs it. No Python package brings either. All of this blocks."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

from turnpike_core.errors import AgentStartFailed
from turnpike_functions.agents.settings_files import read_settings

PI_VERSION = "1.10.0"
NODE_VERSION = "22.19"
_PACKAGE = "@earendil-works/pi-coding-agent"
HOW_TO_INSTALL = (
    f"with Node.js {NODE_VERSION} or later, run `npm install --global --ignore-scripts {_PACKAGE}@{PI_VERSION}`"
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


def files_of(launcher: list[str]) -> list[Path]:
    """What a sandbox must see to run this command, and no other program that is installed beside it."""
    *node, executable = map(Path, launcher)
    libraries = (path.resolve().parent.parent / "lib" for path in node)  # conda and Homebrew link Node.js to these.
    linked = (file for folder in libraries if any(folder.glob("libnode.so*")) for file in sorted(folder.glob("*.so.*")))
    return [*_package(executable.resolve()), executable, *node, *linked]


def _package(executable: Path) -> list[Path]:
    """A global installation has its dependencies inside the package, and any other has them around it."""
    manifests = ((folder, read_settings(folder / "package.json")) for folder in executable.parents)
    if not (package := next((folder for folder, manifest in manifests if manifest.get("name") == _PACKAGE), None)):
        return []
    around = [folder for folder in package.parents if folder.name == "node_modules"]
    return [around[-1] if around and around[0].parent.name != "lib" else package]


def is_older(version: str, least: str) -> bool:
    """A version that has no number is taken to be new enough."""
    found, wanted = ([int(part) for part in re.findall(r"[0-9]+", text)] for text in (version, least))
    return bool(found) and found < wanted
