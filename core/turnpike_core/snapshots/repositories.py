"""Carrying the contents of each `.git` as plain files."""

import errno
import json
import os
import re
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from turnpike_core.snapshots.format import EXECUTABLE, FILE, SYMLINK
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.snapshots.scrub import without_credentials, without_file_times

# Locks, half-written files, and what git can do without but a credential may be in.
_LEFT_BEHIND = re.compile(
    r"(\.lock|/gc\.pid|/gc\.log|/FETCH_HEAD|/objects/(\w+/)?(tmp_|\.tmp-).*|\.git/[^/]*credentials?)$"
)
_MAY_HOLD_URLS = re.compile(r"/(config|config\.worktree|MERGE_MSG)$|/logs/(HEAD$|refs/)")
_OBJECT = re.compile(r"/objects/([0-9a-f]{2}/[0-9a-f]{38,}|pack/[^/]+)$")
_PACK = re.compile(r"/objects/pack/pack-\w+\.(pack|idx)$")
_LISTED_LAST = {"packed-refs": 1, "pack": 1, "objects": 2}
_CLOCK_TICK_NS = 20_000_000
_KNOWN = "git-files.json"


class Entry(NamedTuple):
    mode: str
    oid: str
    stamp: str  # of the file when it had these contents; empty if it cannot be trusted


@dataclass
class Survey:
    files: dict[str, os.stat_result] = field(default_factory=dict)
    empty_directories: list[str] = field(default_factory=list)
    too_long: list[str] = field(default_factory=list)


def survey(root: Path, dot_gits: Iterable[str]) -> Survey:
    """Raises `FileNotFoundError` if a repack has made the survey incomplete."""
    found, pending = Survey(), list(dot_gits)
    while pending:
        path = pending.pop()
        try:
            status = os.lstat(f"{root}/{path}")
            if not stat.S_ISDIR(status.st_mode):
                found.files[path] = status
            elif names := os.listdir(f"{root}/{path}"):  # noqa: PTH208 - thousands of loose objects, every snapshot
                pending += (f"{path}/{name}" for name in reversed(_in_safe_order(names)))
            else:
                found.empty_directories.append(path)
        except (FileNotFoundError, NotADirectoryError):
            if _PACK.search(path):  # The pack that replaced it may be newer than the listing.
                raise
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            found.too_long.append(path)
    return found


def _in_safe_order(names: list[str]) -> list[str]:
    """The order in which a directory's entries can be listed while git is at work, with nothing missed.

    Git writes objects before the refs that name them, and packs refs and objects before it deletes the loose ones.
    """
    may_appear = ["packed-refs"] if "HEAD" in names and "refs" in names else []
    return sorted({*names, *may_appear}, key=lambda name: _LISTED_LAST.get(name, 0))


def travels(path: str, status: os.stat_result) -> bool:
    return stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and not _LEFT_BEHIND.search(path)


def stamp(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_mode} {status.st_size} {status.st_mtime_ns}"


def is_object(path: str) -> bool:
    return _OBJECT.search(path) is not None


def store(
    repo: SnapshotRepo, dot_gits: list[str], files: dict[str, os.stat_result], known: dict[str, Entry]
) -> dict[str, Entry]:
    """Put the surveyed files in the snapshot repo, with every object that the stored refs and indexes name."""
    entries: dict[str, Entry] = {}

    def keep(path: str, status: os.stat_result) -> None:
        entries[path] = store_file(repo, path, status, known.get(path), scrub=True)

    for path, status in files.items():
        if not is_object(path):
            keep(path, status)
    if any(entry.stamp != stamp(files[path]) for path, entry in entries.items()):
        files = survey(repo.work_tree, dot_gits).files  # git is at work, and may have written objects since
    for path, status in files.items():
        if is_object(path) and travels(path, status):
            keep(path, status)
    return entries


def store_file(repo: SnapshotRepo, path: str, status: os.stat_result, known: Entry | None, *, scrub: bool) -> Entry:
    if known and known.stamp == stamp(status):
        return known
    file = repo.work_tree / path
    if stat.S_ISLNK(status.st_mode):
        return Entry(SYMLINK, repo.write_object("blob", os.fsencode(file.readlink())), stamp(status))
    with file.open("rb") as source:
        status = os.fstat(source.fileno())
        settled = abs(time.time_ns() - status.st_mtime_ns) > _CLOCK_TICK_NS  # else a later write could go unnoticed
        if scrub and _MAY_HOLD_URLS.search(path):
            oid = repo.write_object("blob", without_credentials(source.read()))
        elif scrub and file.name == "index":
            oid = repo.write_object("blob", without_file_times(source.read()))
        else:
            oid = repo.write_stream("blob", source, status.st_size)
    return Entry(EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE, oid, stamp(status) if settled else "")


def git_directory(root: Path, dot_git: str) -> Path | None:
    """Where a repository is kept, if in the workspace. The `.git` of a submodule or a worktree is a file that says."""
    path = root / dot_git
    if os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for a name that is too long)
        path = path.parent / first_line(path).removeprefix("gitdir:").strip()
    real = Path(os.path.realpath(path))
    return real if real.is_relative_to(os.path.realpath(root)) else None


def first_line(file: Path) -> str:
    """Empty for anything but a file that can be read."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as source:
                return os.fsdecode(source.readline(4096).strip().replace(b"\0", b""))
    return ""


def indexes(root: Path, dot_gits: Iterable[str]) -> dict[str, tuple[Path, str]]:
    """The index of each repository that has one, with its stamp."""
    found = {}
    for dot_git in dot_gits:
        with suppress(OSError):
            if (directory := git_directory(root, dot_git)) and (index := directory / "index").is_file():
                found[dot_git] = index, stamp(index.stat())
    return found


def load_known(repo: SnapshotRepo) -> dict[str, Entry]:
    """Nothing, if the list is missing or damaged: the files are then read again."""
    try:
        return {path: Entry(*entry) for path, entry in json.loads((repo.path / _KNOWN).read_bytes()).items()}
    except (FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError):
        return {}


def save_known(repo: SnapshotRepo, entries: dict[str, Entry]) -> None:
    repo.replace(_KNOWN, json.dumps(entries).encode())
