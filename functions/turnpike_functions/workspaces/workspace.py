"""One workspace, for the length of a turn."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from turnpike_core.contract.turns import TurnWarning
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import (
    BlobsUnavailable,
    LeaseLost,
    TurnpikeError,
    WorkspaceFailed,
    WorkspaceLost,
    WorkspaceTooLarge,
)
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.links import real_path
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove, unlock
from turnpike_core.snapshots import kept
from turnpike_core.snapshots.format import EMPTY_TREE, Packs, Snapshot
from turnpike_core.snapshots.git import disk_errors, printable_path
from turnpike_functions.workspaces.capture import Snapshotter
from turnpike_functions.workspaces.chain import PackChain
from turnpike_functions.workspaces.marker import NOTHING, Marker, Unsaved, read_marker
from turnpike_functions.workspaces.places import Place

_LEFT_BEHIND = "files_left_behind"
_IGNORED = "files_ignored"
_NAMED = 5
_NAME_CHARACTERS = 100


class Workspace:
    """A workspace that a turn has opened. Calls to its methods must not overlap."""

    def __init__(
        self,
        snapshotter: Snapshotter,
        chain: PackChain,
        marker: Marker,
        place: Place,
        source: WorkspaceSource,
        stored: Snapshot | None,
        warnings: list[TurnWarning],
    ) -> None:
        self.path = snapshotter.repo.work_tree
        self.is_sandboxed = marker.sandboxed
        self.staging = snapshotter.repo.path / "incoming"
        """A place for files on their way in, which is deleted with the workspace."""
        self.unsaved = marker.unsaved is not None or source != (stored.source if stored else WorkspaceSource())
        """Whether there is something to store even if no tool runs."""
        self.not_saved: str | None = None
        """Why the turn's last save failed, if that left this directory as the only copy of some work."""
        self.warnings = warnings
        self._snapshotter = snapshotter
        self._repo = snapshotter.repo
        self._chain = chain
        self._marker = marker
        self._place = place
        self._source = source
        self._stored = stored
        start = stored or marker.unsaved
        self._start_commit = start.start_commit if start else None
        self._start_tree = start.start_tree if start else EMPTY_TREE
        self._captured: str | None = None
        self._rebuilt = False
        snapshotter.sent = set()

    async def begin_at(self, commit: str | None) -> str:
        """Record the fresh clone as the base of later diffs, and return its capture."""
        captured = await self._snapshotter.capture(None)
        self._start_commit, self._start_tree = commit, self._snapshotter.files_tree
        return captured

    def directory(self, subdir: str) -> Path | None:
        """The path by which to use a directory of the workspace, or None if there is none. This blocks."""
        path = self.path / subdir
        if self.is_sandboxed:
            with suppress(OSError, ValueError):
                path = self.path / real_path(path, self.path).relative_to(self.path.resolve())
                return path if path.is_dir() else None
            return None
        return path if os.path.isdir(path) else None  # noqa: PTH112 (`Path.is_dir` raises for a long name)

    def carry(self, sent: Iterable[str]) -> None:
        """Have this turn's snapshots hold these paths, even if no tool runs and even if they are ignored."""
        self._snapshotter.sent, self.unsaved = set(sent), True

    async def check_blobs(self) -> None:
        """Check the stored snapshot's packs, so that even a turn that changes no file replaces lost ones."""
        if self._stored and not await self._chain.is_whole(self._stored.packs):
            self.unsaved = True

    async def snapshot(self, *, what_fits: bool = False) -> Snapshot | None:
        """Upload what changed since the stored snapshot, and return the new snapshot, or None if nothing changed.

        With `what_fits`, a workspace that is over its limit leaves out its largest changes.
        """
        must_store = self.unsaved
        self.unsaved, self._captured = True, None  # If this call fails, assume that work is unsaved.
        with disk_errors():
            if not await in_thread(self.is_ours):
                raise LeaseLost(f'another turn has taken over the workspace "{self.path}"')
            if self.is_sandboxed:
                await in_thread(unlock, self.path)
            if not (self._stored or must_store or await in_thread(lambda: any(self.path.iterdir()))):
                self.unsaved = False
                return None
        try:
            packs = await self._packs(what_fits)
        except (BlobsUnavailable, WorkspaceTooLarge):
            raise
        except WorkspaceFailed:
            if self._rebuilt:
                raise
            await self._rebuild_repo()
            packs = await self._packs(what_fits)
        snapshot = Snapshot(
            packs=packs, source=self._source, start_commit=self._start_commit, start_tree=self._start_tree
        )
        if snapshot != self._stored:
            return snapshot
        await self._note_capture_stored()
        return None

    async def stored(self, snapshot: Snapshot) -> None:
        """Build on this snapshot from now on: the store has accepted it."""
        before, self._stored = self._stored, snapshot
        await self._note_capture_stored()
        await self._chain.superseded(before.packs if before else (), snapshot.packs)

    async def keep_unsaved(self, error: Exception) -> None:
        """Record that the turn's last save failed, so that the next turn keeps the work and does not restore."""
        capture_is_stored = self._stored is not None and self._stored.commit == self._captured
        left_out = self._snapshotter.left_out if capture_is_stored else []
        if self.unsaved and (left_out or not capture_is_stored):
            self.not_saved = error.code if isinstance(error, TurnpikeError) else type(error).__name__
            if left_out:
                self.not_saved += f", which left out {_first_few([_quoted(path) for path in left_out])}"
            await self._mark(self._as_unsaved())

    def set_aside_if_over(self, max_bytes: int) -> Path | None:
        """Move unsaved work aside if it is so large that every later turn would be ended for it. This blocks."""
        with boundary(f'setting "{self.path}" aside'):
            if self._place.size() > max_bytes and self.is_ours():
                return self._place.set_aside()
        return None

    def release(self, clean: bool) -> None:
        """End the turn. `clean` says that the directory equals the stored snapshot. This blocks."""
        if clean and not self.unsaved:
            self._marker.equals = self._stored.commit if self._stored else NOTHING
            self._write_marker()

    async def _packs(self, what_fits: bool) -> Packs:
        with disk_errors():
            self._captured = commit = await self._snapshotter.capture(self._start_tree, what_fits=what_fits)
            self._warn_of(self._snapshotter.left_behind, self._snapshotter.sent_but_ignored)
            return await self._chain.extend(self._stored.packs if self._stored else (), commit)

    async def _rebuild_repo(self) -> None:
        """Rebuild the snapshot repo after a failure. It is never flushed to disk, so it may be what is damaged."""
        self._snapshotter.invalidate()
        has_only_start = self._stored is None and self._start_tree != EMPTY_TREE
        with disk_errors():
            await (in_thread(self._repo.reset) if has_only_start else in_thread(remove, self._repo.path))
            await in_thread(self._repo.prepare)
            if self._stored:
                try:
                    await self._chain.fetch(self._stored)
                    start = await self._repo.git("rev-parse", f"{self._stored.commit}:start")
                    # The start tree in the snapshot's record may be what is damaged.
                    self._start_tree = start.decode().strip()
                except WorkspaceLost:
                    self._forget_start()
        self._rebuilt = True

    def _forget_start(self) -> None:
        if self._start_tree != EMPTY_TREE:
            self._start_commit, self._start_tree = None, EMPTY_TREE
            message = "the workspace's files are whole, but the record of how it started is lost, so workspace::diff "
            self.warnings.append(TurnWarning(code="diff_base_lost", message=message + "lists them all; use git diff"))

    async def _note_capture_stored(self) -> None:
        """Record that the last capture is stored. Work stays unsaved only if that capture left something out."""
        self.unsaved = bool(self._snapshotter.left_out)
        self.not_saved = None
        await self._mark(self._as_unsaved() if self.unsaved else None)
        if not self.unsaved:
            with boundary(f'recording what "{self.path}" has travelled with'):
                await in_thread(kept.note_travelled, self._repo, self._source.keep or [])

    def _as_unsaved(self) -> Unsaved:
        return Unsaved(
            on_top_of=self._stored.commit if self._stored else NOTHING,
            source=self._source.model_copy(update={"setup": None, "keep": None}),
            start_commit=self._start_commit,
            start_tree=self._start_tree,
        )

    async def _mark(self, unsaved: Unsaved | None) -> None:
        if unsaved != self._marker.unsaved:
            self._marker.unsaved = unsaved
            await in_thread(self._write_marker)

    def _write_marker(self) -> None:
        with boundary(f'writing the marker of "{self.path}"'):  # If this fails, the next turn restores the workspace.
            if self.is_ours():
                self._marker.write(self._place.marker)

    def is_ours(self) -> bool:
        """Whether no other turn has taken the directory over. This blocks."""
        found = read_marker(self._place.marker)
        return found is not None and found.turn == self._marker.turn

    def _warn_of(self, left_behind: dict[str, str], ignored: set[str]) -> None:
        """Replace the warnings about files left behind, since those of an earlier capture may be gone."""
        self.warnings[:] = [warning for warning in self.warnings if warning.code not in (_LEFT_BEHIND, _IGNORED)]
        if ignored:
            named = _first_few([_quoted(path) for path in sorted(ignored)])
            message = f"these are ignored, so they travel with this turn alone; name them in workspace.keep: {named}"
            self.warnings.append(TurnWarning(code=_IGNORED, message=message))
        if left_behind:
            named = _first_few([f"{_quoted(path)} ({why})" for path, why in sorted(left_behind.items())])
            message = f"these cannot travel, so other handlers lack them; move them, or ignore them: {named}"
            self.warnings.append(TurnWarning(code=_LEFT_BEHIND, message=message))


def _quoted(path: str) -> str:
    name = printable_path(path)
    return f'"{name[:_NAME_CHARACTERS]}..."' if len(name) > _NAME_CHARACTERS else f'"{name}"'


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
