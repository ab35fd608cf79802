"""The clone cache: a bare copy of each repository, from which workspaces start."""

import asyncio
import fcntl
import hashlib
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.contract.turns import TurnWarning
from turnpike_core.errors import WorkspaceFailed
from turnpike_core.settings import Settings
from turnpike_core.snapshots.git import GitFailed, run_git
from turnpike_core.snapshots.listing import remove
from turnpike_core.snapshots.vault import Vault
from turnpike_core.threads import in_thread
from turnpike_functions.guard import Watch

_OVERRIDES = {
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "gc.autoDetach": "false",  # nothing may outlive the lock
    "maintenance.autoDetach": "false",
    "fetch.unpackLimit": "1",  # packs can be lent to a vault
    "http.lowSpeedLimit": "1",  # a server that falls silent fails the turn
    "http.lowSpeedTime": "120",
}
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_LOCK_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Checkout:
    commit: str | None
    """None if the repository has no commit yet."""
    warnings: tuple[TurnWarning, ...] = ()


class Clones:
    def __init__(self, settings: Settings) -> None:
        self._root = settings.data_dir.expanduser().absolute() / "clones"
        self._transports = settings.repo_transports

    async def check_out(self, repo: str, ref: str | None, directory: Path, watch: Watch) -> Checkout:
        """Clone into an empty directory."""
        cache = self._root / f"{hashlib.sha256(repo.encode()).hexdigest()[:32]}.git"
        self._root.mkdir(parents=True, exist_ok=True)
        try:
            while True:
                with _lock(cache) as held:
                    if held:
                        branch, commit = await self._fetch(cache, repo, ref)
                        await self._git(directory, "clone", "-q", "--no-checkout", "--origin=origin", cache, ".")
                        break
                await asyncio.sleep(_LOCK_POLL_SECONDS)
            await self._git(directory, "remote", "set-url", "--", "origin", repo)
            if commit and branch:
                await self._git(directory, "checkout", "-qf", "--track", "-B", branch, f"refs/remotes/origin/{branch}")
            elif commit:
                await self._git(directory, "checkout", "-qf", "--detach", commit)
        except GitFailed as error:
            raise WorkspaceFailed(
                f'workspace.repo "{repo}" could not be cloned; check it, workspace.ref, and the handler\'s git '
                f"credentials. {error}"
            ) from error
        return Checkout(commit)

    def trim(self, max_bytes: int) -> int:
        used = {}
        for cache in self._root.glob("*.git"):
            with suppress(FileNotFoundError):
                used[cache] = (cache.stat().st_mtime, disk_usage(cache))
        total = sum(size for _, size in used.values())
        for cache, (_, size) in sorted(used.items(), key=lambda item: item[1]):
            if total <= max_bytes:
                break
            with _lock(cache) as held:
                if held:
                    (cache / "usable").unlink(missing_ok=True)
                    remove(cache)
                    total -= size
        return total

    async def _fetch(self, cache: Path, repo: str, ref: str | None) -> tuple[str | None, str | None]:
        """Bring the cache up to date, and return the branch that `ref` names, if any, and its commit."""
        await in_thread(_tidy, cache)
        if not (cache / "usable").exists():
            await self._git(cache, "clone", "-q", "--bare", "--no-local", "--template=", "--", repo, ".")
        else:
            refs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
            await self._git(cache, "fetch", "-q", "--prune", "--", repo, *refs)
            listed = await self._git(cache, "ls-remote", "--symref", "--", repo, "HEAD")
            if default := re.match(r"ref: (refs/heads/\S+)", listed):
                await self._git(cache, "symbolic-ref", "HEAD", default[1])
        (cache / "usable").touch()
        os.utime(cache)

        if ref in (None, "HEAD"):
            ref, optional = await self._git(cache, "symbolic-ref", "HEAD"), True
        else:
            optional = False
        assert ref is not None
        branch = ref.removeprefix("refs/heads/")
        if commit := await self._commit(cache, f"refs/heads/{branch}"):
            return branch, commit
        if optional or (commit := await self._commit(cache, ref)):
            return None, commit
        await self._git(cache, "fetch", "-q", "--", repo, ref)  # on no branch, as a pull request's head may be
        return None, await self._git(cache, "rev-parse", "--verify", "FETCH_HEAD^{commit}")

    async def _commit(self, cache: Path, ref: str) -> str | None:
        try:
            return await self._git(cache, "rev-parse", "--verify", "-q", f"{ref}^{{commit}}")
        except GitFailed:
            return None

    async def _git(self, directory: Path, *arguments: str | Path) -> str:
        """Git with the handler's own configuration and credentials, which never prompts and runs no hook."""
        env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
        first = int(env.get("GIT_CONFIG_COUNT") or 0)
        overrides = _OVERRIDES | ({"safe.bareRepository": "all"} if directory.parent == self._root else {})
        for number, (key, value) in enumerate(overrides.items(), first):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        env |= {
            "GIT_CONFIG_COUNT": str(first + len(overrides)),
            "GIT_TERMINAL_PROMPT": "0",
            "GCM_INTERACTIVE": "never",
            "GIT_ALLOW_PROTOCOL": ":".join(("file", *self._transports)),
            "GIT_CEILING_DIRECTORIES": str(directory.parent),
        }
        return os.fsdecode(await run_git(*arguments, cwd=directory, env=env)).strip()


@contextmanager
def _lock(cache: Path) -> Iterator[bool]:
    """Try for a clone's lock, which holds among the handlers of a machine and ends with its process."""
    with cache.with_suffix(".lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            held = False
        else:
            held = True
        yield held


def _tidy(cache: Path) -> None:
    """Clear away what an interrupted clone or fetch left."""
    if not (cache / "usable").exists():
        remove(cache)
        cache.mkdir()
    for file in (*cache.rglob("*.lock"), *cache.glob("objects/pack/tmp_*")):
        file.unlink()


def lend_packs(vault: Vault) -> None:
    """Link a fresh clone's packs into its vault, which then need not compress each file again."""
    vault.prepare()
    repository = vault.work_tree / ".git"
    if b"objectformat" not in (repository / "config").read_bytes():  # a vault's hashes are SHA-1
        for pattern in ("*.pack", "*.idx"):
            for file in (repository / "objects" / "pack").glob(pattern):
                with suppress(OSError):  # a file system without hard links is only slower
                    (vault.packs / file.name).hardlink_to(file)


def disk_usage(*paths: Path) -> int:
    """The bytes that these take on disk, each hard-linked file once."""
    sizes, pending = {}, [str(path) for path in paths]
    while pending:
        with suppress(OSError):  # files come and go meanwhile
            status = os.lstat(path := pending.pop())
            sizes[status.st_ino] = status.st_blocks * 512
            if stat.S_ISDIR(status.st_mode):
                with os.scandir(path) as entries:
                    pending += (entry.path for entry in entries)
    return sum(sizes.values())
