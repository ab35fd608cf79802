"""The clone cache: a bare copy of each repository, shared by the handlers of a machine."""

import asyncio
import fcntl
import hashlib
import logging
import os
import re
import secrets
import stat
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import IO

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots.git import GitFailed
from turnpike_functions.disk import disk_usage
from turnpike_functions.workspaces.own_git import OwnGit, ServerSilent

log = logging.getLogger(__name__)

_LOCK_POLL_SECONDS = 0.05


class CloneCache:
    def __init__(self, settings: Settings) -> None:
        self._root = settings.data_dir.expanduser().absolute() / "clones"
        self._patience = settings.idle_seconds / 10

    async def clone(self, git: OwnGit, repo: str, ref: str | None, directory: Path) -> tuple[str | None, str | None]:
        """Clone into an empty directory with no checkout. Returns the branch that `ref` names, and its commit."""
        async with self._holding(git, repo) as copy:
            try:
                return await copy.clone(ref, directory)
            except GitFailed as error:
                if isinstance(error, ServerSilent) or not await copy.is_damaged():
                    raise
            log.warning("the cached clone %s is damaged, and is fetched anew", copy.path)
            await in_thread(copy.clear)
            await in_thread(make_empty, directory)
            return await copy.clone(ref, directory)

    def distrust(self, repo: str) -> None:
        """Have the next clone start afresh. This blocks."""
        with suppress(OSError):
            (self._path(repo) / "usable").unlink()

    def trim(self, max_bytes: int) -> int:
        """Delete the least recently used until the rest fit, and return their size. This blocks."""
        used = {}
        for path in self._root.glob("*.git"):
            with boundary(f"measuring the cached clone {str(path)!r}"), suppress(FileNotFoundError):
                used[path] = (path.lstat().st_mtime, disk_usage(path))
        total = sum(size for _, size in used.values())
        for path, (_, size) in sorted(used.items(), key=lambda item: item[1]):
            if total <= max_bytes:
                break
            with boundary(f"deleting the cached clone {str(path)!r}"), closing(_Lock(path)) as lock:
                if lock.acquire():
                    total -= size  # also if it stays, or it would push every other out
                    _discard(path)
        return total

    def _path(self, repo: str) -> Path:
        return self._root / f"{hashlib.sha256(repo.encode()).hexdigest()[:32]}.git"

    @asynccontextmanager
    async def _holding(self, git: OwnGit, repo: str) -> AsyncIterator["_Copy"]:
        """The cached copy; or one for this turn alone, if that is junk or its holder is getting nowhere."""
        with closing(copy := _Copy(git, repo, self._path(repo))):
            held = False
            with boundary(f"opening the cached clone {copy.path}"):
                held = await copy.take(self._patience)
            if held:
                yield copy
                return
        with closing(own := _Copy(git, repo, self._root / f"{secrets.token_hex(16)}.git")):
            try:
                await own.take(self._patience)
                own.waited = copy.waited
                yield own
            finally:
                with boundary(f"deleting the clone {own.path}"):
                    await in_thread(own.delete)


class _Copy:
    """One bare repository, while a turn has it."""

    def __init__(self, git: OwnGit, repo: str, path: Path) -> None:
        self.path, self.lock = path, _Lock(path)
        self.waited = 0.0
        """How long the server had been silent for the lock's holder, which counts against the next command too."""
        self._git, self._repo = git, repo
        self._cached = self._fetched = False

    async def take(self, patience: float) -> bool:
        """Wait for the lock for as long as its holder makes progress."""
        seen, since = None, time.monotonic()
        while not await in_thread(self.lock.acquire):
            if seen != self.lock.touched_at:
                seen, since = self.lock.touched_at, time.monotonic()
            self.waited = time.monotonic() - since
            if self.waited > patience:
                return False
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        await in_thread(self._tidy)
        return True

    def close(self) -> None:
        self.lock.close()

    def clear(self) -> None:
        _discard(self.path)
        self.path.mkdir()
        self._cached = False

    def delete(self) -> None:
        _discard(self.path)
        self.lock.path.unlink(missing_ok=True)

    async def clone(self, ref: str | None, directory: Path) -> tuple[str | None, str | None]:
        await self._update()
        found = await self._resolve(ref)
        self._fetched = True
        await self._git.local(directory, "clone", "-q", "--no-checkout", "--origin=origin", self.path, ".")
        return found

    async def is_damaged(self) -> bool:
        """Whether a failure of `clone` was this copy's fault, and not the server's or the ref's."""
        if not self._cached or self._fetched:
            return self._cached
        try:
            await self._local("rev-list", "--all", "--no-walk", "--quiet")
            await self._local("symbolic-ref", "HEAD")
        except GitFailed:
            return True
        return False

    async def _update(self) -> None:
        if self._cached:
            await self._fetch("--prune", "--", self._repo, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            listed = await self._remote("ls-remote", "--symref", "--", self._repo, "HEAD")
            if default := re.match(r"ref: (refs/heads/\S+)", listed):
                await self._local("symbolic-ref", "HEAD", default[1])
            with suppress(GitFailed):  # apart from the fetch, since it may be silent for long
                await self._local("gc", "--auto", "--quiet")
        else:
            await self._remote("clone", "--progress", "--bare", "--no-local", "--template=", "--", self._repo, ".")
        await in_thread(self._mark_used)

    async def _resolve(self, ref: str | None) -> tuple[str | None, str | None]:
        name = ref if ref and ref != "HEAD" else await self._local("symbolic-ref", "HEAD")
        branch = name.removeprefix("refs/heads/")
        if commit := await self._commit(f"refs/heads/{branch}"):
            return branch, commit
        if name != ref or (commit := await self._commit(name)):  # HEAD may have no commit yet
            return None, commit
        await self._fetch("--", self._repo, name)  # on no branch, as a pull request's head may be
        return None, await self._local("rev-parse", "--verify", "FETCH_HEAD^{commit}")

    async def _commit(self, ref: str) -> str | None:
        with suppress(GitFailed):
            return await self._local("rev-parse", "--verify", "-q", f"{ref}^{{commit}}")
        return None

    async def _fetch(self, *arguments: str) -> None:
        await self._remote("fetch", "--progress", "--no-auto-gc", *arguments)

    async def _remote(self, *arguments: str) -> str:
        waited, self.waited = self.waited, 0
        output = await self._git.remote(self.path, *arguments, waited=waited, on_progress=self.lock.touch)
        await in_thread(self.lock.touch)
        return output

    async def _local(self, *arguments: str) -> str:
        return await self._git.local(self.path, *arguments)

    def _mark_used(self) -> None:
        (self.path / "usable").touch()
        os.utime(self.path)

    def _tidy(self) -> None:
        """Clear away what an interrupted clone or fetch left."""
        with suppress(OSError, RecursionError):  # then it holds what git never put there
            if (self.path / "usable").is_file() and not self.path.is_symlink():
                for file in (*self.path.rglob("*.lock"), *self.path.glob("objects/pack/tmp_*")):
                    file.unlink()
                self._cached = True
        if not self._cached:
            self.clear()


class _Lock:
    """It holds among the handlers of a machine and ends with its process. Its holder touches it to show progress."""

    def __init__(self, copy: Path) -> None:
        self.path = copy.with_suffix(".lock")
        self.touched_at = 0
        self._file: IO[str] | None = None

    def acquire(self) -> bool:
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(self.path) and not stat.S_ISREG(self.path.lstat().st_mode):
                remove(self.path)
            self._file = self.path.open("a")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.touched_at = os.fstat(self._file.fileno()).st_mtime_ns
            return False
        return True

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self.path)

    def close(self) -> None:
        if self._file:
            self._file.close()


def make_empty(directory: Path) -> None:
    for child in directory.iterdir():
        remove(child)


def _discard(copy: Path) -> None:
    if copy.is_dir() and not copy.is_symlink():
        remove(copy / "usable")  # first, so that half a copy is never trusted
    remove(copy)
