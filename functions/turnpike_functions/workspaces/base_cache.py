"""The shared packs that this machine has downloaded or made, so that a further session need not download them.

They lie beside the cached clones, and are trimmed with those. Only snapshot repos get links to them, and no workspace.
"""

import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots.format import Pack
from turnpike_core.snapshots.pack_files import link_or_copy
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_functions.workspaces.clone_cache import BASE_SUFFIX, cache_directory


class BaseCache:
    """An entry appears whole, never changes, and is checked whenever it is used, so it needs no lock. Methods block."""

    def __init__(self, settings: Settings) -> None:
        self._root = cache_directory(settings)

    def lend(self, pack: Pack, repo: SnapshotRepo) -> Path | None:
        """Add the pack to the repo and return its file there, or None if this machine has no whole copy."""
        entry = self._entry(pack)
        with suppress(OSError):
            if file := repo.adopt(pack, entry / "pack", entry / "idx"):
                os.utime(entry)
                return file
        with suppress(OSError):
            remove(entry)
        return None

    def keep(self, pack: Pack, file: Path) -> None:
        """`file` is the pack in a snapshot repo, with its index beside it."""
        if os.path.lexists(entry := self._entry(pack)):
            return
        draft = self._root / f"{secrets.token_hex(16)}{BASE_SUFFIX}"  # If the handler dies, trimming finds this too.
        with boundary("caching a shared pack"):
            try:
                draft.mkdir(parents=True)
                for part in ("pack", "idx"):
                    link_or_copy(file.with_suffix(f".{part}"), draft / part)
                with suppress(OSError):  # Another session was first.
                    draft.rename(entry)
            finally:
                remove(draft)

    def _entry(self, pack: Pack) -> Path:
        return self._root / f"{hashlib.sha256(f'{pack.blob} {pack.commit}'.encode()).hexdigest()[:32]}{BASE_SUFFIX}"
