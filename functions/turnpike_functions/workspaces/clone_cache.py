"""The clone cache: a bare clone of each repository, shared by the handlers of a machine."""

import asyncio
import fcntl
import hashlib
import logging
import os
import re
import secrets
import stat
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import quote

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots.format import EMPTY_TREE
from turnpike_core.snapshots.git import GitFailed
from turnpike_functions.disk import disk_usage
from turnpike_functions.workspaces.handler_git import HandlerGit, ServerSilent, is_local

log = logging.getLogger(__name__)

BASE_SUFFIX = ".base"

_LOCK_POLL_SECONDS = 0.05
# A sandbox could write to the cache's files through a hard link, and the operator's template may hold secrets.
_FOR_SANDBOX = ("--no-hardlinks", "--template=")
# Given a depth, git asks the origin even if it has every object already, and so learns whether that is shallow.
_WHOLE_HISTORY = "--depth=2147483647"
_REFS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")


class Seed(NamedTuple):
    """History that can be had for less than the origin asks, should the origin prove to have it."""

    tips: set[str]
    write: Callable[[Path], Awaitable[bool]]
    """Put its packs in an empty git directory, and say whether that worked."""


def cache_directory(settings: Settings) -> Path:
    return settings.data_dir.expanduser().absolute() / "clones"


class CloneCache:
    def __init__(self, settings: Settings) -> None:
        self._root = cache_directory(settings)
        self._max_wait = settings.idle_seconds / 10

    async def clone(
        self, git: HandlerGit, repo: str, ref: str | None, directory: Path, seed: Seed | None = None
    ) -> tuple[str | None, str | None]:
        """Clone into an empty directory with no checkout. Returns the branch that `ref` names, and its commit."""
        async with self._locked_clone(git, repo) as bare:
            try:
                return await bare.clone(ref, directory, seed)
            except GitFailed as error:
                if isinstance(error, ServerSilent) or not await bare.is_damaged():
                    raise
            log.warning("the cached clone %s is damaged, and is fetched anew", bare.path)
            await in_thread(bare.clear)
            await in_thread(make_empty, directory)
            return await bare.clone(ref, directory)

    def invalidate(self, repo: str) -> None:
        """Make the next clone of `repo` discard the cached one. This blocks."""
        with suppress(OSError):
            (self._path(repo) / "usable").unlink()

    def trim(self, max_bytes: int) -> int:
        """Delete the least recently used clones and shared packs until the rest fit, and return their size.

        This blocks.
        """
        used = {}
        for path in (*self._root.glob("*.git"), *self._root.glob(f"*{BASE_SUFFIX}")):
            with boundary(f"measuring the cached clone {str(path)!r}"), suppress(FileNotFoundError):
                used[path] = (path.lstat().st_mtime, disk_usage(path))
        total = sum(size for _, size in used.values())
        for path, (_, size) in sorted(used.items(), key=lambda item: item[1]):
            if total <= max_bytes:
                break
            with boundary(f"deleting the cached clone {str(path)!r}"), closing(_FileLock(path)) as lock:
                if path.suffix == BASE_SUFFIX or lock.acquire():
                    total -= size  # A clone that cannot be deleted is subtracted too, or it would push out every other.
                    _discard(path)
        return total

    def _path(self, repo: str) -> Path:
        return self._root / f"{hashlib.sha256(repo.encode()).hexdigest()[:32]}.git"

    @asynccontextmanager
    async def _locked_clone(self, git: HandlerGit, repo: str) -> AsyncIterator["_BareClone"]:
        """Lock the cached clone. If it cannot be opened, or its holder has stalled, use a temporary one."""
        with closing(bare := _BareClone(git, repo, self._path(repo))):
            held = False
            with boundary(f"opening the cached clone {bare.path}"):
                held = await bare.take(self._max_wait)
            if held:
                yield bare
                return
        with closing(temporary := _BareClone(git, repo, self._root / f"{secrets.token_hex(16)}.git")):
            try:
                await temporary.take(self._max_wait)
                temporary.waited = bare.waited
                yield temporary
            finally:
                with boundary(f"deleting the clone {temporary.path}"):
                    await in_thread(temporary.delete)


class _BareClone:
    """One bare clone and its lock, for the use of one turn."""

    def __init__(self, git: HandlerGit, repo: str, path: Path) -> None:
        self.path, self.lock = path, _FileLock(path)
        self.waited = 0.0
        """How long the lock's last holder went without progress. It counts against this turn's timeout too."""
        # Given a path, git would open it here too, as a bundle or a `.git` file. Given a URL, only `upload_pack` does.
        self._git, self._repo = git, f"file://{quote(repo)}" if git.is_for_sandbox and repo.startswith("/") else repo
        self._cached = self._fetched = False

    async def take(self, max_wait: float) -> bool:
        """Wait for the lock for as long as its holder makes progress."""
        seen, since = None, time.monotonic()
        while not await in_thread(self.lock.acquire):
            if seen != self.lock.touched_at:
                seen, since = self.lock.touched_at, time.monotonic()
            self.waited = time.monotonic() - since
            if self.waited > max_wait:
                return False
            await asyncio.sleep(_LOCK_POLL_SECONDS)
        await in_thread(self._recover)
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

    async def clone(self, ref: str | None, directory: Path, seed: Seed | None = None) -> tuple[str | None, str | None]:
        await self._update(seed)
        found = await self._resolve(ref)
        self._fetched = True
        options = _FOR_SANDBOX if self._git.is_for_sandbox else ()
        await self._git.local(directory, "clone", "-q", "--no-checkout", "--origin=origin", *options, self.path, ".")
        if self._git.is_for_sandbox:
            for name in ("hooks", "info"):
                await in_thread((directory / ".git" / name).mkdir, exist_ok=True)
        return found

    async def is_damaged(self) -> bool:
        """Whether `clone` failed because this cached clone is damaged, and not because of the server or the ref."""
        if not self._cached or self._fetched:
            return self._cached
        try:
            await self._local("rev-list", "--all", "--no-walk", "--quiet")
            await self._local("symbolic-ref", "HEAD")
        except GitFailed:
            return True
        return False

    async def _update(self, seed: Seed | None) -> None:
        if self._cached:
            await self._fetch("--prune", "--", self._repo, *_REFS)
            await self._follow_default_branch()
            # gc runs apart from the fetch, since its long silences would look like a silent server.
            with suppress(GitFailed):
                await self._local("gc", "--auto", "--quiet")
        elif not (seed and await self._grow_from(seed)):
            await self._remote("clone", "--progress", "--bare", "--no-local", "--template=", "--", self._repo, ".")
        await in_thread(self._mark_used)

    async def _grow_from(self, seed: Seed) -> bool:
        """Fetch only what the seed lacks. Unless the origin's refs then reach all of it, nothing of it is kept."""
        hashes = "sha1" if all(len(tip) == len(EMPTY_TREE) for tip in seed.tips) else "sha256"
        await self._local("init", "--bare", "--template=", f"--object-format={hashes}")
        await self._local("config", "--", "remote.origin.url", self._repo)  # An `includeIf` may pick credentials by it.
        has_default = await self._follow_default_branch()  # The origin lets us in before anything is downloaded.
        try:
            if has_default and await seed.write(self.path):
                # As no ref vouches for the seed yet, the fetch checks that none of the history is missing.
                known = (f"--negotiation-tip={tip}" for tip in seed.tips)
                await self._fetch(_WHOLE_HISTORY, *known, "--", self._repo, *_REFS)
                unreached = await self._local("rev-list", "--objects", "-n1", *seed.tips, "--not", "--all")
                if not unreached and not await in_thread((self.path / "shallow").exists):
                    await self._local("pack-refs", "--all")
                    return True
        except ServerSilent:
            raise
        except GitFailed as error:
            log.warning("a shared pack could not start the cached clone %s: %s", self.path, error)
        await in_thread(self.clear)
        return False

    async def _follow_default_branch(self) -> bool:
        """Point HEAD at the origin's default branch, and say whether it has one."""
        listed = await self._remote("ls-remote", "--symref", "--", self._repo, "HEAD")
        if default := re.match(r"ref: (refs/heads/\S+)", listed):
            await self._local("symbolic-ref", "HEAD", default[1])
        return bool(default)

    async def _resolve(self, ref: str | None) -> tuple[str | None, str | None]:
        name = ref if ref and ref != "HEAD" else await self._local("symbolic-ref", "HEAD")
        branch = name.removeprefix("refs/heads/")
        if commit := await self._commit(f"refs/heads/{branch}"):
            return branch, commit
        if name != ref or (commit := await self._commit(name)):  # HEAD may have no commit yet
            return None, commit
        await self._fetch("--", self._repo, name)  # The ref is on no branch, as a pull request's head may be.
        return None, await self._local("rev-parse", "--verify", "FETCH_HEAD^{commit}")

    async def _commit(self, ref: str) -> str | None:
        with suppress(GitFailed):
            return await self._local("rev-parse", "--verify", "-q", f"{ref}^{{commit}}")
        return None

    async def _fetch(self, *arguments: str) -> None:
        await self._remote("fetch", "--progress", "--no-auto-gc", *arguments)

    async def _remote(self, verb: str, *arguments: str) -> str:
        waited, self.waited = self.waited, 0
        if is_local(self._repo):
            arguments = (f"--upload-pack={self._git.upload_pack}", *arguments)
        output = await self._git.remote(self.path, verb, *arguments, waited=waited, on_progress=self.lock.touch)
        await in_thread(self.lock.touch)
        return output

    async def _local(self, *arguments: str) -> str:
        return await self._git.local(self.path, *arguments)

    def _mark_used(self) -> None:
        (self.path / "usable").touch()
        os.utime(self.path)

    def _recover(self) -> None:
        """Clear away what an interrupted clone or fetch left."""
        # A clone that fails here holds files that git never wrote, and is cleared below.
        with suppress(OSError, RecursionError):
            if (self.path / "usable").is_file() and not self.path.is_symlink():
                for file in (*self.path.rglob("*.lock"), *self.path.glob("objects/pack/tmp_*")):
                    file.unlink()
                self._cached = True
        if not self._cached:
            self.clear()


class _FileLock:
    """A lock among a machine's handlers, which ends with its process. Its holder touches it to show progress."""

    def __init__(self, bare: Path) -> None:
        self.path = bare.with_suffix(".lock")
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


def _discard(bare: Path) -> None:
    if bare.is_dir() and not bare.is_symlink():
        remove(bare / "usable")  # This file goes first, so that a half-deleted clone is never trusted.
    remove(bare)
