"""Finding the operator's programs, skills and instructions, which a sandbox gets read-only. All of this blocks."""

import glob
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from turnpike_core.runtime.files import open_regular

SHARED_FOLDER = ".agents"
"""The folder of the user's home from which several agents load skills."""


def user_home(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("HOME") or Path.home())


def shared_skills(environment: Mapping[str, str]) -> dict[str, Path]:
    return links_to(user_home(environment) / SHARED_FOLDER, ["skills"], under=SHARED_FOLDER)


def names_in(folder: Path) -> list[str]:
    """What one of the operator's folders holds, if it is there, without its hidden files."""
    with suppress(OSError):
        return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    return []


def matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    return [name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=folder))]  # noqa: PTH207


def program_files(executable: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    """A CLI, and if that is a launcher from npm, Node and the packages among which it finds its binary."""
    yield executable
    with suppress(OSError), open_regular(executable) as file:
        is_launcher = re.match(rb"#!.*\bnode\b", file.readline(200))
        if is_launcher and (node := shutil.which("node", path=environment.get("PATH"))):
            yield Path(node)
            yield from [folder for folder in executable.resolve().parents if folder.name == "node_modules"][-1:]


def links_to(folder: Path, names: Iterable[str], *, under: str) -> dict[str, Path]:
    """A link for each of these that the operator's folder has."""
    return {f"{under}/{name}": folder / name for name in names if os.access(folder / name, os.R_OK)}


def with_linked_entries(paths: Iterable[Path]) -> list[Path]:
    """The paths, and those of their entries that are links, as a skill that is kept elsewhere is."""
    found = []
    for path in paths:
        found.append(path)
        with suppress(OSError), os.scandir(path) as entries:
            found += sorted(Path(entry) for entry in entries if entry.is_symlink() and os.access(entry, os.R_OK))
    return found
