"""One workspace, for the length of a turn."""

import logging
import secrets
from contextlib import suppress
from pathlib import Path

from turnpike_core.blobs import Blobs
from turnpike_core.contract.turns import TurnWarning
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import BlobsUnavailable, LeaseLost
from turnpike_core.settings import MiB
from turnpike_core.snapshots.capture import Camera
from turnpike_core.snapshots.format import EMPTY_TREE, Pack, Snapshot
from turnpike_core.snapshots.git import disk_errors
from turnpike_core.tasks import together
from turnpike_functions.workspaces.marker import NOTHING, Marker, read_marker

log = logging.getLogger(__name__)

MAX_PACKS = 16


class Workspace:
    """Its calls must not overlap."""

    def __init__(
        self,
        camera: Camera,
        blobs: Blobs,
        marker: Marker,
        marker_file: Path,
        source: WorkspaceSource,
        stored: Snapshot | None,
    ) -> None:
        self.path = camera.vault.work_tree
        self.unsaved = source != (stored.source if stored else WorkspaceSource())
        """Whether there is something to store even if no tool runs."""
        self.warnings: list[TurnWarning] = []
        self._camera = camera
        self._vault = camera.vault
        self._blobs = blobs
        self._marker = marker
        self._marker_file = marker_file
        self._source = source
        self._stored = stored
        self._start_commit = stored.start_commit if stored else None
        self._start_tree = stored.start_tree if stored else EMPTY_TREE
        self._checked = False

    async def begin_at(self, commit: str | None) -> None:
        """Take the fresh clone as what diffs are made against."""
        await self._camera.capture(None)
        self._start_commit, self._start_tree = commit, self._camera.files_tree

    async def snapshot(self) -> Snapshot | None:
        """Upload what changed since the stored snapshot. None if nothing did."""
        with disk_errors():
            if not self._is_ours():
                raise LeaseLost(f'another turn has taken over the workspace "{self.path}"')
            if self._stored is None and not self.unsaved and not any(self.path.iterdir()):
                return None
            commit = await self._camera.capture(self._start_tree)
            packs = await self._intact_packs(commit)
            if not packs or packs[-1].commit != commit:
                packs = await self._upload(commit, packs)
        snapshot = Snapshot(
            packs=packs, source=self._source, start_commit=self._start_commit, start_tree=self._start_tree
        )
        self.unsaved = snapshot != self._stored
        return snapshot if self.unsaved else None

    async def stored(self, snapshot: Snapshot) -> None:
        """Build on this snapshot from now on: the store has accepted it."""
        superseded = set(self._stored.packs if self._stored else ()) - set(snapshot.packs)
        self._stored, self.unsaved = snapshot, False
        try:
            await together(*(self._blobs.delete(pack.blob) for pack in superseded))
        except BlobsUnavailable as error:
            log.warning("superseded blobs stay until their session expires: %s", error)

    def release(self, clean: bool) -> None:
        """End the turn. `clean` says that the directory equals the stored snapshot."""
        if clean and not self.unsaved:
            with suppress(OSError):  # with no marker, the next turn merely restores
                if self._is_ours():
                    self._marker.equals = self._stored.commit if self._stored else NOTHING
                    self._marker.write(self._marker_file)

    def _is_ours(self) -> bool:
        found = read_marker(self._marker_file)
        return found is not None and found.turn == self._marker.turn

    async def _intact_packs(self, commit: str) -> tuple[Pack, ...]:
        """The stored packs, or none if the blob store has lost any: the next upload then replaces them all."""
        if self._stored is None:
            return ()
        packs = self._stored.packs
        if self._checked and commit == self._stored.commit:
            return packs
        # Once all were seen, the oldest tells whether the store has since been wiped.
        found = await together(*(self._blobs.exists(pack.blob) for pack in (packs[:1] if self._checked else packs)))
        self._checked = all(found)
        return packs if self._checked else ()

    async def _upload(self, commit: str, packs: tuple[Pack, ...]) -> tuple[Pack, ...]:
        # A whole pack is paid for only when the increments have outgrown it; until then they are merged into one.
        if packs and sum(pack.size for pack in packs[1:]) > max(packs[0].size, MiB):
            packs = ()
        elif len(packs) >= MAX_PACKS:
            packs = packs[:1]
        if not packs or not self._vault.has(packs[-1].commit):
            return (await self._put(commit, await self._vault.pack_whole(commit)),)
        with self._vault.scratch() as file:
            await self._vault.pack_changes(commit, packs[-1].commit, file)
            return (*packs, await self._put(commit, file))

    async def _put(self, commit: str, file: Path) -> Pack:
        # The name is new each time, so a handler that has lost its lease overwrites nothing.
        name = f"{self._marker.life.rstrip('/')}/{secrets.token_hex(12)}"
        await self._blobs.put(name, file)
        return Pack(blob=name, commit=commit, size=file.stat().st_size)
