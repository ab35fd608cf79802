"""Finding the files that the private index lacks, also inside nested repositories."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.snapshots.format import EMPTY_TREE, FILE
from turnpike_core.snapshots.git import join_paths, split_paths
from turnpike_core.snapshots.trees import remove as remove
from turnpike_core.snapshots.vault import Vault

_MAX_PATHSPECS = 100


@dataclass
class Untracked:
    files: list[str]
    directories: list[str]  # the outermost ones in which the index has nothing
    repositories: list[str]  # those among or under them


def ignore_rules(vault: Vault) -> list[str]:
    exclude = vault.work_tree / ".git" / "info" / "exclude"
    return ["--exclude-standard", *([f"--exclude-from={exclude}"] if exclude.is_file() else [])]


async def list_others(vault: Vault, *arguments: str) -> tuple[list[str], list[str]]:
    """Files and directories that are neither in the index nor ignored."""
    paths = split_paths(await vault.git("ls-files", "-z", "--others", *ignore_rules(vault), *arguments))
    return [path for path in paths if path[-1] != "/"], [path[:-1] for path in paths if path[-1] == "/"]


async def untracked(vault: Vault) -> Untracked:
    files, directories = await list_others(vault, "--directory")
    found = Untracked(files, directories, [])
    if not directories:
        return found
    within = directories if len(directories) <= _MAX_PATHSPECS else []
    placeholders: list[str] = []
    try:
        while True:
            inner, repositories = await list_others(vault, "--", *within)
            if not (new := sorted(set(repositories) - set(found.repositories))):
                found.files = list({*files, *inner})
                return found
            # Git does not look into another repository, unless the index already has a path in it.
            found.repositories += new
            placeholders += (paths := [f"{path}/.turnpike-placeholder" for path in new])
            entries = join_paths(f"{FILE} {EMPTY_TREE}\t{path}" for path in paths)
            await vault.git("update-index", "-z", "--index-info", stdin=entries)
    finally:
        await unindex(vault, placeholders)


async def unindex(vault: Vault, paths: Iterable[str]) -> None:
    if data := join_paths(paths):
        await vault.git("update-index", "-z", "--force-remove", "--stdin", stdin=data)


def parents(paths: Iterable[str]) -> set[str]:
    """Every directory above these paths; the workspace itself is the empty string."""
    found = {""}
    for directory in {path.rpartition("/")[0] for path in paths}:
        while directory not in found:
            found.add(directory)
            directory = directory.rpartition("/")[0]
    return found


def dot_gits(root: Path, directories: Iterable[str]) -> list[str]:
    candidates = (f"{directory}/.git".lstrip("/") for directory in directories)
    return sorted(path for path in candidates if os.path.lexists(f"{root}/{path}"))


def stat_files(root: Path, paths: Iterable[str]) -> dict[str, os.stat_result]:
    """Those of the paths that are files or symlinks now, and do not lie beyond a symlink."""
    real_root, found = os.path.realpath(root), {}
    direct: dict[str, bool] = {}
    for path in paths:
        full = f"{real_root}/{path}"
        if (directory := full.rpartition("/")[0]) not in direct:
            direct[directory] = os.path.realpath(directory) == directory
        with suppress(FileNotFoundError, NotADirectoryError):
            if direct[directory] and stat.S_IFMT((status := os.lstat(full)).st_mode) in (stat.S_IFREG, stat.S_IFLNK):
                found[path] = status
    return found


def empty_directories(root: Path, directories: Iterable[str]) -> list[str]:
    """The empty ones among these, and under those that hold nothing but directories."""
    found, pending = [], list(directories)
    while pending:
        directory = pending.pop()
        with suppress(OSError), os.scandir(root / directory) as scan:
            if not (entries := list(scan)):
                found.append(directory)
            elif all(entry.is_dir(follow_symlinks=False) for entry in entries):
                pending += (f"{directory}/{entry.name}" for entry in entries if entry.name != ".git")
    return found
