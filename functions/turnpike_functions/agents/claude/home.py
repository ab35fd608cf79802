"""What Claude Code keeps in its home: conversations, and the litter of its processes."""

import os
import re
import shutil
import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from claude_agent_sdk import project_key_for_directory

_NATIVE_ID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_TEMPORARY = re.compile(r"\.tmp($|\.)|\.lock$")
# Folders whose entries have a conversation's id in their names.
_BY_CONVERSATION = ("session-env", "file-history", "todos", "tasks", "debug", "image-cache", "uploads", "telemetry")
_REMEMBERED = 4096
_ABANDONED_SECONDS = 60


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._projects = path / "projects"
        self._folders: OrderedDict[str, set[str]] = OrderedDict()  # by conversation, the least recently used first
        self._lock = threading.Lock()

    def expect(self, native_id: str, cwd: Path) -> None:
        """Note the project folder that a process in `cwd` writes to, which spares a search."""
        self._remember(native_id, [project_key_for_directory(cwd)])

    def transcript_files(self, native_id: str) -> list[str]:
        if not _NATIVE_ID.fullmatch(native_id):
            return []
        folders = self._remember(native_id, ())
        if not (main := self._main_files(native_id, folders)):
            folders = self._remember(native_id, self._search(native_id))
            if not (main := self._main_files(native_id, folders)):
                return []
        beside = [file for folder in folders for file in _files_under(self._projects / folder / native_id)]
        return [file.relative_to(self.path).as_posix() for file in (*main, *sorted(beside))]

    def forget(self, native_id: str) -> None:
        if not _NATIVE_ID.fullmatch(native_id):
            return
        folders = [self._projects / name for name in self._search(native_id)]
        for folder in (*folders, *(self.path / name for name in _BY_CONVERSATION)):
            for entry in folder.glob(f"*{native_id}*"):
                _remove(entry)
        for folder in folders:
            _remove_if_empty(folder / "memory", folder)
        with self._lock:
            self._folders.pop(native_id, None)

    def tidy(self, pid: int, scratch: Path, native_ids: Iterable[str]) -> None:
        """Remove what a CLI removes as it exits, for one that was killed."""
        for entry in (self.path / "sessions").glob(f"{pid}.*"):
            _remove(entry)
        for folder in (self.path, self.path.parent):  # `.claude.json` is beside the default home, and in any other
            for half_written in folder.glob(f".claude.json.tmp.{pid}.*"):
                _remove(half_written)
                _remove_if_empty(folder / ".claude.json.lock")  # it died holding this
        for half_written in (self.path / "plugins" / "store").glob("*.json.tmp.*"):  # these do not say whose they are
            with suppress(OSError):
                if time.time() - half_written.stat().st_mtime > _ABANDONED_SECONDS:
                    half_written.unlink()
        for snapshot in (self.path / "shell-snapshots").glob("*"):
            with suppress(OSError):
                if os.fsencode(scratch / "bin") in snapshot.read_bytes():
                    snapshot.unlink()
        for native_id in filter(_NATIVE_ID.fullmatch, native_ids):
            _remove(self.path / "session-env" / native_id)

    def _main_files(self, native_id: str, folders: list[str]) -> list[Path]:
        return [file for folder in folders if (file := self._projects / folder / f"{native_id}.jsonl").is_file()]

    def _search(self, native_id: str) -> list[str]:
        try:
            with os.scandir(self._projects) as entries:
                return [
                    entry.name
                    for entry in entries
                    if any(os.access(f"{entry.path}/{native_id}{suffix}", os.F_OK) for suffix in (".jsonl", ""))
                ]
        except FileNotFoundError:
            return []

    def _remember(self, native_id: str, folders: Iterable[str]) -> list[str]:
        with self._lock:
            known = self._folders.setdefault(native_id, set())
            known.update(folders)
            self._folders.move_to_end(native_id)
            if len(self._folders) > _REMEMBERED:
                self._folders.popitem(last=False)
            return sorted(known)


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        for name in names:
            if not _TEMPORARY.search(name) and (file := Path(parent, name)).is_file() and not file.is_symlink():
                yield file


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
