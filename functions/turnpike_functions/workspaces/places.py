"""Where a session's copy of its workspace lies on this machine, which other deployments may share.

A session has two possible places. The plain place is named by the session alone, and belongs to whichever deployment
takes it first. The default deployment uses it, and so do sessions that began before paths were scoped, because their
conversations mention that path. The scoped place has the deployment's prefix in its name.

Everything here uses the disk, so call it in a thread.
"""

import logging
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.trees import break_hard_links, remove, unlock
from turnpike_functions.disk import disk_usage
from turnpike_functions.workspaces.marker import read_marker

log = logging.getLogger(__name__)

_DEFAULT_PREFIX = Settings.model_fields["prefix"].default
_COPIES_SET_ASIDE = 3


@dataclass(frozen=True)
class Place:
    """The paths of one copy of a workspace, and of the handler's records about it."""

    path: Path
    snapshot_repo: Path
    marker: Path
    aside: Path
    """The directory for copies with unsaved work that no turn can continue."""
    owner: Path
    """A symlink to the owning deployment's prefix. Unlike a file, a symlink is created and filled atomically."""

    @classmethod
    def named(cls, root: Path, name: str) -> "Place":
        # The records lie beside the workspace, so that handlers which share the workspace share them too.
        return cls(root / name, *(root / ".turnpike" / f"{name}.{end}" for end in ("git", "json", "unsaved", "owner")))

    def holds_unsaved(self) -> bool:
        return self._is_unsaved() or self.aside.exists()

    def size(self, *, with_aside: bool = False) -> int:
        return disk_usage(self.path, self.snapshot_repo, self.marker, *([self.aside] if with_aside else []))

    def set_aside(self) -> Path:
        """Move the directory into `aside`, leave an empty one in its place, and return the new path."""
        self.aside.mkdir(exist_ok=True)
        moved = self.path.rename(self.aside / str(time.time_ns()))
        remove(self.marker)  # The marker would otherwise present the empty directory as the unsaved work.
        self.path.mkdir()
        for old in sorted(set(self.aside.iterdir()) - {moved})[: 1 - _COPIES_SET_ASIDE]:
            log.warning("deleting %s, the oldest of a session's copies with unsaved work", old)
            remove(old)
        return moved

    def fit_for_sandbox(self, *, was_sandboxed: bool) -> None:
        """A copy that was made without a sandbox shares files with the clone cache, and so with other sessions."""
        unlock(self.path)  # No agent could start in it otherwise.
        if not was_sandboxed:
            self.snapshot_repo.mkdir(exist_ok=True)
            break_hard_links(self.path, self.snapshot_repo / "copy")

    def start_afresh(self) -> None:
        self._clear()
        self.path.mkdir()

    def delete(self, *, keep_unsaved: bool) -> None:
        if keep_unsaved and self._is_unsaved():
            return
        self._clear()
        if not (keep_unsaved and self.aside.exists()):
            remove(self.aside)
            remove(self.owner)  # The owner goes last, so that no other deployment takes the place meanwhile.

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
        return plain if wants_plain and self._take_ownership(plain, key) else scoped

    def ours(self, key: str) -> list[Place]:
        plain, scoped = self._both(key)
        return [scoped] if self._has_other_owner(plain, key) else [plain, scoped]

    def delete(self, key: str, *, keep_unsaved: bool) -> None:
        plain, scoped = self._both(key)
        if any(map(os.path.lexists, vars(plain).values())) and self._take_ownership(plain, key):
            plain.delete(keep_unsaved=keep_unsaved)
        scoped.delete(keep_unsaved=keep_unsaved)

    def _both(self, key: str) -> tuple[Place, Place]:
        if not key or key.startswith(".") or "/" in key:
            raise ValueError(f"{key!r} is not a workspace key")
        return Place.named(self._root, key), Place.named(self._root, f"{self._prefix}.{key}")

    def _take_ownership(self, place: Place, key: str) -> bool:
        if self._has_other_owner(place, key):
            return False
        with suppress(FileExistsError, FileNotFoundError):
            place.owner.symlink_to(self._prefix)
        return not self._has_other_owner(place, key)

    def _has_other_owner(self, place: Place, key: str) -> bool:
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
