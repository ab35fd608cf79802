"""Bringing a session's workspace to this machine."""

import logging
import secrets

from turnpike_core.blobs import Blobs
from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import TurnWarning
from turnpike_core.contract.workspace import WorkspaceSource, check_source
from turnpike_core.errors import BlobsUnavailable, InvalidRequest, WorkspaceFailed, WorkspaceLost
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots import Snapshot
from turnpike_core.snapshots.git import disk_errors
from turnpike_core.snapshots.repo import BlobMissing, SnapshotRepo
from turnpike_core.snapshots.restore import restore
from turnpike_core.store import Store
from turnpike_core.store.leases import Lease
from turnpike_functions.hosts.base import Job
from turnpike_functions.workspaces.base_cache import BaseCache
from turnpike_functions.workspaces.base_packs import BasePacks
from turnpike_functions.workspaces.capture import Snapshotter
from turnpike_functions.workspaces.chain import HeldChain, PackChain
from turnpike_functions.workspaces.clone_cache import Seed
from turnpike_functions.workspaces.clones import Checkout, Clones, copy_packs
from turnpike_functions.workspaces.marker import NOTHING, Marker, read_marker
from turnpike_functions.workspaces.owned_chain import OwnedChain
from turnpike_functions.workspaces.places import Place, Places
from turnpike_functions.workspaces.sandboxed_repo import SandboxedRepo
from turnpike_functions.workspaces.setup import run_setup
from turnpike_functions.workspaces.sharing import clone_and_share
from turnpike_functions.workspaces.workspace import Workspace

log = logging.getLogger(__name__)

_SNAPSHOTTERS_KEPT = 16


class Workspaces:
    """The workspaces on this machine, each under its session's key."""

    def __init__(self, settings: Settings, blobs: Blobs) -> None:
        self._settings = settings
        self._blobs = blobs
        self._places = Places(settings)
        self._clones, self._bases = Clones(settings), BaseCache(settings)
        # For each key, this holds the last turn's token and its snapshotter.
        self._snapshotters: dict[str, tuple[str, Snapshotter]] = {}

    async def open(
        self,
        key: str,
        blob_prefix: str,
        source: WorkspaceSource | None,
        stored: Snapshot | None,
        job: Job,
        *,
        held_in: tuple[Store, Lease] | None = None,
        unscoped: bool = False,
        warnings: list[TurnWarning] | None = None,
    ) -> Workspace:
        """Make the session's directory equal `stored`, or start it from `source`, and run its set-up command.

        A directory that holds unsaved work on top of `stored` is left as it is. Warnings are appended to `warnings`, so
        that the caller has them even if this fails. A session in format 2 has its packs `held_in` the store.
        """
        warnings = [] if warnings is None else warnings
        source = await in_thread(self._resolve, source, stored)
        with disk_errors():
            place = await in_thread(self._places.take, key, unscoped=unscoped)
            job.grant.workspace, job.grant.repo = place.path, source.repo
            job.grant.set_aside, is_sandboxed = place.aside, job.host.isolates
            found = await in_thread(_marker_of, place, blob_prefix)
            if found and is_sandboxed:
                await in_thread(place.fit_for_sandbox, was_sandboxed=found.sandboxed)
            if found and (found.sandboxed != is_sandboxed or await _lacks_home(job)):
                found.setup = None  # What the command put in the home is not in this one.
            snapshot_repo = (SandboxedRepo if is_sandboxed else SnapshotRepo)(place.snapshot_repo, place.path)
            chain = (
                HeldChain(snapshot_repo, self._blobs, *held_in)
                if held_in
                else OwnedChain(snapshot_repo, self._blobs, blob_prefix)
            )
            if found and found.unsaved and not _is_usable(found, source, stored):
                warnings.append(await self._set_aside(place, snapshot_repo, chain, stored))
                found.unsaved = found.setup = None
            usable = found is not None and _is_usable(found, source, stored)
            if not usable and not (found and stored):
                await in_thread(place.start_afresh)
                found = None
            # The new marker names no commit until a clean release, so a turn that crashes is followed by a restore.
            marker = Marker(blob_prefix=blob_prefix, turn=secrets.token_hex(8), sandboxed=is_sandboxed)
            if found:
                marker.setup, marker.unsaved = found.setup, found.unsaved
            await in_thread(marker.write, place.marker)

            snapshotter = self._snapshotter(key, snapshot_repo, found.turn if found and usable else None, marker.turn)
            snapshotter.keep(source.keep or [])
            workspace = Workspace(snapshotter, chain, marker, place, source, stored, warnings)
            if stored and not usable:
                if await self._restore(stored, snapshot_repo, chain, fresh=found is None):
                    marker.setup = None
                elif source.keep:  # This machine may have the only copy of files that a newer pattern matches.
                    workspace.unsaved = True
            elif source.repo and not usable:
                await self._clone(source.repo, source.ref, workspace, chain, job)
            if source.setup and source.setup != marker.setup:
                marker.setup = None  # A set-up command that fails may have undone the previous one's work.
                await in_thread(marker.write, place.marker)
                await run_setup(source.setup, place.path, job, self._settings.setup_seconds)
                marker.setup, workspace.unsaved = source.setup, True
                await in_thread(marker.write, place.marker)
            return workspace

    async def forget(self, key: str) -> None:
        """Free the disk that a workspace takes on this machine, except for the only copy of any unsaved work."""
        await self._delete(key, keep_unsaved=True)

    async def delete(self, key: str) -> None:
        """Delete all that this machine has of a workspace."""
        await self._delete(key, keep_unsaved=False)

    async def size(self, key: str, *, with_aside: bool = False) -> int:
        """The workspace's bytes on disk. The cache also counts copies that were set aside; a turn does not."""
        with disk_errors():
            return await in_thread(lambda: sum(place.size(with_aside=with_aside) for place in self._places.ours(key)))

    async def holds_unsaved(self, key: str) -> bool:
        """Whether this machine has the only copy of work whose save failed."""
        with disk_errors():
            return await in_thread(lambda: any(place.holds_unsaved() for place in self._places.ours(key)))

    async def trim_clones(self, max_bytes: int) -> int:
        """Delete the least recently used clones and shared packs until the rest fit, and return their size."""
        with disk_errors():
            return await in_thread(self._clones.trim, max_bytes)

    async def _delete(self, key: str, *, keep_unsaved: bool) -> None:
        self._snapshotters.pop(key, None)
        with disk_errors():
            await in_thread(self._places.delete, key, keep_unsaved=keep_unsaved)

    def _snapshotter(self, key: str, snapshot_repo: SnapshotRepo, last_turn: str | None, turn: str) -> Snapshotter:
        """Reuse the snapshotter of `last_turn`, whose memory of the directory is current, or make a new one."""
        used_by, snapshotter = self._snapshotters.pop(key, ("", None))
        if snapshotter is None or used_by != last_turn:
            snapshotter = Snapshotter(snapshot_repo, self._settings.max_workspace_bytes)
        self._snapshotters[key] = (turn, snapshotter)
        if len(self._snapshotters) > _SNAPSHOTTERS_KEPT:
            del self._snapshotters[next(iter(self._snapshotters))]
        return snapshotter

    async def _clone(self, url: str, ref: str | None, workspace: Workspace, chain: PackChain, job: Job) -> None:
        wrapper = await job.host.wrapper(job) if self._settings.repo_paths else ()

        async def check_out(seed: Seed | None = None) -> Checkout:
            checkout = await self._clones.check_out(url, ref, workspace.path, job.tree, wrapper, seed)
            workspace.warnings += checkout.warnings
            return checkout

        if isinstance(chain, HeldChain):
            await clone_and_share(BasePacks(chain, self._bases), url, check_out, workspace.begin_at)
        else:
            checkout = await check_out()
            await in_thread(copy_packs, chain.repo)
            await workspace.begin_at(checkout.commit)

    async def _set_aside(
        self, place: Place, snapshot_repo: SnapshotRepo, chain: PackChain, stored: Snapshot | None
    ) -> TurnWarning:
        """Move away unsaved work that the session has gone on without, so that it is neither merged nor lost."""
        if stored:  # Fetch first. An outage then leaves the work in place, for a later turn that can report the move.
            await in_thread(remove, snapshot_repo.path)
            await in_thread(snapshot_repo.prepare)
            async with chain.reporting_damage(stored.packs):
                await snapshot_repo.fetch(stored, self._blobs)
        moved = await in_thread(place.set_aside)
        log.warning("unsaved work was moved to %s", moved)
        return TurnWarning(
            code="unsaved_work_set_aside",
            message="the session has gone on without work that an earlier turn could not save, so that copy of the "
            f'workspace was moved to "{moved}" on this handler; have the agent take from it what you need',
        )

    async def _restore(self, stored: Snapshot, snapshot_repo: SnapshotRepo, chain: PackChain, *, fresh: bool) -> bool:
        """Restore the snapshot, and return whether the directory was new or had to be emptied.

        The local copy may be damaged: the snapshot repo is never flushed to disk, and an agent can leave files that git
        cannot replace. So each failure deletes one more part of the copy, the cheapest to rebuild first.
        """
        suspects = [] if fresh else [snapshot_repo.index, snapshot_repo.path, snapshot_repo.work_tree]
        async with chain.reporting_damage(stored.packs):
            while True:
                try:
                    with disk_errors():
                        await restore(stored, self._blobs, snapshot_repo)
                    return not suspects
                except (BlobsUnavailable, BlobMissing):
                    raise
                except WorkspaceFailed as error:
                    if not suspects or (isinstance(error, WorkspaceLost) and suspects == [snapshot_repo.work_tree]):
                        raise
                await in_thread(remove, suspects.pop(0))
                await in_thread(snapshot_repo.work_tree.mkdir, exist_ok=True)

    def _resolve(self, asked: WorkspaceSource | None, stored: Snapshot | None) -> WorkspaceSource:
        """The session's source: `repo` and `ref` are fixed by its first snapshot, and the rest may change."""
        if stored is None:
            try:
                if asked:
                    # The relay has checked the source, but this machine's paths and limits may differ.
                    check_source(asked, self._settings)
            except InvalidRequest as error:
                raise WorkspaceFailed(str(error)) from error
            return _amended(asked, asked) if asked else WorkspaceSource()
        kept = stored.source
        if asked is None:
            return kept
        if asked.repo not in (None, kept.repo) or asked.ref not in (None, kept.ref):
            start = f'from "{kept.repo}" at "{kept.ref or "HEAD"}"' if kept.repo else "empty"
            raise WorkspaceFailed(
                f"the session's workspace started {start}, and workspace.repo and workspace.ref cannot change; "
                "leave them out, or start a new session"
            )
        return _amended(kept, asked)


def _amended(source: WorkspaceSource, asked: WorkspaceSource) -> WorkspaceSource:
    """The source with the sticky fields that a request sets. An empty value removes its field."""
    changes = {"setup": asked.setup, "keep": asked.keep}
    return source.model_copy(update={name: value or None for name, value in changes.items() if value is not None})


async def _lacks_home(job: Job) -> bool:
    return job.grant.home is not None and not await in_thread(job.grant.home.exists)


def _marker_of(place: Place, prefix: str) -> Marker | None:
    """The place's marker, or None unless the place holds a copy of this incarnation of the session."""
    found = read_marker(place.marker)
    if found and found.blob_prefix == prefix and place.path.is_dir() and not place.path.is_symlink():
        return found
    return None


def _is_usable(found: Marker, source: WorkspaceSource, stored: Snapshot | None) -> bool:
    """Whether a turn can go on in the directory as it is."""
    wanted = stored.commit if stored else NOTHING
    if work := found.unsaved:
        return work.on_top_of == wanted and (work.source.repo, work.source.ref) == (source.repo, source.ref)
    return found.proves_equal_to(wanted) and (stored is not None or source.repo is None)
