"""The file that says whose cached files these are: a session's incarnation, then each of its conversations, one a line.

With it, a handler deletes all that is its own in an agent's home, and nothing else.
"""

import os
import re
import stat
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
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,199}")  # an incarnation or a native id, and safe as part of a file's name


@dataclass
class CacheEntry:
    path: Path
    incarnation: str = ""
    """Empty if the file does not say."""
    native_ids: tuple[str, ...] = ()
    used: float = 0
    """When its last turn ended; 0 if there is no file."""
    damaged: bool = False
    _unwritten: set[str] = field(default_factory=set)
    _writes: Background = field(default_factory=Background)

    @classmethod
    def read(cls, path: Path) -> "CacheEntry":
        """As much as can be made out. This blocks, and never raises."""
        used, lines = 1.0, [""]
        try:
            used = max(used, (status := path.lstat()).st_mtime)
            if stat.S_ISREG(status.st_mode):
                with path.open(encoding="ascii", errors="replace") as file:
                    lines = file.read(MiB).split("\n")
        except (FileNotFoundError, NotADirectoryError):
            return cls(path)
        except OSError:
            pass  # a file that cannot be read is as damaged as one with nothing in it
        if damaged := not all(map(_ID.fullmatch, lines)):
            report(f"reading the cache entry {str(path)!r}", TurnpikeError("it is damaged; its junk is ignored"))
        incarnation = lines[0] if _ID.fullmatch(lines[0]) else ""
        return cls(path, incarnation, tuple(filter(_ID.fullmatch, lines[1:])), used, damaged)

    @property
    def session(self) -> SessionKey:
        return SessionKey(self.path.name)

    def is_outlived(self, incarnation: str | None) -> bool:
        """Whether its session is gone, given the `incarnation` that the store has under its name."""
        return incarnation is None or self.incarnation not in ("", incarnation)

    def begin(self, incarnation: str) -> None:
        """Write the file anew, in place of whatever is there. This blocks."""
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        remove(self.path)
        self.path.write_text("\n".join((incarnation, *self.native_ids)))
        self.incarnation, self.damaged = incarnation, False

    def note(self, native_id: str | None) -> None:
        """Add a conversation. The file follows in a moment, off the loop."""
        if native_id and native_id not in self.native_ids and _ID.fullmatch(native_id):
            self.native_ids += (native_id,)
            self._unwritten.add(native_id)
            self._writes.start(f"writing the cache entry {str(self.path)!r}", in_thread(self._append, native_id))

    async def close(self) -> None:
        """Mark it as used now, and write what a full disk may have kept out."""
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
