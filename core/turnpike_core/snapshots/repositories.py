"""Storing the contents of each `.git` in a workspace as plain files."""

import errno
import json
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import quote

from turnpike_core.runtime.files import open_regular
from turnpike_core.runtime.links import real_path
from turnpike_core.snapshots.format import EXECUTABLE, FILE, SYMLINK
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.snapshots.scrub import scrub_credentials, scrub_file_times
from turnpike_core.values.units import MiB

# Snapshots omit locks, half-written files, and files that git does not need and that may hold a credential.
_LEFT_BEHIND = re.compile(
    r"(\.lock|/gc\.pid|/gc\.log|/FETCH_HEAD|/objects/(\w+/)?(tmp_|\.tmp-).*|\.git/[^/]*credentials?)$"
)
_MAY_HOLD_URLS = re.compile(r"/(config|config\.worktree|MERGE_MSG)$|/logs/(HEAD$|refs/)")
_OBJECT = re.compile(r"/objects/([0-9a-f]{2}/[0-9a-f]{38,}|pack/[^/]+)$")
_PACK = re.compile(r"/objects/pack/pack-\w+\.(pack|idx)$")
_SHA256 = re.compile(rb'^[ \t]*objectformat[ \t]*=[ \t]*"?sha256', re.IGNORECASE | re.MULTILINE)
_LISTED_LAST = {"packed-refs": 1, "pack": 1, "objects": 2}
_CLOCK_TICK_NS = 20_000_000
_HELD_BYTES = 64 * MiB
_GROWTH_BYTES = 256 * MiB  # Only a sparse file gains more between being measured and being read.
_KNOWN = "git-files.json"


class TreeEntry(NamedTuple):
    """A file that is stored outside git's index, as a tree lists it."""

    mode: str
    oid: str
    stamp: str  # The stamp is from when the file had these contents, and is empty if it cannot be trusted.


@dataclass
class Survey:
    """What `survey` found in the `.git` directories."""

    files: dict[str, os.stat_result] = field(default_factory=dict)
    empty_directories: list[str] = field(default_factory=list)
    too_long: list[str] = field(default_factory=list)


def survey(root: Path, dot_gits: Iterable[str]) -> Survey:
    """List everything in these `.git` directories. Raises `FileNotFoundError` if a repack has spoilt the list."""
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
    """Order a directory's entries so that the survey misses nothing while git is running.

    Git writes objects before the refs that name them, and packs refs and objects before it deletes the loose ones.
    """
    may_appear = ["packed-refs"] if "HEAD" in names and "refs" in names else []
    return sorted({*names, *may_appear}, key=lambda name: _LISTED_LAST.get(name, 0))


def travels(path: str, status: os.stat_result) -> bool:
    """Whether a file in a `.git` belongs in a snapshot."""
    return stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFLNK) and not _LEFT_BEHIND.search(path)


def stamp(status: os.stat_result) -> str:
    """A value that changes whenever the file does, and costs no read."""
    return f"{status.st_ino} {status.st_mode} {status.st_size} {status.st_mtime_ns}"


def is_object(path: str) -> bool:
    return _OBJECT.search(path) is not None


def store(
    repo: SnapshotRepo, dot_gits: list[str], files: dict[str, os.stat_result], known: dict[str, TreeEntry]
) -> dict[str, TreeEntry]:
    """Put the surveyed files in the snapshot repo, with every object that the stored refs and indexes name."""
    entries: dict[str, TreeEntry] = {}

    def add(path: str, status: os.stat_result) -> None:
        entries[path] = store_file(repo, path, status, known.get(path), scrub=True)

    for path, status in files.items():
        if not is_object(path):
            add(path, status)
    if any(entry.stamp != stamp(files[path]) for path, entry in entries.items()):
        # Git is running, and may have written objects since the first survey.
        measured, files = files, survey(repo.work_tree, dot_gits).files
        objects = [status for path, status in files.items() if is_object(path) and travels(path, status)]
        _check_growth(sum(status.st_size for status in measured.values()), sum(status.st_size for status in objects))
    for path, status in files.items():
        if is_object(path) and travels(path, status):
            add(path, status)
    return entries


def store_file(
    repo: SnapshotRepo, path: str, status: os.stat_result, known: TreeEntry | None, *, scrub: bool
) -> TreeEntry:
    if known and known.stamp == stamp(status):
        return known
    file = repo.work_tree / path
    if stat.S_ISLNK(status.st_mode):
        return TreeEntry(SYMLINK, repo.write_object("blob", os.fsencode(file.readlink())), stamp(status))
    with open_regular(file) as source:
        measured, status = status, os.fstat(source.fileno())
        _check_growth(measured.st_size, status.st_size)
        # A second write in the same clock tick would not change the stamp.
        settled = abs(time.time_ns() - status.st_mtime_ns) > _CLOCK_TICK_NS
        if scrub and _MAY_HOLD_URLS.search(path):
            oid = _store_scrubbed(repo, source, status.st_size)
        elif scrub and file.name == "index" and status.st_size <= _HELD_BYTES:
            oid = repo.write_object("blob", scrub_file_times(source.read(status.st_size)))
        else:
            oid = repo.write_stream("blob", source, status.st_size)
    return TreeEntry(EXECUTABLE if status.st_mode & stat.S_IXUSR else FILE, oid, stamp(status) if settled else "")


def _check_growth(measured: int, now: int) -> None:
    """The size limit was applied to what was measured, so much more than that must be measured again."""
    if now > measured + _GROWTH_BYTES:
        raise EOFError("a file grew while it was read")


def _store_scrubbed(repo: SnapshotRepo, source: IO[bytes], size: int) -> str:
    with tempfile.SpooledTemporaryFile(MiB, dir=str(repo.path)) as scrubbed:
        while source.tell() < size and (lines := source.read(min(MiB, size)) + source.readline(MiB)):
            scrubbed.write(scrub_credentials(lines))
        length = scrubbed.tell()
        scrubbed.seek(0)
        return repo.write_stream("blob", scrubbed, length)


def flat_tree(repo: SnapshotRepo, entries: Mapping[str, TreeEntry]) -> str:
    """Store a tree in which each file is named by its quoted path."""
    named = {quote(os.fsencode(path), safe=""): (entry.mode, entry.oid) for path, entry in entries.items()}
    return repo.write_tree(named)


def git_directory(root: Path, dot_git: str, confined_to: Path | None = None) -> Path | None:
    """The directory that a `.git` stands for, or None if it lies outside the workspace.

    The `.git` of a submodule or a worktree is a file that names this directory.
    """
    path = root / dot_git
    if os.path.isfile(path):  # noqa: PTH113 (`Path.is_file` raises for a name that is too long)
        path = path.parent / first_line(path).removeprefix("gitdir:").strip()
    try:
        real = real_path(path, confined_to)
    except OSError:
        return None
    return real if real.is_relative_to(os.path.realpath(root)) else None


def first_line(file: Path) -> str:
    """The file's first line, or an empty string if it is not a readable file."""
    with suppress(OSError), open_regular(file) as source:
        return os.fsdecode(source.readline(4096).strip().replace(b"\0", b""))
    return ""


def indexes(repo: SnapshotRepo, dot_gits: Iterable[str]) -> dict[str, tuple[Path, str]]:
    """The index of each repository that has one, with its stamp."""
    found = {}
    for dot_git in dot_gits:
        with suppress(OSError):
            directory = git_directory(repo.work_tree, dot_git, repo.confined_to)
            if directory and (index := directory / "index").is_file():
                found[dot_git] = index, stamp(index.stat())
    return found


def object_format(directory: Path, confined_to: Path | None = None) -> str:
    """Git's name for the hashes of the repository with this git directory. A worktree's are its main repository's."""
    with suppress(OSError):
        config = real_path(directory / first_line(directory / "commondir") / "config", confined_to)
        if confined_to is None or config.is_relative_to(confined_to.resolve()):
            with open_regular(config) as source:
                return "sha256" if _SHA256.search(source.read(MiB)) else "sha1"
    return "sha1"


def load_known(repo: SnapshotRepo) -> dict[str, TreeEntry]:
    """The entries that `save_known` wrote. If that list is missing or damaged, every file is read again."""
    try:
        return {path: TreeEntry(*entry) for path, entry in json.loads((repo.path / _KNOWN).read_bytes()).items()}
    except (FileNotFoundError, ValueError, TypeError, AttributeError, RecursionError):
        return {}


def save_known(repo: SnapshotRepo, entries: dict[str, TreeEntry]) -> None:
    repo.replace(_KNOWN, json.dumps(entries).encode())
