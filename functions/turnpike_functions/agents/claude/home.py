"""What Claude Code keeps in its home: conversations, and the litter of its processes."""

import os
import re
import stat
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.runtime import trees
from turnpike_core.values.shapes import as_object, as_text, parse_object
from turnpike_functions.agents import jsonl
from turnpike_functions.agents.claude import history
from turnpike_functions.agents.claude.sdk import project_key_for_directory

NATIVE_ID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_TEMPORARY = re.compile(r"\.tmp($|\.)|\.lock$")
_SLUG = re.compile(rb'"slug":"([\w-]{1,200})"')
# These folders have a subfolder for each conversation, which a later turn may read.
_KEPT = ("file-history", "image-cache", "tasks", "uploads")
# These folders' entries have a conversation's id in their names, and are of no use to a later turn.
_LITTER = ("debug", "session-env", "telemetry", "todos")
LASTING = ("projects", "plans", "debug", *_KEPT)
"""The folders that a sandbox's home keeps from one process to the next. None holds configuration."""
_MAX_DEPTH = 16
_MAX_SLUGS = 100
_REMEMBERED = 4096
_ABANDONED_SECONDS = 60


@dataclass
class _Known:
    """What has been learned of a conversation, so that looking again is cheap."""

    folders: set[str] = field(default_factory=set)
    slugs: set[str] = field(default_factory=set)
    """The names that the CLI has given the conversation, after which its plans are named."""
    read: tuple[int, int] = (0, 0)
    """The inode of the transcript that was searched for slugs, and up to where."""


class Home:
    """The CLI's home directory. These methods use the disk, so call them in a thread."""

    def __init__(self, path: Path, workspaces: Path, max_bytes: int | None = None) -> None:
        """A transcript of more than `max_bytes` is listed but never read. A sparse one of any size costs nothing."""
        self.path, self._max_bytes = path, max_bytes
        self._projects = path / "projects"
        self._workspace = re.compile(re.escape(project_key_for_directory(workspaces)) + "-.*claude-[0-9a-f]{32}")
        self._known: OrderedDict[str, _Known] = OrderedDict()  # The least recently used conversation comes first.
        self._lock = threading.Lock()

    def expect(self, native_id: str, cwd: Path) -> None:
        """Note the project folder that a process in `cwd` writes to, which spares a search."""
        self._remember(native_id, [project_key_for_directory(cwd)])

    def transcript_files(self, native_id: str) -> list[str]:
        if not NATIVE_ID.fullmatch(native_id):
            return []
        folders = self._remember(native_id, ())
        if not (main := self._main_files(native_id, folders)):
            folders = self._remember(native_id, self._search(native_id))
            if not (main := self._main_files(native_id, folders)):
                return []
        kept = (file for folder in self._own_folders(native_id, folders) for file in _files_under(folder))
        beside = sorted((*kept, *self._plans(native_id, main)))
        return [file.relative_to(self.path).as_posix() for file in (*main, *beside)]

    def main_file(self, native_id: str | None) -> Path | None:
        main = [self.path / name for name in self.transcript_files(native_id or "")[:1]]
        return next(iter(self._readable(main)), None)

    def mend(self, native_id: str) -> bool:
        """Make a conversation fit to resume, while no CLI has it open. Returns whether refused input was taken out."""
        if not NATIVE_ID.fullmatch(native_id):
            return False
        main = self._readable(self._main_files(native_id, self._remember(native_id, self._search(native_id))))
        return bool(main) and history.withdraw_refused_input(history.unite(main))

    def forget(self, native_id: str) -> None:
        if not NATIVE_ID.fullmatch(native_id):
            return
        names = self._remember(native_id, self._search(native_id))
        for entry in (
            *self._plans(native_id, self._main_files(native_id, names)),
            *self._own_folders(native_id, names),
        ):
            _remove(entry)
        folders = [self._projects / name for name in names]
        for folder in (*folders, *(self.path / name for name in (*_KEPT, *_LITTER))):
            for entry in folder.glob(f"*{native_id}*"):
                _remove(entry)
        for folder in folders:
            _remove_if_empty(folder / "memory", folder)
        with self._lock:
            self._known.pop(native_id, None)

    def tidy(self, pid: int, scratch: Path, native_ids: Iterable[str]) -> None:
        """Remove what a CLI removes as it exits, for one that was killed."""
        for entry in (self.path / "sessions").glob(f"{pid}.*"):
            _remove(entry)
        # `.claude.json` lies beside the default home, and inside any other home.
        for folder in (self.path, self.path.parent):
            for half_written in folder.glob(f".claude.json.tmp.{pid}.*"):
                _remove(half_written)
                _remove_if_empty(folder / ".claude.json.lock")  # A killed CLI may still hold this lock.
        # These files' names do not say which process made them.
        for half_written in (self.path / "plugins" / "store").glob("*.json.tmp.*"):
            with suppress(OSError):
                if time.time() - half_written.stat().st_mtime > _ABANDONED_SECONDS:
                    half_written.unlink()
        for snapshot in (self.path / "shell-snapshots").glob("*"):
            with suppress(OSError):
                if os.fsencode(scratch / "bin") in snapshot.read_bytes():
                    snapshot.unlink()
        for native_id in filter(NATIVE_ID.fullmatch, native_ids):
            _remove(self.path / "session-env" / native_id)

    def _main_files(self, native_id: str, folders: list[str]) -> list[Path]:
        return [file for folder in folders if (file := self._projects / folder / f"{native_id}.jsonl").is_file()]

    def _readable(self, files: list[Path]) -> list[Path]:
        return [file for file in files if self._max_bytes is None or file.stat().st_size <= self._max_bytes]

    def _own_folders(self, native_id: str, folders: list[str]) -> Iterator[Path]:
        yield from (self.path / name / native_id for name in _KEPT)
        for folder in folders:
            yield self._projects / folder / native_id
            if self._workspace.match(folder):  # The CLI's notes on any other directory are shared between sessions.
                yield self._projects / folder / "memory"

    def _plans(self, native_id: str, main: list[Path]) -> list[Path]:
        """Plan mode's files. A subagent's is named after the conversation's."""
        if not (plans := self.path / "plans").is_dir():
            return []
        with self._lock:
            known = self._known.get(native_id) or _Known()
        for path in self._readable(main):
            with suppress(FileNotFoundError):
                _find_slugs(path, known)
        found = (
            file for slug in known.slugs for name in (slug, f"{slug}-agent-*") for file in plans.glob(f"{name}.md")
        )
        return [file for file in found if _is_plain(file)]

    def _search(self, native_id: str) -> list[str]:
        try:
            with os.scandir(self._projects) as entries:
                return [
                    entry.name
                    for entry in entries
                    if any(os.access(f"{entry.path}/{native_id}{suffix}", os.F_OK) for suffix in (".jsonl", ""))
                ]
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _remember(self, native_id: str, folders: Iterable[str]) -> list[str]:
        with self._lock:
            known = self._known.setdefault(native_id, _Known())
            known.folders.update(folders)
            # The notes on a workspace stay in its own folder, even when the conversation is in a worktree's.
            known.folders.update([found[0] for name in known.folders if (found := self._workspace.match(name))])
            self._known.move_to_end(native_id)
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
            return sorted(known.folders)


def slugs_in(line: bytes, *, unless: set[str]) -> set[str]:
    """The slug of a transcript's entry, if it is new. A tool's arguments may hold the same key, and do not count."""
    new = {slug.decode() for slug in _SLUG.findall(line)} - unless
    return new and new & {as_text(as_object(parse_object(line)).get("slug"))}


def _find_slugs(path: Path, known: _Known) -> None:
    status, (inode, offset) = path.stat(), known.read
    offset = offset if inode == status.st_ino and offset <= status.st_size else 0
    for _, line in jsonl.forwards(path, offset):
        offset += len(line) if line.endswith(b"\n") else 0
        if len(known.slugs) < _MAX_SLUGS and (new := slugs_in(line, unless=known.slugs)):
            known.slugs = known.slugs | new
    known.read = status.st_ino, offset


def _files_under(folder: Path, depth: int = 0) -> Iterator[Path]:
    """The depth is limited because an agent's commands can make anything here."""
    try:
        entries = [] if folder.is_symlink() or depth > _MAX_DEPTH else list(folder.iterdir())
    except OSError:
        return
    for entry in entries:
        # The name of a stored file must be text, which one with undecodable bytes is not.
        if entry.name.isprintable() and not _TEMPORARY.search(entry.name):
            yield from [entry] if _is_plain(entry) else _files_under(entry, depth + 1)


def _is_plain(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except OSError:
        return False


def _remove(path: Path) -> None:
    with suppress(OSError):
        trees.remove(path)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
