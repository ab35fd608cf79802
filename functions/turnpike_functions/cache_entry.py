"""The cache's record of one session: a file with its incarnation and then its conversations' ids, one on each line.

The record lets a handler delete its own files from an agent's home, and nothing else.
"""

import asyncio
import fcntl
import os
import re
import stat
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.errors import TurnpikeError
from turnpike_core.runtime.boundaries import boundary, report
from turnpike_core.runtime.tasks import Background
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.store.keys import SessionKey
from turnpike_core.values.units import MiB

SESSION_KEY = re.compile(r".+-[0-9a-f]{32}")
# An incarnation or a native id matches this, which makes it safe in a file's name.
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,199}")
_POLL_SECONDS = 0.02


@dataclass
class CacheEntry:
    path: Path
    incarnation: str = ""
    """Empty if the file does not say."""
    native_ids: tuple[str, ...] = ()
    used: float = 0
    """When the session's last turn ended, or 0 if there is no file."""
    damaged: bool = False
    is_sandboxed: bool = False
    """Such a turn notes no conversation. Its home goes as a whole, and an id of its choice may be the operator's."""
    _is_new: bool = False
    _unwritten: set[str] = field(default_factory=set)
    _writes: Background = field(default_factory=Background)

    @classmethod
    def read(cls, path: Path) -> "CacheEntry":
        """Read whatever is intact in the file. This blocks, and never raises."""
        used, lines = 1.0, [""]
        try:
            used = max(used, (status := path.lstat()).st_mtime)
            if stat.S_ISREG(status.st_mode):
                with path.open(encoding="ascii", errors="replace") as file:
                    lines = file.read(MiB).split("\n")
        except (FileNotFoundError, NotADirectoryError):
            return cls(path)
        except OSError:
            pass  # An unreadable file counts as damaged, like an empty one.
        if damaged := not all(map(_ID.fullmatch, lines)):
            report(f"reading the cache entry {str(path)!r}", TurnpikeError("it is damaged; its junk is ignored"))
        incarnation = lines[0] if _ID.fullmatch(lines[0]) else ""
        return cls(path, incarnation, tuple(filter(_ID.fullmatch, lines[1:])), used, damaged)

    @property
    def session(self) -> SessionKey:
        return SessionKey(self.path.name)

    def is_stale(self, incarnation: str | None) -> bool:
        """Whether the session was deleted or started again, given the incarnation that the store now has."""
        return incarnation is None or self.incarnation not in ("", incarnation)

    def begin(self, incarnation: str) -> None:
        """Write the file anew, in place of whatever is there. This blocks."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove(self.path)
        self.path.write_text("\n".join((incarnation, *self.native_ids)))
        self.incarnation, self.damaged, self._is_new = incarnation, False, True

    def tracks(self, native_id: str) -> bool:
        """Whether this conversation's local files are known to come from the session's present incarnation."""
        return (self.is_sandboxed or native_id in self.native_ids) and not self._is_new

    def note(self, native_id: str | None) -> None:
        """Add a conversation. The file is updated in the background."""
        if native_id and not self.is_sandboxed and native_id not in self.native_ids and _ID.fullmatch(native_id):
            self.native_ids += (native_id,)
            self._unwritten.add(native_id)
            self._writes.start(f"writing the cache entry {str(self.path)!r}", in_thread(self._append, native_id))

    async def close(self) -> None:
        """Mark the entry as used now, and retry any write that a full disk refused."""
        await self._writes.finished()
        with boundary(f"writing the cache entry {str(self.path)!r}"):
            await in_thread(self._catch_up)

    def _catch_up(self) -> None:
        for native_id in list(self._unwritten):
            self._append(native_id)
        os.utime(self.path)

    def _append(self, native_id: str) -> None:
        with self.path.open("a") as file:
            file.write(f"\n{native_id}")
        self._unwritten.discard(native_id)


@asynccontextmanager
async def locked(path: Path, seconds: float) -> AsyncIterator[CacheEntry | None]:
    """An entry, which other handlers on this disk cannot act on meanwhile. None if one of them keeps it too long.

    A rewound session has the same paths as before, so a deletion that overlapped its next turn would take new files.
    """
    give_up = time.monotonic() + seconds
    with ExitStack() as held:
        while not (entry := await in_thread(_read_locked, path, held)) and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_SECONDS)
        yield entry


def _read_locked(path: Path, held: ExitStack) -> CacheEntry | None:
    with ExitStack() as opened:
        try:
            opened.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_NONBLOCK | os.O_NOFOLLOW))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(descriptor), path.lstat()):
                return _read_locked(path, held)  # The last holder has written the entry anew.
        except BlockingIOError:
            return None
        except FileNotFoundError:
            return CacheEntry(path)
        except OSError:
            pass  # The entry is damaged, or its file system has no locks.
        held.push(opened.pop_all())
    return CacheEntry.read(path)
