"""Starting a workspace from a repository, with its submodules and its LFS files."""

import re
import shutil
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import TurnWarning
from turnpike_core.contract.workspace import WorkspaceSource, check_source
from turnpike_core.errors import InvalidRequest, WorkspaceFailed
from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots.git import GitFailed, printable_path
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.snapshots.repositories import object_format
from turnpike_functions.guard import ProcessTree
from turnpike_functions.workspaces.clone_cache import CloneCache, Seed, make_empty
from turnpike_functions.workspaces.handler_git import HandlerGit, ServerSilent, is_local
from turnpike_functions.workspaces.lfs import delete_logs, fetch_lfs
from turnpike_functions.workspaces.size_limit import file_bytes
from turnpike_functions.workspaces.submodules import Submodule, submodules_of

__all__ = ["Checkout", "Clones", "copy_packs"]

_MAX_SUBMODULES = 1000  # A few small repositories that name each other can multiply without end.
_SERVER = re.compile(r"[^/]*//[^/]*|[^/:]*:|")


@dataclass(frozen=True)
class Checkout:
    commit: str | None
    """None if the repository has no commit yet."""
    warnings: tuple[TurnWarning, ...]
    repositories: tuple[Path, ...]
    """The workspace, and then each submodule that was filled."""
    git: HandlerGit


class Clones:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cache = CloneCache(settings)

    async def check_out(
        self,
        repo: str,
        ref: str | None,
        directory: Path,
        tree: ProcessTree,
        wrapper: Sequence[str] = (),
        seed: Seed | None = None,
    ) -> Checkout:
        """Clone into an empty directory, which no sandbox has seen. `wrapper` is the host's."""
        git = HandlerGit(self._settings, tree, wrapper)
        cloning = _Cloning(self._settings, self._cache, git, directory)
        try:
            commit = await cloning.clone(repo, ref, directory, seed)
            await cloning.fill_submodules()
            await cloning.fetch_lfs()
        except GitFailed as error:
            access = "that it lies in sandbox_mounts" if wrapper and is_local(repo) else "the handler's git credentials"
            raise WorkspaceFailed(
                f'workspace.repo "{repo}" could not be cloned; check it, workspace.ref, and {access}. {error}'
            ) from error
        return Checkout(commit, tuple(cloning.warnings), tuple(cloning.repositories), git)

    def trim(self, max_bytes: int) -> int:
        return self._cache.trim(max_bytes)


class _Cloning:
    """The cloning of one workspace. Its main repository is required; a missing submodule or LFS file is a warning."""

    def __init__(self, settings: Settings, cache: CloneCache, git: HandlerGit, workspace: Path) -> None:
        self.warnings: list[TurnWarning] = []
        self._settings, self._cache, self._git, self._workspace = settings, cache, git, workspace
        self.repositories = [workspace]
        self._silent_servers: set[str] = set()
        self._room = 0

    async def clone(self, repo: str, ref: str | None, directory: Path, seed: Seed | None = None) -> str | None:
        git = self._git
        branch, commit = await self._cache.clone(git, repo, ref, directory, seed)
        await git.local(directory, "remote", "set-url", "--", "origin", repo)
        try:
            if commit and branch:
                await git.local(directory, "checkout", "-qf", "--track", "-B", branch, f"refs/remotes/origin/{branch}")
            elif commit:
                await git.local(directory, "checkout", "-qf", "--detach", commit)
        except GitFailed:
            # Only a checkout reads the cached files' contents, so the cache may be what is damaged.
            await in_thread(self._cache.invalidate, repo)
            raise
        return commit

    async def fill_submodules(self) -> None:
        if not (pending := deque(await submodules_of(self._git, self._workspace))):
            return
        self._room = self._settings.max_workspace_bytes - await in_thread(file_bytes, self._workspace)
        for _ in range(_MAX_SUBMODULES):
            submodule = pending.popleft()
            try:
                if await self._fill(submodule):
                    self.repositories.append(submodule.directory)
                    pending += await submodules_of(self._git, submodule.directory)
            except InvalidRequest as error:
                self._left_empty(submodule, f"its URL must meet the rules for workspace.repo ({error})")
            except GitFailed as error:
                self._left_empty(submodule, str(error))
            if not pending:
                return
        self._left_empty(pending[0], f"only the first {_MAX_SUBMODULES} are filled; fetch the rest in workspace.setup")

    async def fetch_lfs(self) -> None:
        for directory in self.repositories:
            self.warnings += await fetch_lfs(self._git, self._settings, self._workspace, directory)
        if self._git.is_for_sandbox:
            await in_thread(delete_logs, self._workspace, self.repositories)

    async def _fill(self, submodule: Submodule) -> bool:
        """Clone a submodule. Returns False if the repository asks for it to be left empty."""
        if (url := await submodule.register(self._git)) is None:
            return False
        await in_thread(check_source, WorkspaceSource(repo=url), self._settings)
        if (server := _SERVER.findall(url)[0]) in self._silent_servers:
            raise ServerSilent("its server was silent for another submodule")
        try:
            await self.clone(url, submodule.commit, submodule.directory)
            if (size := await in_thread(file_bytes, submodule.directory)) > self._room:
                raise GitFailed("with it the workspace would be too large; raise TURNPIKE_MAX_WORKSPACE_BYTES")
            await submodule.absorb(self._git)
        except GitFailed as error:
            if isinstance(error, ServerSilent):
                self._silent_servers.add(server)
            await in_thread(make_empty, submodule.directory)
            raise
        self._room -= size
        return True

    def _left_empty(self, submodule: Submodule, why: str) -> None:
        path = printable_path(str(submodule.directory.relative_to(self._workspace)))
        self.warnings.append(TurnWarning(code="submodule_not_fetched", message=f'submodule "{path}" is empty: {why}'))


def copy_packs(snapshot_repo: SnapshotRepo) -> None:
    """Copy a fresh clone's packs into its snapshot repo, which then need not compress each file again.

    Git touches a pack in which it finds an object, so with a link the clone's packs would look changed.
    """
    snapshot_repo.prepare()
    repository = snapshot_repo.work_tree / ".git"
    if object_format(repository) == "sha1":  # A snapshot repo reads no other packs.
        for pattern in ("*.pack", "*.idx"):
            for file in (repository / "objects" / "pack").glob(pattern):
                with suppress(OSError):  # Without them, the first capture is only slower.
                    draft = shutil.copyfile(file, snapshot_repo.path / "tmp" / file.name)
                    draft.replace(snapshot_repo.packs / file.name)
