"""Building a new session's packs on those of earlier sessions from the same repository.

A snapshot stores a clone's git packs as plain files, and no two clones' packs have the same bytes. So the clone, which
is made as ever, exchanges its packs for those in a *shared base*, and packs anew only the history that the base lacks.
The base is a chain of packs that were made from fresh clones. A session takes one only if its own clone reaches all the
history in it, so it gets nothing that the origin has withheld from its handler, or has since dropped.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path

from turnpike_core.errors import BlobsUnavailable, WorkspaceLost
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots import repositories
from turnpike_core.snapshots.compaction import heavy_ends, size_of
from turnpike_core.snapshots.format import EMPTY_TREE, FILE, TREE, SnapshotManifest
from turnpike_core.snapshots.repositories import TreeEntry
from turnpike_core.snapshots.restore import read_contents
from turnpike_functions.workspaces.base_packs import BasePack, BasePacks, Tips
from turnpike_functions.workspaces.chain import file_size
from turnpike_functions.workspaces.clone_cache import Seed
from turnpike_functions.workspaces.clones import Checkout, copy_packs
from turnpike_functions.workspaces.git_directory import GitDirectory, HistoryIncomplete
from turnpike_functions.workspaces.size_limit import file_bytes

log = logging.getLogger(__name__)

_MIN_CLONE_BYTES = 256_000
_MIN_PACK_BYTES = 32_000
_SHARE_OF_BASE = 200  # Less than this share of the base is not worth a pack that every later session must download.
_MAX_BASE_PACKS = 8
_MAX_TIPS = 5000  # Each is stored in Redis.


@dataclass
class _Stage:
    """A part of the clone that may become a shared pack."""

    tips: Tips
    has_checkout: bool = False
    tree: str | None = None
    """Files that are likely to be in other sessions' checkouts, for a stage that lacks this one's."""
    git_packs: list[str] = field(default_factory=list)


async def clone_and_share(
    packs: BasePacks,
    url: str,
    check_out: Callable[[Seed | None], Awaitable[Checkout]],
    capture: Callable[[str | None], Awaitable[str]],
) -> None:
    """Clone, and give the chain its base. `capture` takes the clone's first snapshot, and returns its commit.

    Sharing only saves storage and time, so a step of it that fails is logged and fails no turn.
    """
    async with packs.seeding(url) as seed:
        sharing = _Sharing(packs, url, checkout := await check_out(seed))
        with boundary("building a clone on shared packs"):
            await sharing.rebuild_clone()
    if not packs.chain.base:  # A base has the files already, and the copies would only cause a repack.
        await in_thread(copy_packs, packs.chain.repo)
    commit = await capture(checkout.commit)
    with boundary("sharing a clone's packs"):
        await sharing.offer_stages(commit)


class _Sharing:
    """The sharing of one fresh clone."""

    def __init__(self, packs: BasePacks, url: str, checkout: Checkout) -> None:
        self._packs, self._chain, self._repo, self._checkout = packs, packs.chain, packs.chain.repo, checkout
        # A handler that could not fetch LFS files or submodules shares nothing with one that could.
        self._origin = " ".join([url, *sorted({warning.code for warning in checkout.warnings})])
        self._directories: dict[str, GitDirectory] = {}
        self._borrowed = packs.borrowed
        self._git_files: dict[str, TreeEntry] = {}
        self._stages: list[_Stage] = []

    async def rebuild_clone(self) -> None:
        root, checkout = self._repo.work_tree, self._checkout
        if not checkout.commit or (size := await in_thread(file_bytes, root)) < _MIN_CLONE_BYTES:
            return
        directories = await in_thread(lambda: [GitDirectory(checkout.git, root, at) for at in checkout.repositories])
        if any(directory.is_shallow for directory in directories):  # Its tips do not say how much history it has.
            return
        for directory in directories:
            await directory.read_refs()
            self._directories[directory.name] = directory
        await in_thread(self._repo.prepare)
        try:
            await self._packs.borrow(self._origin, await self._choose(max_bytes=2 * size))
        except BlobsUnavailable as error:  # S3 may also answer so for a missing blob, which a new base then replaces.
            log.warning("a shared pack could not be fetched: %s", error)
        try:
            await self._exchange_packs()
        except (HistoryIncomplete, WorkspaceLost):
            for base in self._borrowed:
                await self._chain.store.bases.withdraw(self._origin, base.pack.blob)
            raise
        finally:
            for directory in directories:
                await in_thread(directory.clean_up)

    async def _choose(self, max_bytes: int) -> list[BasePack]:
        """The chain of offered packs to build on. Where it branches, the most recently used wins."""
        offered, chosen = await self._packs.offered(self._origin), list[BasePack]()
        for _ in range(_MAX_BASE_PACKS):
            after = chosen[-1].pack.blob if chosen else None
            for base in (base for base in offered if base.after == after and base.pack.size <= max_bytes):
                if await self._reaches(base.tips):
                    chosen.append(base)
                    max_bytes -= base.pack.size
                    break
            else:
                return chosen
        # The chain is full, so this session offers a pack in place of the later ones.
        return chosen[: heavy_ends(tuple(base.pack for base in chosen), _MAX_BASE_PACKS)[-1]]

    async def _reaches(self, tips: Tips) -> bool:
        for name, wanted in tips.items():
            if name not in self._directories or not await self._directories[name].reaches(wanted):
                return False
        return True

    async def _exchange_packs(self) -> None:
        """Give each repository the borrowed git packs, one for each stage, and one for whatever is left."""
        stages, known = await self._plan(), dict[str, TreeEntry]()
        if self._borrowed:
            self._git_files = (await read_contents(self._repo, self._borrowed[-1].pack.commit)).git_files
        for name, directory in self._directories.items():
            known |= await directory.gather_stored(self._repo, self._git_files)
            packed = borrowed = {tip for base in self._borrowed for tip in base.tips.get(name, ())}
            for stage in stages:
                if tips := stage.tips.pop(name, set()) - packed:
                    stage.git_packs += await directory.gather(tips, packed)
                    stage.tips[name], packed = tips, packed | tips
            await directory.gather({directory.head, *directory.refs}, packed)
            await directory.exchange(verify=bool(borrowed))
        await in_thread(repositories.save_known, self._repo, known)  # The capture need not read these packs again.
        self._chain.base, self._stages = tuple(base.pack for base in self._borrowed), stages

    async def _plan(self) -> list[_Stage]:
        """The stages, beginning with what most later clones will reach. A pack is useless without those before it."""
        name, main = next(iter(self._directories.items()))
        trunk = await main.default_branch()
        checkout = _Stage({name: {each.head} for name, each in self._directories.items()}, has_checkout=True)
        refs: Tips = {name: each.refs for name, each in self._directories.items()}
        branches = [_Stage(refs)] if sum(map(len, refs.values())) <= _MAX_TIPS else []
        if await main.reaches({main.head}, {trunk}):
            checkout.tips[name] = {trunk}
            return [checkout, *branches]
        # The snapshot repo can read the trunk's files only from linked packs, and only if they have its own hashes.
        tree = await main.tree_of(trunk) if not self._borrowed and len(trunk) == len(EMPTY_TREE) else None
        return [_Stage({name: {trunk}}, tree=tree), *branches, checkout]

    async def offer_stages(self, captured: str) -> None:
        """Upload and offer each stage that is large enough. A smaller one goes with the next, or with the snapshot."""
        if not self._stages:
            return
        stored = (await read_contents(self._repo, captured)).git_files
        files = await self._tree(self._chain.base[-1].commit, "files") if self._chain.base else EMPTY_TREE
        tips: Tips = {}
        first: Path | None = None
        for stage in self._stages:
            paths = stage.git_packs
            if stage.has_checkout:  # The rest of a `.git` tells of the handler and the time, and is small.
                files = await self._tree(captured, "files")
                paths = paths + [f"{name}/index" for name in self._directories]
            files = stage.tree or files
            self._git_files |= {path: stored[path] for path in paths if path in stored}
            for name, added in stage.tips.items():
                tips[name] = tips.get(name, set()) | added
            if not paths:
                continue
            commit = await self._commit(files)
            if not self._chain.base:
                first = await self._offer_first(commit, tips)
                tips = {} if first else tips
            elif await self._offer_further(commit, tips):
                tips = {}
        if first:  # The repo has all of that pack twice over, and a plain repack would write it once more.
            await self._repo.pack_whole(captured, *(pack.commit for pack in self._chain.base), beside=[first])

    async def _commit(self, files: str) -> str:
        """A commit that has the shape of a snapshot. It includes the one before, so no later pack repeats that."""
        repo, base = self._repo, self._chain.base
        root = {"files": (TREE, files), "start": (TREE, files)}
        if base:
            root["before"] = (TREE, await self._tree(base[-1].commit))

        def write() -> str:
            root["git"] = (TREE, repositories.flat_tree(repo, self._git_files))
            root["manifest"] = (FILE, repo.write_object("blob", SnapshotManifest().encode()))
            return repo.write_commit(repo.write_tree(root))

        return await in_thread(write)

    async def _offer_first(self, commit: str, tips: Tips) -> Path | None:
        """Returns the pack's file in the repo, if it was large enough."""
        # Git would spend most of its time on compressing the git packs again, unless it finds them packed.
        git_packs = [entry.oid for path, entry in self._git_files.items() if path.endswith(".pack")]
        await self._repo.pack(git_packs, "--compression=0", "--window=0")
        if await file_size(file := await self._repo.pack([commit], "--revs")) < _MIN_PACK_BYTES:
            return None
        await self._packs.offer(self._origin, commit, tips, file, file.with_suffix(".idx"))
        return file

    async def _offer_further(self, commit: str, tips: Tips) -> bool:
        base = self._chain.base
        async with self._repo.scratch() as file:
            await self._repo.pack_changes(commit, base[-1].commit, file)
            if await file_size(file) < max(_MIN_PACK_BYTES, size_of(base) / _SHARE_OF_BASE):
                return False
            await self._packs.offer(self._origin, commit, tips, file)
        return True

    async def _tree(self, commit: str, path: str = "") -> str:
        return (await self._repo.git("rev-parse", "--verify", f"{commit}:{path}")).decode().strip()
