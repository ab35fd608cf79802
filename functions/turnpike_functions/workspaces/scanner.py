"""Finding what git's listings omit: each `.git`, special files, and paths that cannot be opened."""

import errno
import os
import time
from dataclasses import dataclass, field

from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots import listing
from turnpike_core.snapshots.repo import SnapshotRepo

SPECIAL = "a socket, pipe or device"
TOO_LONG = "its path is too long"
UNREADABLE = "a directory that cannot be read"
OUTSIDE = "a worktree outside the workspace"

_PATH_MAX = os.pathconf("/", "PC_PATH_MAX")
# File times tick as slowly as every 2 s, so a directory that changed more recently is not remembered.
_SETTLED_NS = 2_000_000_000


@dataclass(slots=True)
class _Directory:
    stamp: tuple[int, int] | None = None
    has_git: bool = False
    has_files: bool = False
    children: list[str] = field(default_factory=list)
    left_behind: dict[str, str] = field(default_factory=dict)


class DirectoryScanner:
    """Remembers each directory, and reads again only those that have changed."""

    def __init__(self, repo: SnapshotRepo) -> None:
        self._repo = repo
        self._seen: dict[str, _Directory] = {}

    async def find(self, indexed: set[str], new: listing.Untracked) -> tuple[set[str], dict[str, str]]:
        """Each `.git` that is not ignored, and each path that cannot travel with the reason.

        `indexed` holds the directories in which the index has files.
        """
        repositories, unlisted, left_behind = await in_thread(self._walk, indexed, new)
        ignored = await listing.ignored_among(self._repo, [*unlisted, *left_behind])
        dot_gits = {f"{directory}/.git".lstrip("/") for directory in repositories - ignored}
        return dot_gits, {path: reason for path, reason in left_behind.items() if path not in ignored}

    def _walk(self, indexed: set[str], new: listing.Untracked) -> tuple[set[str], set[str], dict[str, str]]:
        """Scan the directories in which git has listed files, and the new directories, which may have none."""
        listed = indexed | listing.parents([*new.files, *(f"{path}/" for path in new.repositories)])
        outermost, seen, pending = set(new.directories), {}, [("", False)]
        while pending:
            path, is_new = pending.pop()
            seen[path] = directory = self._read(path)
            # Files that git did not list are ignored ones, and what lies below those is not worth a walk.
            go_on = is_new and (path in listed or not directory.has_files)
            for child in directory.children:
                if go_on or child in outermost or child in listed:
                    pending.append((child, go_on or child in outermost))
        self._seen = seen
        repositories = {path for path, directory in seen.items() if directory.has_git}
        left_behind = {path: reason for directory in seen.values() for path, reason in directory.left_behind.items()}
        return repositories, repositories - listed, left_behind

    def _read(self, path: str) -> _Directory:
        prefix = f"{path}/".lstrip("/")
        full = f"{self._repo.work_tree}/{prefix}"
        try:
            status = os.lstat(full[:-1])
            stamp = (status.st_ino, status.st_ctime_ns)
            if (known := self._seen.get(path)) and known.stamp == stamp:
                return known
            found = _Directory(stamp if time.time_ns() - status.st_ctime_ns > _SETTLED_NS else None)
            with os.scandir(full[:-1]) as scan:
                entries = list(scan)
        except OSError as error:
            return _Directory(left_behind={path: UNREADABLE} if error.errno == errno.EACCES else {})
        room = _PATH_MAX - len(os.fsencode(full))
        for entry in entries:
            if room < 256 and len(os.fsencode(entry.name)) >= room:
                found.left_behind[prefix + entry.name] = TOO_LONG
            elif entry.name == ".git":
                found.has_git = True
            elif entry.is_file(follow_symlinks=False) or entry.is_symlink():
                found.has_files = True
            elif entry.is_dir(follow_symlinks=False):
                found.children.append(prefix + entry.name)
            else:
                found.left_behind[prefix + entry.name] = SPECIAL
        return found
