"""Turning a workspace, which an agent may be changing, into a commit in its vault."""

import heapq
import os
import stat
from contextlib import suppress
from urllib.parse import quote

from pydantic import ByteSize

from turnpike_core.errors import WorkspaceFailed, WorkspaceTooLarge
from turnpike_core.snapshots import listing, repositories
from turnpike_core.snapshots.format import FILE, TREE, Manifest
from turnpike_core.snapshots.git import GitFailed, join_paths, printable, split_paths
from turnpike_core.snapshots.repositories import Entry
from turnpike_core.snapshots.vault import Vault
from turnpike_core.tasks import together
from turnpike_core.threads import in_thread

_ATTEMPTS = 5
_USUAL_MODES = (0o644, 0o664, 0o755, 0o775)


class Camera:
    """Remembers what the private index holds, so that a capture costs little more than finding what changed."""

    def __init__(self, vault: Vault, max_bytes: int) -> None:
        self.vault = vault
        self._root = vault.work_tree
        self._max_bytes = max_bytes
        self._loaded = False
        self._sizes: dict[str, int] = {}
        self._modes: dict[str, int] = {}
        self._directories: set[str] = set()
        self._git_files: dict[str, Entry] = {}
        self._tracked: dict[str, tuple[str, set[str]]] = {}  # by `.git`: its index's stamp, and the paths in it
        self._rules: object = None
        self.files_tree = ""

    async def capture(self, start_tree: str | None) -> str:
        """The commit for the workspace as it is. With no `start_tree`, this is the start."""
        for _ in range(_ATTEMPTS):
            try:
                return await self._capture(start_tree)
            except (GitFailed, FileNotFoundError, NotADirectoryError, IsADirectoryError, EOFError) as error:
                cause = error  # most often, a file went away between being listed and being read
        raise WorkspaceFailed(f"the workspace could not be saved in {_ATTEMPTS} attempts: {cause}") from cause

    async def _capture(self, start_tree: str | None) -> str:
        if not self._loaded:
            await self._load()
        self._loaded = False  # until memory and the index agree again
        finding = listing.untracked(self.vault)
        stale, new = await together(self.vault.git("diff-files", "-z", "--name-only", "--ignore-submodules"), finding)
        assert isinstance(stale, bytes)
        assert isinstance(new, listing.Untracked)
        changed = {*split_paths(stale), *new.files}
        if replaced := [path for path in split_paths(stale) if stat.S_ISDIR(self._mode_of(path))]:
            await self._drop(replaced)  # while the index has a file there, git does not list the directory
            new = await listing.untracked(self.vault)
            changed.update(new.files)

        self._directories |= listing.parents(new.files)
        dot_gits = listing.dot_gits(self._root, {*self._directories, *new.repositories})
        dot_gits = [path for path in dot_gits if self._is_direct(path)]
        tracked = await self._tracked_paths(dot_gits)
        changed -= await self._drop_ignored(changed, tracked)
        changed |= tracked - self._sizes.keys()  # what a repository tracks travels, even if it is ignored

        present, survey = await in_thread(
            lambda: (listing.stat_files(self._root, changed), repositories.survey(self._root, dot_gits))
        )
        git_files = {path: status for path, status in survey.files.items() if repositories.travels(path, status)}
        gone = await self._drop([path for path in changed - present.keys() if path in self._sizes])
        self._note(present)
        self._check_size(git_files)
        _, entries = await together(
            self._add(present), in_thread(repositories.store, self.vault, dot_gits, git_files, self._git_files)
        )
        assert entries is not None

        if (new.directories and present) or gone:
            _, new.directories = await listing.list_others(self.vault, "--directory")
        commit = await in_thread(self._commit, start_tree, entries, new.directories, survey.empty_directories)
        self._loaded = True
        return commit

    async def _load(self) -> None:
        self.vault.prepare()
        paths = split_paths(await self.vault.git("ls-files", "-z"))
        self._sizes, self._modes, self._directories = dict.fromkeys(paths, 0), {}, {""}
        self._note(await in_thread(listing.stat_files, self._root, paths))
        self._git_files = repositories.load_known(self.vault)
        self._rules, self.files_tree = None, ""

    def _note(self, files: dict[str, os.stat_result]) -> None:
        self._directories |= listing.parents(files)
        for path, status in files.items():
            self._sizes[path] = status.st_size
            self._modes.pop(path, None)
            if stat.S_ISREG(status.st_mode) and (mode := status.st_mode & 0o777) not in _USUAL_MODES:
                self._modes[path] = mode

    async def _add(self, files: dict[str, os.stat_result]) -> None:
        if files:
            options = ("-z", "--add", "--remove", "--replace", "--stdin")
            await self.vault.git("update-index", *options, stdin=join_paths(sorted(files)))
            remaining = await in_thread(listing.stat_files, self._root, files)
            await self._drop([path for path in files if path not in remaining])  # or they would count for ever
        if files or not self.files_tree:
            self.files_tree = (await self.vault.git("write-tree", "--missing-ok")).decode().strip()

    async def _drop(self, paths: list[str]) -> set[str]:
        if paths:
            await listing.unindex(self.vault, paths)
            for path in paths:
                self._sizes.pop(path, None)
                self._modes.pop(path, None)
            self.files_tree = ""
        return set(paths)

    async def _drop_ignored(self, changed: set[str], tracked: set[str]) -> set[str]:
        """Let go of files that were saved before a rule ignored them, as when `npm install` comes first."""
        rules = (self._stamp_of(".git/info/exclude"), tracked)
        unchanged, self._rules = rules == self._rules, rules
        if unchanged and not any(path.endswith(".gitignore") for path in changed):
            return set()
        ignored = await self.vault.git("ls-files", "-z", "--cached", "--ignored", *listing.ignore_rules(self.vault))
        return await self._drop([path for path in split_paths(ignored) if path not in tracked])

    async def _tracked_paths(self, dot_gits: list[str]) -> set[str]:
        known, self._tracked = self._tracked, {}
        for dot_git in dot_gits:
            index = repositories.index_of(self._root, dot_git)
            if not index.is_relative_to(self._root) or not index.is_file():
                continue
            stamp, paths = known.get(dot_git, ("", set()))
            if stamp != (now := repositories.stamp(index.stat())):
                with suppress(GitFailed):  # an index that we cannot read still travels, as a file
                    listed = split_paths(await self.vault.git("ls-files", "-z", index=index))
                    prefix = dot_git.removesuffix(".git")
                    paths = {prefix + path for path in listed}
            self._tracked[dot_git] = (now, paths)
        sets = [paths for _, paths in self._tracked.values()]
        return sets[0] if len(sets) == 1 else set().union(*sets)

    def _check_size(self, git_files: dict[str, os.stat_result]) -> None:
        git_sizes = {path: status.st_size for path, status in git_files.items()}
        if (total := sum(self._sizes.values()) + sum(git_sizes.values())) <= self._max_bytes:
            return
        largest = heapq.nlargest(5, (self._sizes | git_sizes).items(), key=lambda item: item[1])
        listed = ", ".join(f'"{printable(path)}" ({ByteSize(size).human_readable()})' for path, size in largest)
        raise WorkspaceTooLarge(
            f"the workspace holds {ByteSize(total).human_readable()}, over its limit of "
            f"{ByteSize(self._max_bytes).human_readable()}, so its latest changes were not saved. Its largest files "
            f"are {listed}; name such files in .gitignore, or raise TURNPIKE_MAX_WORKSPACE_BYTES"
        )

    def _commit(self, start_tree: str | None, entries: dict[str, Entry], bare: list[str], empty: list[str]) -> str:
        vault = self.vault
        if entries != self._git_files:
            repositories.save_known(vault, entries)
            self._git_files = entries
        manifest = Manifest(sorted(empty + listing.empty_directories(self._root, bare)), self._modes).encode()
        vault.replace("manifest", manifest)
        git = {quote(os.fsencode(path), safe=""): (entry.mode, entry.oid) for path, entry in entries.items()}
        root = {
            "files": (TREE, self.files_tree),
            "start": (TREE, start_tree or self.files_tree),
            "git": (TREE, vault.write_tree(git)),
            "manifest": (FILE, vault.write_object("blob", manifest)),
        }
        return vault.write_commit(vault.write_tree(root))

    def _is_direct(self, path: str) -> bool:
        """Whether no symlink has taken the place of a directory above this path."""
        directory = path.rpartition("/")[0]
        return (self._root / directory).resolve() == self._root.resolve() / directory

    def _mode_of(self, path: str) -> int:
        try:
            return os.lstat(f"{self._root}/{path}").st_mode
        except OSError:
            return 0

    def _stamp_of(self, path: str) -> str:
        try:
            return repositories.stamp((self._root / path).stat())
        except OSError:
            return ""
