"""Where a session's copy of its workspace lies on this machine, which other deployments may share.

There are two places. The plain one is named by the session alone: the default deployment uses it, and so do sessions
that began before paths were scoped, as their conversations hold that path. It belongs to whichever deployment takes it
first. The scoped one has the deployment's prefix in its name. Everything here uses the disk, so it belongs in a thread.
"""

import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.trees import remove
from turnpike_functions.disk import disk_usage
from turnpike_functions.workspaces.marker import read_marker

log = logging.getLogger(__name__)

_DEFAULT_PREFIX = Settings.model_fields["prefix"].default
_COPIES_SET_ASIDE = 3


@dataclass(frozen=True)
class Place:
    path: Path
    snapshot_repo: Path
    marker: Path
    aside: Path
    """Holds copies with unsaved work, in which no turn can go on."""
    owner: Path
    """A symlink to the prefix of the deployment that has taken the place, as one is made and filled in one step."""

    @classmethod
    def named(cls, root: Path, name: str) -> "Place":
        # What is known of a workspace lies beside it, so that handlers which share the one share the other.
        return cls(root / name, *(root / ".turnpike" / f"{name}.{end}" for end in ("git", "json", "unsaved", "owner")))

    def holds_unsaved(self) -> bool:
        return self._is_unsaved() or self.aside.exists()

    def size(self, *, with_aside: bool = False) -> int:
        return disk_usage(self.path, self.snapshot_repo, self.marker, *([self.aside] if with_aside else []))

    def set_aside(self) -> Path:
        """Move the directory out of the way, leave an empty one, and say where it went."""
        self.aside.mkdir(exist_ok=True)
        moved = self.path.rename(self.aside / str(time.time_ns()))
        remove(self.marker)  # or the empty directory would pass for the unsaved work
        self.path.mkdir()
        for old in sorted(set(self.aside.iterdir()) - {moved})[: 1 - _COPIES_SET_ASIDE]:
            log.warning("deleting %s, the oldest of a session's copies with unsaved work", old)
            remove(old)
        return moved

    def start_afresh(self) -> None:
        self._clear()
        self.path.mkdir()

    def vacate(self, *, keep_unsaved: bool) -> None:
        if keep_unsaved and self._is_unsaved():
            return
        self._clear()
        if not (keep_unsaved and self.aside.exists()):
            remove(self.aside)
            remove(self.owner)  # last, so that no other deployment moves in meanwhile

    def _is_unsaved(self) -> bool:
        marker = read_marker(self.marker)
        return bool(marker and marker.unsaved)

    def _clear(self) -> None:
        # The marker goes first, so that half a copy is never trusted.
        for path in (self.marker, self.snapshot_repo, self.path):
            remove(path)


class Places:
    def __init__(self, settings: Settings) -> None:
        self._root, self._prefix = settings.workspaces_dir, settings.prefix
        self._cache_entries = settings.data_dir.expanduser() / "sessions"

    def take(self, key: str, *, unscoped: bool) -> Place:
        plain, scoped = self._both(key)
        plain.marker.parent.mkdir(parents=True, exist_ok=True)
        wants_plain = (unscoped or self._prefix == _DEFAULT_PREFIX) and not os.path.lexists(scoped.path)
        return plain if wants_plain and self._claim(plain, key) else scoped

    def ours(self, key: str) -> list[Place]:
        plain, scoped = self._both(key)
        return [scoped] if self._is_anothers(plain, key) else [plain, scoped]

    def vacate(self, key: str, *, keep_unsaved: bool) -> None:
        plain, scoped = self._both(key)
        if any(map(os.path.lexists, vars(plain).values())) and self._claim(plain, key):
            plain.vacate(keep_unsaved=keep_unsaved)
        scoped.vacate(keep_unsaved=keep_unsaved)

    def _both(self, key: str) -> tuple[Place, Place]:
        if not key or key.startswith(".") or "/" in key:
            raise ValueError(f"{key!r} is not a workspace key")
        return Place.named(self._root, key), Place.named(self._root, f"{self._prefix}.{key}")

    def _claim(self, place: Place, key: str) -> bool:
        if self._is_anothers(place, key):
            return False
        with suppress(FileExistsError, FileNotFoundError):
            place.owner.symlink_to(self._prefix)
        return not self._is_anothers(place, key)

    def _is_anothers(self, place: Place, key: str) -> bool:
        with suppress(OSError):
            if str(place.owner.readlink()) != self._prefix:
                return True
        # Older handlers name no owner, but each deployment's cache entry begins with its session's incarnation.
        if not (marker := read_marker(place.marker)):
            return False
        incarnation = marker.blob_prefix.rpartition("/")[2].encode(errors="replace")
        for entry in self._cache_entries.glob(f"*/{key}"):
            with suppress(OSError):
                if entry.parent.name != self._prefix and entry.read_bytes().partition(b"\n")[0] == incarnation:
                    return True
        return False
