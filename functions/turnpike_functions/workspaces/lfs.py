"""Replacing the Git LFS pointers of a fresh checkout with their files."""

import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import TurnWarning
from turnpike_core.contract.workspace import WorkspaceSource, check_source
from turnpike_core.errors import InvalidRequest
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots.git import GitFailed, printable_path
from turnpike_core.snapshots.repositories import git_directory
from turnpike_functions.workspaces.handler_git import HandlerGit, is_local
from turnpike_functions.workspaces.size_limit import file_bytes

_POINTER = re.compile(rb"version https://git-lfs\S+\r?\n(?:.*\n)*?size (\d{1,20})\s*")
_POINTER_BYTES = 1024
_LOCAL = (
    "a handler reads no local LFS store for a sandbox; run `git lfs install --local && git lfs pull` in workspace.setup"
)
# Over ssh the HTTPS endpoint is only a guess, and the server names the real one.
_ENDPOINT = re.compile(r"^Endpoint(?: \(.*?\))?=(.*) \(auth=.*\)(?:\n  SSH=(.*))?$", re.M)


async def fetch_lfs(git: HandlerGit, settings: Settings, workspace: Path, directory: Path) -> list[TurnWarning]:
    """Fetch the LFS files of the repository at `directory`, which is the workspace or one of its submodules."""
    tracked = (await git.local(directory, "ls-files", "-z", "--", ":(attr:filter=lfs)")).split("\0")[:-1]
    if not tracked or not (pointers := await in_thread(_pointers, directory, tracked)):
        return []
    try:
        if not (why := await _reason_to_skip(git, settings, workspace, directory, sum(pointers.values()))):
            # Without a filter, git would report each fetched file as changed. A sandbox lacks the handler's.
            if git.is_for_sandbox or not await _smudge_filter(git, directory):
                await git.local(directory, "lfs", "install", "--local", "--skip-repo")
            await git.remote(directory, "lfs", "pull", "origin")
    except GitFailed as error:
        why = f"{error}; run `git lfs pull` to try again"
    if not (left := await in_thread(_pointers, directory, pointers)):
        return []
    example = printable_path(str((directory / min(left)).relative_to(workspace)))
    why = why or "git-lfs is configured to leave them out"
    message = f'{len(left)} of the Git LFS files, such as "{example}", are only pointers: {why}'
    return [TurnWarning(code="lfs_not_fetched", message=message)]


def delete_logs(workspace: Path, repositories: Iterable[Path]) -> None:
    """git-lfs logs a crash with git's variables, which may hold the handler's credentials. This blocks."""
    for directory in repositories:
        if found := git_directory(workspace, str(directory.relative_to(workspace) / ".git")):
            remove(found / "lfs" / "logs")


async def _reason_to_skip(
    git: HandlerGit, settings: Settings, workspace: Path, directory: Path, size: int
) -> str | None:
    if not await in_thread(shutil.which, "git-lfs"):
        return "git-lfs is not installed; install it on the handlers"
    skipped = os.environ.get("GIT_LFS_SKIP_SMUDGE", "").lower() in ("1", "true", "on", "yes")
    if skipped or "--skip" in await _smudge_filter(git, directory):
        return "the handler's git is set to skip them; run `git lfs pull` for those that are needed"
    # `.git` keeps a second copy of each file.
    if await in_thread(file_bytes, workspace) + 2 * size > settings.max_workspace_bytes:
        return "with them the workspace would be too large; raise TURNPIKE_MAX_WORKSPACE_BYTES"
    if git.is_for_sandbox and is_local(await git.local(directory, "config", "--get", "remote.origin.url")):
        return _LOCAL
    if await git.local(directory, "ls-files", "--", ":(icase).lfsconfig"):
        if not (endpoints := _ENDPOINT.findall(await git.local(directory, "lfs", "env"))):
            return "git-lfs does not say which server .lfsconfig names, so that cannot be checked"
        for url, ssh in endpoints:
            if git.is_for_sandbox and is_local(url):
                return _LOCAL
            try:
                await in_thread(check_source, WorkspaceSource(repo=ssh or url), settings)
            except InvalidRequest as error:
                return f"the server in .lfsconfig must meet the rules for workspace.repo ({error})"
    return None


async def _smudge_filter(git: HandlerGit, directory: Path) -> str:
    return await git.local(directory, "config", "--default=", "--get", "filter.lfs.smudge")


def _pointers(directory: Path, paths: Iterable[str]) -> dict[str, int]:
    """The files that are LFS pointers, each with the size of the file that it stands for."""
    found = {}
    for path in paths:
        with suppress(OSError):
            small = not (file := directory / path).is_symlink() and file.stat().st_size < _POINTER_BYTES
            if small and (pointer := _POINTER.fullmatch(file.read_bytes())):
                found[path] = int(pointer[1])
    return found
