"""What a Codex process leaves outside its scratch directory, above all when it is killed."""

import fcntl
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from turnpike_core.runtime import trees
from turnpike_core.runtime.files import open_regular

# The sandbox keeps commands from creating these paths by mounting over empty ones, which it makes for each command.
_MOUNT_POINTS = (".git", ".codex", ".agents", ".aws")
_LOCKS = "thread-writer-locks"

SNAPSHOTS = "shell_snapshots"


class Litter:
    def __init__(self, home: Path) -> None:
        self.profile = f"turnpike-{uuid.uuid4().hex}"
        self._profile_link = home / f"{self.profile}.config.toml"
        self._home = home
        self._mount_points: list[Path] = []

    def begin(self, writable: Iterable[Path]) -> None:
        """Note what the sandbox may create."""
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        paths = (root / name for root in writable for name in _MOUNT_POINTS)
        self._mount_points = [path for path in paths if not os.path.lexists(path)]

    def link_profile(self, profile: Path) -> None:
        """`exec` looks for a profile only in the home."""
        _remove_dead_profiles(self._home)
        self._profile_link.symlink_to(profile)

    def remove(self, thread_id: str | None) -> None:
        with suppress(OSError):
            self._profile_link.unlink()
        with suppress(OSError):
            _remove_dead_aliases(self._home)
        if thread_id:
            with suppress(OSError):
                remove_thread_files(self._home, thread_id)

    def unlock(self, thread_id: str) -> None:
        """Let another process open the thread while this one is paused. It is then never prompted again."""
        (self._home / _LOCKS / f"{thread_id}.lock").unlink(missing_ok=True)

    def remove_mount_points(self) -> None:
        while self._mount_points:
            with suppress(OSError):  # The path is absent, or no longer empty and so the agent's work.
                self._mount_points.pop().rmdir()


def remove_thread_files(home: Path, thread_id: str) -> None:
    """Delete a thread's lock, and its shell snapshots, which hold the environment."""
    for folder in (SNAPSHOTS, _LOCKS):
        for path in (home / folder).glob("*"):
            if path.name.startswith(f"{thread_id}."):
                path.unlink(missing_ok=True)


def is_locked(home: Path) -> bool:
    """Whether some process holds a lock on the whole home, as for a download of plugins. A pause would prolong that."""
    return not all(map(_is_free, (*home.glob("*.lock"), *home.glob(".tmp/*.lock"))))


def _is_free(lock: Path) -> bool:
    with suppress(OSError), open_regular(lock) as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def _remove_dead_aliases(home: Path) -> None:
    """Each process locks a folder, and only then fills it with links to itself. A killed one leaves it."""
    for link in list(home.glob("tmp/*/*/apply_patch*")):
        if _is_free(link.with_name(".lock")):
            trees.remove(link.parent)


def _remove_dead_profiles(home: Path) -> None:
    """Delete the links that a killed handler left."""
    for link in home.glob("turnpike-*.config.toml"):
        with suppress(OSError):
            if link.is_symlink() and not link.exists():
                link.unlink()
