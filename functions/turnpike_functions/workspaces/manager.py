"""Bringing a session's workspace to this machine."""

import os
import secrets
from pathlib import Path

from turnpike_core.blobs import Blobs
from turnpike_core.contract.workspace import WorkspaceSource, check_source
from turnpike_core.errors import InvalidRequest, WorkspaceFailed
from turnpike_core.settings import Settings
from turnpike_core.snapshots import Snapshot
from turnpike_core.snapshots.capture import Camera
from turnpike_core.snapshots.git import GitFailed, disk_errors
from turnpike_core.snapshots.listing import remove
from turnpike_core.snapshots.restore import restore
from turnpike_core.snapshots.vault import Vault
from turnpike_core.threads import in_thread
from turnpike_functions.guard.client import Watch
from turnpike_functions.workspaces.clones import Clones, disk_usage, lend_packs
from turnpike_functions.workspaces.marker import NOTHING, Marker, read_marker
from turnpike_functions.workspaces.setup import run_setup
from turnpike_functions.workspaces.workspace import Workspace

_CAMERAS_KEPT = 16


class Workspaces:
    def __init__(self, settings: Settings, blobs: Blobs) -> None:
        self._settings = settings
        self._blobs = blobs
        self._root = settings.workspaces_dir
        # Beside the workspaces, so that handlers which share those share what is known about them.
        self._private = self._root / ".turnpike"
        self._clones = Clones(settings)
        self._cameras: dict[str, tuple[str, Camera]] = {}  # by key: the turn that used it last

    async def open(
        self, key: str, blob_prefix: str, source: WorkspaceSource | None, stored: Snapshot | None, watch: Watch
    ) -> Workspace:
        """Make the session's directory equal `stored`, or start it from `source`, and set it up."""
        source = self._resolve(source, stored)
        path, vault_path, marker_file = self._paths(key)
        with disk_errors():
            found = read_marker(marker_file)
            if found and (found.life != blob_prefix or path.is_symlink() or not path.is_dir()):
                found = None
            wanted = stored.commit if stored else NOTHING
            current = found is not None and found.vouches_for(wanted) and (stored is not None or source.repo is None)
            if not current and not (found and stored):
                await self.forget(key)
                found = None
                self._private.mkdir(parents=True, exist_ok=True)
                path.mkdir()
            # From here until a clean release the marker vouches for nothing, however this turn ends.
            marker = Marker(life=blob_prefix, turn=secrets.token_hex(8), setup=found.setup if found else None)
            marker.write(marker_file)

            last_turn, camera = self._cameras.pop(key, ("", None))
            if not (camera and current and found and found.turn == last_turn):
                camera = Camera(Vault(vault_path, path), self._settings.max_workspace_bytes)
            self._cameras[key] = (marker.turn, camera)
            if len(self._cameras) > _CAMERAS_KEPT:
                del self._cameras[next(iter(self._cameras))]

            workspace = Workspace(camera, self._blobs, marker, marker_file, source, stored)
            if stored and not current:
                await self._restore(stored, camera.vault)
            elif not stored and source.repo:
                checkout = await self._clones.check_out(source.repo, source.ref, path, watch)
                workspace.warnings += checkout.warnings
                await in_thread(lend_packs, camera.vault)
                await workspace.begin_at(checkout.commit)
            if source.setup and source.setup != marker.setup:
                marker.setup = None  # a command that fails may have undone the last one's work
                marker.write(marker_file)
                await run_setup(source.setup, path, watch)
                marker.setup, workspace.unsaved = source.setup, True
                marker.write(marker_file)
            return workspace

    async def forget(self, key: str) -> None:
        """Delete all that this machine has of a workspace."""
        self._cameras.pop(key, None)
        with disk_errors():
            for path in reversed(self._paths(key)):  # the marker first, so that half a copy is never trusted
                if os.path.lexists(path):
                    await in_thread(remove, path)

    async def size(self, key: str) -> int:
        return await in_thread(disk_usage, *self._paths(key))

    async def holds_unsaved(self, key: str) -> bool:
        """Whether this machine has the only copy of work whose save failed."""
        with disk_errors():
            marker = await in_thread(read_marker, self._paths(key)[2])
        return marker is not None and marker.ahead_of is not None

    async def trim_clones(self, max_bytes: int) -> int:
        """Delete the least recently used clones until the rest fit, and return their size."""
        with disk_errors():
            return await in_thread(self._clones.trim, max_bytes)

    async def _restore(self, stored: Snapshot, vault: Vault) -> None:
        try:
            await restore(stored, self._blobs, vault)
        except GitFailed:  # the vault is a cache that is never flushed to disk, so it may be damaged
            await in_thread(remove, vault.path)
            await restore(stored, self._blobs, vault)

    def _paths(self, key: str) -> tuple[Path, Path, Path]:
        if not key or key.startswith(".") or "/" in key:
            raise ValueError(f"{key!r} is not a workspace key")
        return self._root / key, self._private / f"{key}.git", self._private / f"{key}.json"

    def _resolve(self, asked: WorkspaceSource | None, stored: Snapshot | None) -> WorkspaceSource:
        """The session's source: `repo` and `ref` are fixed by its first snapshot, and `setup` may change."""
        if stored is None:
            try:
                if asked:
                    check_source(asked, self._settings)  # again, since paths and limits are this machine's
            except InvalidRequest as error:
                raise WorkspaceFailed(str(error)) from error
            return asked or WorkspaceSource()
        kept = stored.source
        if asked is None:
            return kept
        if asked.repo not in (None, kept.repo) or asked.ref not in (None, kept.ref):
            start = f'from "{kept.repo}" at "{kept.ref or "HEAD"}"' if kept.repo else "empty"
            raise WorkspaceFailed(
                f"the session's workspace started {start}, and workspace.repo and workspace.ref cannot change; "
                "leave them out, or start a new session"
            )
        return kept if asked.setup is None else kept.model_copy(update={"setup": asked.setup or None})
