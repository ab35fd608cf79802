"""A session's packs in the blob store: adding to them, and finding out whether they are still whole."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from itertools import takewhile
from pathlib import Path

from turnpike_core.blobs import Blobs
from turnpike_core.errors import BlobsUnavailable, WorkspaceLost
from turnpike_core.runtime.tasks import together
from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots import compaction, pack_files
from turnpike_core.snapshots.format import Pack, Packs, Snapshot, damage_report, stored_index
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.store import Store
from turnpike_core.store.leases import Lease


class PackChain(ABC):
    """A session's packs, as one turn sees them. What it learns of their health lasts for that turn."""

    def __init__(self, repo: SnapshotRepo, blobs: Blobs) -> None:
        self.repo = repo
        self._blobs = blobs
        self._checked = False

    @abstractmethod
    async def extend(self, packs: Packs, commit: str) -> Packs:
        """Upload `commit` and return the chain that ends in it. Lost or damaged packs are replaced."""

    @abstractmethod
    async def is_whole(self, packs: Packs) -> bool: ...

    @abstractmethod
    async def superseded(self, old: Packs, new: Packs) -> None:
        """The store has accepted `new` in place of `old`."""

    async def fetch(self, snapshot: Snapshot) -> None:
        async with self.reporting_damage(snapshot.packs):
            await self.repo.fetch(snapshot, self._blobs)

    @asynccontextmanager
    async def reporting_damage(self, packs: Packs) -> AsyncIterator[None]:
        """If the block cannot read these packs, store a report, so that a handler with a whole copy replaces them.

        Only a download reveals corrupt bytes, and a handler that has a whole copy downloads nothing.
        """
        try:
            yield
        except WorkspaceLost:
            self._checked = False
            with suppress(BlobsUnavailable):
                if (pack := await self._blame(packs)) and not await self._is_reported(pack):
                    await self._blobs.put(damage_report(pack.blob), Path(os.devnull))
            raise

    @abstractmethod
    async def _blame(self, packs: Packs) -> Pack | None:
        """Note that these packs could not be read, and return the one to report, if any."""

    async def _is_reported(self, pack: Pack) -> bool:
        with suppress(BlobsUnavailable):  # S3 answers 403 for a missing key, unless we may list the whole bucket
            return await self._blobs.exists(damage_report(pack.blob))
        return False

    async def _put(self, name: str, commit: str, file: Path) -> Pack:
        await self._blobs.put(name, file)
        return Pack(blob=name, commit=commit, size=await file_size(file))


class HeldChain(PackChain):
    """Format 2: other sessions and restore points may hold any of the packs, so a handler deletes none."""

    def __init__(self, repo: SnapshotRepo, blobs: Blobs, store: Store, lease: Lease) -> None:
        super().__init__(repo, blobs)
        self.base: Packs = ()
        """The shared packs that a new session's first snapshot is built on."""
        self.store, self.lease = store, lease
        self._damaged: set[str] = set()

    async def extend(self, packs: Packs, commit: str) -> Packs:
        if packs := packs or self.base:
            # Repack before asking the blob store, so that the repo stays small during an outage too.
            await self.repo.repack_if_grown(commit, packs[-1].commit, *compaction.landmarks(packs))
        if not (self._checked and ends_in(packs, commit)):
            packs = await self._sound_part(packs)
        if not ends_in(packs, commit):
            packs = await self._local_part(compaction.foundation(packs))
        return packs if ends_in(packs, commit) else await self._add(packs, commit)

    async def is_whole(self, packs: Packs) -> bool:
        return await self._sound_part(packs) == packs

    async def superseded(self, old: Packs, new: Packs) -> None:
        """The checkpoint has released the old packs, and the sweeper deletes those that nothing else holds."""

    async def is_sound(self, pack: Pack) -> bool:
        if pack.blob in self._damaged:
            return False
        exists, is_reported = await together(self._blobs.exists(pack.blob, pack.size), self._is_reported(pack))
        return exists and not is_reported

    async def download(self, packs: Packs) -> Path:
        """Download the last of these packs, and return its file in the repo."""
        async with self.reporting_damage(packs):
            return await self.repo.download(packs[-1], self._blobs)

    async def upload(self, commit: str, file: Path, index: Path | None = None) -> Pack:
        name = f"packs/{secrets.token_hex(12)}"
        async with self.store.leases.uploading(self.lease, name):
            pack = await self._put(name, commit, file)
            if not index:
                return pack
            await self._blobs.put(stored_index(name), index)
            return pack.model_copy(update={"index": await in_thread(pack_files.checksum, index)})

    async def _add(self, packs: Packs, commit: str) -> Packs:
        if not packs:
            return (await self.upload(commit, await self.repo.pack_whole(commit)),)
        async with self.repo.scratch() as file:
            await self.repo.pack_changes(commit, packs[-1].commit, file)
            if not compaction.outweighs(await file_size(file), packs):
                return (*packs, await self.upload(commit, file))
        return await self._add(await self._local_part(compaction.base_of(packs)), commit)

    async def _sound_part(self, packs: Packs) -> Packs:
        """The packs before the first that is lost or known to be damaged."""
        # Once every pack has been checked, checking the oldest shows whether the store has since been wiped.
        asked = packs[:1] if self._checked else packs
        verdicts = await together(*map(self.is_sound, asked))
        self._checked = bool(packs) and all(verdicts)
        return packs if self._checked else packs[: len(list(takewhile(bool, verdicts)))]

    async def _local_part(self, packs: Packs) -> Packs:
        return packs[: await in_thread(self.repo.packs_here, packs)]

    async def _blame(self, packs: Packs) -> Pack | None:
        """Each pack has a report of its own, so that one session's damage condemns no pack that others share."""
        unread = packs[len(await self._local_part(packs)) :]
        # If every pack could be unpacked, then the fault is in what the session put in its own.
        culprit = (unread or packs[len(compaction.base_of(packs)) :] or packs)[0]
        self._damaged.add(culprit.blob)
        # A report goes with its blob. A blob that is gone needs none, and nothing might ever delete it.
        return culprit if await self._blobs.exists(culprit.blob) else None


def ends_in(packs: Packs, commit: str) -> bool:
    return bool(packs) and packs[-1].commit == commit


async def file_size(file: Path) -> int:
    return (await in_thread(file.stat)).st_size
