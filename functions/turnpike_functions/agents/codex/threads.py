"""Which rollouts in Codex's home belong to a thread."""

import errno
import os
import re
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.runtime.files import open_regular
from turnpike_core.values.shapes import as_object, as_text, parse_object
from turnpike_core.values.units import MiB

THREAD_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
ROLLOUT = re.compile(rf"rollout-.*?({THREAD_ID.pattern})\.jsonl")
_COARSEST_CLOCK_NS = 2 * 10**9
_MAX_DEPTH = 8  # Codex uses three levels, and a command may make thousands.
_MAX_HEAD_BYTES = 64 * MiB
_NO_FOLDER = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


@dataclass(frozen=True)
class _Head:
    """What a rollout's first line says of other threads."""

    base: str
    """The thread whose history this one's begins with, if it is a fork."""
    spawner: str
    """The thread that started this one, if it is a subagent."""


@dataclass
class _Folder:
    changed_ns: int | None = None
    names: set[str] = field(default_factory=set)
    folders: list[str] = field(default_factory=list)


class Threads:
    """An index of `sessions/`. A look-up lists only folders that have changed, and reads each first line once."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._lock = threading.Lock()
        self._folders: dict[str, _Folder] = {}
        self._paths: dict[str, set[str]] = {}
        self._unread: set[str] = set()
        self._subagents: dict[str, set[str]] = {}

    def rollout(self, thread_id: str) -> Path | None:
        with self._lock:
            self._refresh("sessions")
            paths = self._paths.get(thread_id)
            return self._home / max(paths) if paths else None

    def needed(self, thread_id: str) -> list[str]:
        """All that a resume needs, the thread's own rollout first; nothing if Codex could not resume it."""
        with self._lock:
            self._refresh("sessions")
            lineages = [self._lineage(thread) for thread in self._with_subagents(thread_id)]
            return list(dict.fromkeys(path for lineage in lineages for path in lineage)) if lineages[0] else []

    def owned(self, thread_id: str) -> dict[str, list[str]]:
        """The rollouts of a thread and its subagents. The base of a `codex fork` is another conversation."""
        with self._lock:
            self._refresh("sessions")
            return {thread: list(self._paths.get(thread, ())) for thread in self._with_subagents(thread_id)}

    def copied_with(self, thread_id: str) -> dict[str, list[str]]:
        """The rollouts that a session's fork was given along with this one. Their ids all end alike."""
        with self._lock:
            self._refresh("sessions")
            ending = thread_id.rpartition("-")[2]
            return {thread: list(paths) for thread, paths in self._paths.items() if thread.endswith(ending)}

    def _lineage(self, thread_id: str) -> list[str]:
        paths: list[str] = []
        while thread_id:
            path = max(self._paths.get(thread_id, ()), default=None)
            if path is None or path in paths or (head := self._head(path)) is None:
                return []
            paths.append(path)
            thread_id = head.base
        return paths

    def _with_subagents(self, thread_id: str) -> list[str]:
        # Ids begin with their time, and a subagent is younger than its spawner: older rollouts are never opened.
        for thread in [thread for thread in self._unread if thread > thread_id]:
            if head := self._head(max(self._paths[thread])):
                self._unread.remove(thread)
                if head.spawner:
                    self._subagents.setdefault(head.spawner, set()).add(thread)
        family = [thread_id]
        for thread in family:
            family.extend(sorted(self._subagents.get(thread, set()).difference(family)))
        return family

    def _head(self, path: str) -> _Head | None:
        try:
            with open_regular(self._home / path) as file:
                line = file.readline(_MAX_HEAD_BYTES)
        except OSError:
            return None
        entry = parse_object(line) if line.endswith(b"\n") else None
        if not entry or entry.get("type") != "session_meta":
            return None
        meta = as_object(entry.get("payload"))
        spawn = as_object(as_object(as_object(meta.get("source")).get("subagent")).get("thread_spawn"))
        spawner = as_text(meta.get("parent_thread_id")) or as_text(spawn.get("parent_thread_id"))
        return _Head(as_text(as_object(meta.get("history_base")).get("thread_id")), spawner)

    def _refresh(self, relative: str) -> None:
        folder, path = self._folders.setdefault(relative, _Folder()), self._home / relative
        changed_ns, entries = None, []
        try:
            changed_ns = path.stat().st_ctime_ns
            if changed_ns != folder.changed_ns:
                entries = list(os.scandir(path))
        except OSError as error:
            if error.errno not in _NO_FOLDER:
                raise
        gone = []
        if changed_ns is None or changed_ns != folder.changed_ns:
            is_deepest = relative.count("/") >= _MAX_DEPTH
            folders = [entry.name for entry in entries if not is_deepest and entry.is_dir(follow_symlinks=False)]
            gone = list(set(folder.folders).difference(folders))
            self._note_names(relative, folder.names, names := {entry.name for entry in entries})
            # A folder that changed just now may change again within the same tick of its clock.
            settled = changed_ns is not None and time.time_ns() - changed_ns > _COARSEST_CLOCK_NS
            folder.changed_ns, folder.names, folder.folders = changed_ns if settled else None, names, folders
        for name in (*folder.folders, *gone):
            self._refresh(f"{relative}/{name}")

    def _note_names(self, relative: str, before: set[str], now: set[str]) -> None:
        for name in before ^ now:
            if not (match := ROLLOUT.fullmatch(name)):
                continue
            thread = match[1]
            paths = self._paths.setdefault(thread, set())
            paths ^= {f"{relative}/{name}"}
            self._unread.add(thread)
            if not paths:
                del self._paths[thread]
                self._unread.remove(thread)
                self._drop_subagent(thread)

    def _drop_subagent(self, thread: str) -> None:
        for spawner in [spawner for spawner, threads in self._subagents.items() if thread in threads]:
            self._subagents[spawner].remove(thread)
            if not self._subagents[spawner]:
                del self._subagents[spawner]
