"""The packs of a repository's shared base: finding them, bringing them to a new session, and offering new ones."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from turnpike_core.errors import WorkspaceLost
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots.format import Pack
from turnpike_core.snapshots.git import GitFailed
from turnpike_core.snapshots.restore import read_contents, write_files
from turnpike_functions.workspaces.base_cache import BaseCache
from turnpike_functions.workspaces.chain import HeldChain
from turnpike_functions.workspaces.clone_cache import Seed
from turnpike_functions.workspaces.git_directory import packs_of

log = logging.getLogger(__name__)

Tips = dict[str, set[Annotated[str, Field(pattern=r"^([0-9a-f]{40}|[0-9a-f]{64})$")]]]
"""For each git directory in a workspace, ids of commits and tags, which stand for all that they reach."""


class BasePack(BaseModel):
    pack: Pack
    after: str | None
    """The blob of the pack that this one is built on."""
    tips: Tips
    """What this pack adds to the history in those before it."""


class BasePacks:
    """One new session's dealings with the register, the blob store and this machine's cache."""

    def __init__(self, chain: HeldChain, cache: BaseCache) -> None:
        self.chain = chain
        self.borrowed: list[BasePack] = []
        self._cache, self._repo, self._bases = cache, chain.repo, chain.store.bases
        self._files: dict[Pack, Path] = {}

    async def offered(self, origin: str) -> list[BasePack]:
        """The most recently used comes first."""
        offered = []
        for about in await self._bases.offered(origin):
            with suppress(ValidationError):
                offered.append(BasePack.model_validate_json(about))
        return offered

    @asynccontextmanager
    async def seeding(self, origin: str) -> AsyncIterator[Seed | None]:
        """The base's first pack, as a start for a cached clone. What the block reads and does not borrow is deleted."""
        first = None
        with boundary("looking for a shared base"):
            first = next((base for base in await self.offered(origin) if not base.after and ".git" in base.tips), None)
        try:
            yield Seed(first.tips[".git"], partial(self._write_history, origin, first.pack)) if first else None
        finally:
            await self._drop_unborrowed()

    async def borrow(self, origin: str, chosen: list[BasePack]) -> None:
        """Take as many of the packs as are whole, so that no session is built on bytes that were never read."""
        if not chosen or chosen[0].pack not in self._files:
            await self._drop_unborrowed()
        for base in chosen:
            if not (file := await self._bring(origin, base.pack)):
                break
            self.borrowed.append(base)
            await in_thread(self._cache.keep, base.pack, file)

    async def offer(self, origin: str, commit: str, tips: Tips, file: Path, index: Path | None = None) -> None:
        """Upload a pack, and add it to the chain's base. One that has an `index` is cached too."""
        base = self.chain.base
        pack = (await self.chain.upload(commit, file, index)).model_copy(update={"shared": True})
        self.chain.base = (*base, pack)
        if index:
            await in_thread(self._cache.keep, pack, file)
        offer = BasePack(pack=pack, after=base[-1].blob if base else None, tips=tips)
        await self._bases.offer(self.chain.lease, origin, pack.blob, offer.model_dump_json())

    async def _write_history(self, origin: str, pack: Pack, git_directory: Path) -> bool:
        with boundary("starting a clone from a shared pack"):
            await in_thread(self._repo.prepare)
            if await self._bring(origin, pack):
                stored = (await read_contents(self._repo, pack.commit)).git_files
                return bool(await write_files(self._repo, packs_of(".git", stored), git_directory))
        return False

    async def _bring(self, origin: str, pack: Pack) -> Path | None:
        """Pin the pack that follows the borrowed ones, and return its file in the repo. None if it is of no use."""
        if pack not in self._files and await self._bases.borrow(self.chain.lease, origin, pack.blob):
            if file := await self._read_if_whole(pack):
                self._files[pack] = file
            else:
                log.warning('the shared pack "%s" is lost or damaged, and is offered no longer', pack.blob)
                await self._bases.withdraw(origin, pack.blob)
        return self._files.get(pack)

    async def _read_if_whole(self, pack: Pack) -> Path | None:
        with suppress(WorkspaceLost, GitFailed):
            if await self.chain.is_sound(pack):
                cached = await in_thread(self._cache.lend, pack, self._repo)
                return cached or await self.chain.download((*(base.pack for base in self.borrowed), pack))
        return None

    async def _drop_unborrowed(self) -> None:
        if self._files and not self.borrowed:
            self._files.clear()
            await in_thread(remove, self._repo.path)
            await in_thread(self._repo.prepare)
