"""Git with the handler's configuration and credentials. It never prompts, runs no hook, and times out on silence."""

import os
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from turnpike_core.config.settings import Settings
from turnpike_core.runtime.children import BlockingChild, read_tails
from turnpike_core.snapshots.git import GitFailed, run_git
from turnpike_functions.guard import ProcessTree

_OVERRIDES = {
    "checkout.workers": "4",  # With 0, git would start one for each core of the host, whatever a container's limit.
    "core.hooksPath": os.devnull,
    "core.fsmonitor": "false",
    "gc.autoDetach": "false",  # No git may outlive the lock on the cached clone.
    "maintenance.autoDetach": "false",
    "fetch.unpackLimit": "1",  # Packs, unlike loose objects, are copied into the snapshot repo.
    "http.lowSpeedLimit": "1",  # Over HTTP, git itself gives up on a silent server.
    "http.lowSpeedTime": "120",
    "submodule.recurse": "false",  # A submodule's URL must be checked before it is used.
}
_VARIABLES = {
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "GIT_LFS_SKIP_SMUDGE": "1",  # The LFS server's URL must be checked before it is used.
    "GIT_LFS_FORCE_PROGRESS": "1",
}
# As a checkout's filter, git-lfs connects to the ssh server in `.lfsconfig` even when it is to fetch nothing.
_OFFLINE = {"GIT_SSH_COMMAND": "false"}
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")
_CHECKS_PER_TIMEOUT = 40  # The timeout is `idle_seconds`.


class ServerSilent(GitFailed):
    pass


def is_local(repo: str) -> bool:
    return repo.startswith(("/", "file://"))


class HandlerGit:
    """Runs git in a `ProcessTree`.

    Git does not get the tree's tag, so that an ssh master connection, which may serve other turns, outlives the tree.
    """

    def __init__(self, settings: Settings, tree: ProcessTree, wrapper: Sequence[str] = ()) -> None:
        """`wrapper` is the host's, for reading local repositories."""
        self._settings, self._tree, self._wrapper = settings, tree, wrapper
        self.is_for_sandbox = settings.isolation == "sandbox"

    @property
    def upload_pack(self) -> str:
        """The command that serves a local repository, which `repo_paths` allows even if another user owns it.

        Git hands no setting down to this command, which only reads, and runs none of the repository's hooks or filters.
        But a repository can name others to read from, so for a sandbox the command sees no more than a sandbox does.
        """
        command = shlex.join([*self._wrapper, "git", "-c", "safe.directory=*", "upload-pack"])
        return f'env -i PATH="$PATH" GIT_PROTOCOL="$GIT_PROTOCOL" {command}' if self._wrapper else command

    async def local(self, directory: Path, *arguments: str | Path, stdin: bytes = b"") -> str:
        return await self._run(directory, arguments, lambda child: child.communicate(stdin or None), _OFFLINE, stdin)

    async def remote(
        self, directory: Path, *arguments: str | Path, waited: float = 0, on_progress: Callable[[], None] = lambda: None
    ) -> str:
        """Raises `ServerSilent` after `idle_seconds` without progress, of which `waited` have passed already."""
        monitor = _ProgressMonitor(self._settings.idle_seconds, waited, self._tree, on_progress)
        return await self._run(directory, arguments, monitor.follow, {})

    async def _run(
        self,
        directory: Path,
        arguments: tuple[str | Path, ...],
        follow: Callable[[BlockingChild], tuple[bytes, bytes]],
        variables: dict[str, str],
        stdin: bytes = b"",
    ) -> str:
        def adopt_and_follow(child: BlockingChild) -> tuple[bytes, bytes]:
            self._tree.adopt_from_thread(child.pid)
            return follow(child)

        env = self._environment(directory) | variables
        output = await run_git(*arguments, cwd=directory, env=env, stdin=stdin, follow=adopt_and_follow)
        return os.fsdecode(output).removesuffix("\n")

    def _environment(self, directory: Path) -> dict[str, str]:
        env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY} | _VARIABLES
        first = int(env.get("GIT_CONFIG_COUNT") or 0)
        overrides = _OVERRIDES | ({"safe.bareRepository": "all"} if directory.suffix == ".git" else {})
        for number, (key, value) in enumerate(overrides.items(), first):
            env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return env | {
            "GIT_CONFIG_COUNT": str(first + len(overrides)),
            "GIT_ALLOW_PROTOCOL": ":".join(("file", *self._settings.repo_transports)),
            "GIT_CEILING_DIRECTORIES": str(directory.parent),
        }


class _ProgressMonitor:
    """Times out one git that has stopped making progress, which means printing or moving bytes."""

    def __init__(self, limit: float, waited: float, tree: ProcessTree, on_progress: Callable[[], None]) -> None:
        self._limit, self._tree, self._on_progress = limit, tree, on_progress
        self._checked_at = time.monotonic()
        self._since = self._checked_at - waited
        self._seen: tuple[int, int] | None = None

    def follow(self, child: BlockingChild) -> tuple[bytes, bytes]:
        return read_tails(child, lambda printed: self._check(child, printed))

    def _check(self, child: BlockingChild, printed: int) -> None:
        now = time.monotonic()
        if now < min(self._checked_at + self._limit / _CHECKS_PER_TIMEOUT, self._since + self._limit):
            return
        before, self._seen = self._seen, (printed, _bytes_moved(child.pid))
        if self._tree.overdue:  # A git that the guard has paused is not waiting for its server.
            self._since = now
        elif before not in (None, self._seen):  # What git does before the first check is start-up, and not progress.
            self._since = self._checked_at
            self._on_progress()
        self._checked_at = now
        if now - self._since >= self._limit:
            raise ServerSilent(f"git's server was silent for {self._limit:g} s (idle_seconds)")


def _bytes_moved(pid: int) -> int:
    """The bytes that git's processes have read and written, if the system reports them.

    Git prints progress only for each 64 KiB of a pack, and none while it lists refs. ssh is not counted, because its
    keep-alives would look like progress.
    """
    total = 0
    with suppress(psutil.Error, OSError):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with suppress(psutil.Error, OSError, AttributeError):
                if process.name().startswith("git"):
                    counters = process.io_counters()
                    total += counters.read_chars + counters.write_chars
    return total
