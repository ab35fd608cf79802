"""Turning a workspace, which an agent may be changing, into a commit in its snapshot repo."""

import errno
import os
import stat
from contextlib import suppress

from turnpike_core.errors import WorkspaceFailed
from turnpike_core.runtime.tasks import together
from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots import kept, listing, repositories, worktrees
from turnpike_core.snapshots.format import FILE, TREE, SnapshotManifest, git_refuses
from turnpike_core.snapshots.git import GitFailed, join_paths, split_paths
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.snapshots.repositories import Survey, TreeEntry
from turnpike_functions.workspaces import scanner, size_limit

Files = dict[str, os.stat_result]

_ATTEMPTS = 5
_CHANGED_MEANWHILE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.EINVAL, errno.ENXIO)
_USUAL_MODES = (0o644, 0o664, 0o755, 0o775)


class Snapshotter:
    """Captures one workspace. It remembers what the index holds, so a capture costs little more than its changes."""

    def __init__(self, repo: SnapshotRepo, max_bytes: int) -> None:
        self.repo = repo
        self.files_tree = ""
        self.left_behind: dict[str, str] = {}
        """What the last capture found that can never travel, each with the reason."""
        self.left_out: list[str] = []
        """The files and directories whose changes the last capture omitted to fit the limit."""
        self.sent: set[str] = set()
        """The paths of the turn's `files`, which are captured even if they are ignored."""
        self.sent_but_ignored: set[str] = set()
        """Those of them that the last capture took for no other reason."""
        self._root = repo.work_tree
        self._max_bytes = max_bytes
        self._scanner = scanner.DirectoryScanner(repo)
        self._keep: list[str] = []
        self._loaded = False
        self._sizes: dict[str, int] = {}
        self._modes: dict[str, int] = {}
        self._directories: set[str] = set()
        self._git_files: dict[str, TreeEntry] = {}
        self._refused: dict[str, TreeEntry] = {}
        # For each `.git`, this holds the stamp of its index and the paths in that index.
        self._tracked: dict[str, tuple[str, set[str]]] = {}
        self._rules: object = None

    async def capture(self, start_tree: str | None, *, what_fits: bool = False) -> str:
        """Commit the workspace as it is now. With no `start_tree`, this state becomes the base of later diffs.

        A workspace over its limit raises `WorkspaceTooLarge`, unless `what_fits` allows omitting the largest changes.
        """
        for _ in range(_ATTEMPTS):
            try:
                return await self._capture(start_tree, what_fits)
            except (GitFailed, EOFError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in _CHANGED_MEANWHILE:
                    raise
                cause = error  # Most often, a file went away between being listed and being read.
        raise WorkspaceFailed(f"the workspace could not be saved in {_ATTEMPTS} attempts: {cause}") from cause

    def keep(self, patterns: list[str]) -> None:
        """Capture the ignored files that these patterns match too, from now on."""
        if patterns != self._keep:
            self._keep, self._loaded = patterns, False

    def invalidate(self) -> None:
        """Drop what is remembered of the snapshot repo, which has been replaced."""
        self._loaded = False

    async def _capture(self, start_tree: str | None, what_fits: bool) -> str:
        if not self._loaded:
            await self._load()
        self._loaded = False  # If this capture fails midway, the next one must reload the index.
        changed, new = await self._changes()
        dot_gits, carried = await self._repositories(new)
        self.sent_but_ignored = await self._ignored_files(self.sent - carried) if self.sent else set()
        if self.sent_but_ignored:
            carried = carried | self.sent_but_ignored
        changed -= await self._drop_ignored(changed, carried)
        changed |= carried - self._sizes.keys()

        present, survey = await in_thread(
            lambda: (listing.stat_files(self._root, changed), repositories.survey(self._root, dot_gits))
        )
        self.left_behind |= dict.fromkeys(survey.too_long, scanner.TOO_LONG)
        git_files, refused = await in_thread(_split_off_unindexable, survey, present)
        gone = await self._drop([path for path in changed - present.keys() if path in self._sizes])
        await in_thread(self._enforce_limit, present, git_files | refused, what_fits)
        await together(self._add(present), in_thread(self._store_unindexable, dot_gits, git_files, refused))

        if (new.directories and present) or gone:
            _, new.directories = await listing.list_others(self.repo, "--directory")
        commit = await in_thread(self._commit, start_tree, refused, new.directories, survey.empty_directories)
        self._loaded = not self.left_out
        return commit

    async def _load(self) -> None:
        await in_thread(self.repo.prepare)
        await kept.switch_to(self.repo, self._keep)
        paths = split_paths(await self.repo.git("ls-files", "-z")) if await in_thread(self.repo.index.exists) else []
        self._sizes, self._modes, self._directories = dict.fromkeys(paths, 0), {}, {""}
        await in_thread(lambda: self._note(listing.stat_files(self._root, paths)))
        self._git_files = await in_thread(repositories.load_known, self.repo)
        self._refused, self._rules, self.files_tree = {}, None, ""

    async def _changes(self) -> tuple[set[str], listing.Untracked]:
        """The paths that differ from the index, and what is new among them."""
        finding = listing.untracked(self.repo)
        if not self._sizes:  # The index is empty.
            everything = await finding
            return set(everything.files), everything
        output, new = await together(self.repo.git("diff-files", "-z", "--name-only", "--ignore-submodules"), finding)
        assert isinstance(output, bytes)
        assert isinstance(new, listing.Untracked)
        stale = split_paths(output)
        changed = {*stale, *new.files}
        if replaced := await in_thread(lambda: [p for p in stale if stat.S_ISDIR(listing.mode_of(self._root, p))]):
            await self._drop(replaced)  # Git does not list a directory while the index has a file at its path.
            new = await listing.untracked(self.repo)
            changed.update(new.files)
        return changed, new

    async def _repositories(self, new: listing.Untracked) -> tuple[list[str], set[str]]:
        """Find every `.git`, and the files that travel even if ignored: kept ones, and a repository's or worktree's.

        This also sets `left_behind`.
        """
        dot_gits, self.left_behind = await self._scanner.find(self._directories, new)
        carried = await self._kept_files(dot_gits)
        linked = await in_thread(worktrees.find, self.repo, dot_gits)
        self.left_behind |= dict.fromkeys(linked.outside, scanner.OUTSIDE)
        # The outer listing misses a worktree that is ignored, and a repository whose path the index cannot hold.
        pending, seen = [*linked.inside, *filter(git_refuses, new.repositories)], set()
        while pending:
            if (directory := pending.pop()) not in seen:
                seen.add(directory)
                found = await listing.checkout_at(self.repo, directory)
                carried.update(found.files)
                dot_gits.update(f"{path}/.git" for path in (directory, *found.repositories))
                pending += (path for path in found.repositories if git_refuses(path.removeprefix(directory)))
        tracked = await self._tracked_paths(dot_gits)
        return sorted(dot_gits), tracked | carried if carried else tracked

    async def _kept_files(self, dot_gits: set[str]) -> set[str]:
        """The files that `keep` matches. This also corrects `dot_gits` for what it matches."""
        found = await kept.find(self.repo, self._keep)
        # The scanner reports any repository that has had files indexed, but a kept file must not bring an ignored
        # repository along.
        dot_gits -= {f"{path}/.git" for path in await listing.ignored_among(self.repo, found.other_repositories)}
        dot_gits |= {f"{path}/.git" for path in found.repositories}
        return found.files

    async def _ignored_files(self, paths: set[str]) -> set[str]:
        present = await in_thread(listing.stat_files, self._root, paths)
        return await listing.ignored_among(self.repo, (path for path in present if not git_refuses(path)))

    def _enforce_limit(self, present: Files, others: Files, what_fits: bool) -> None:
        """Raise if the workspace is over its limit, or with `what_fits`, take changes out of `present`."""
        changes = _sizes(present)
        everything, self.left_out = self._sizes | changes | _sizes(others), []
        if (excess := sum(everything.values()) - self._max_bytes) > 0:
            heaviest = size_limit.heaviest(changes, self._directories, excess, self._max_bytes) if what_fits else None
            if not heaviest:
                raise size_limit.too_large(everything, self._max_bytes)
            self.left_out = list(heaviest)
            for paths in heaviest.values():
                for path in paths:
                    del present[path]
        self._note(present)

    def _note(self, files: Files) -> None:
        self._directories |= listing.parents(files)
        self._sizes |= _sizes(files)
        for path in files:
            self._modes.pop(path, None)
        self._modes |= _unusual_modes(files)

    async def _add(self, files: Files) -> None:
        if files:
            options = ("-z", "--add", "--remove", "--replace", "--stdin")
            await self.repo.git("update-index", *options, stdin=join_paths(sorted(files)))
            remaining = await in_thread(listing.stat_files, self._root, files)
            # A file that vanished meanwhile would otherwise count against the limit for ever.
            await self._drop([path for path in files if path not in remaining])
        if files or not self.files_tree:
            self.files_tree = (await self.repo.git("write-tree", "--missing-ok")).decode().strip()

    async def _drop(self, paths: list[str]) -> set[str]:
        if paths:
            await listing.unindex(self.repo, paths)
            for path in paths:
                self._sizes.pop(path, None)
                self._modes.pop(path, None)
            self.files_tree = ""
        return set(paths)

    async def _drop_ignored(self, changed: set[str], tracked: set[str]) -> set[str]:
        """Unindex files that were saved before a rule ignored them, as when `npm install` precedes .gitignore."""
        rules = (await in_thread(self._exclude_stamp), tracked)
        unchanged, self._rules = rules == self._rules, rules
        if not self._sizes or (unchanged and not any(path.endswith(".gitignore") for path in changed)):
            return set()
        options = await listing.ignore_rules(self.repo)
        ignored = await self.repo.git("ls-files", "-z", "--cached", "--ignored", *options)
        return await self._drop([path for path in split_paths(ignored) if path not in tracked])

    async def _tracked_paths(self, dot_gits: set[str]) -> set[str]:
        known, self._tracked = self._tracked, {}
        for dot_git, (index, now) in (await in_thread(repositories.indexes, self.repo, dot_gits)).items():
            stamp, paths = known.get(dot_git, ("", set()))
            if stamp != now:
                with suppress(GitFailed):  # An index that git cannot read still travels as a file.
                    hashes = await in_thread(repositories.object_format, index.parent, self.repo.confined_to)
                    listed = await self.repo.paths_in(index, hashes)
                    prefix = dot_git.removesuffix(".git")
                    paths = {prefix + path for path in listed}
            self._tracked[dot_git] = (now, paths)
        sets = [paths for _, paths in self._tracked.values()]
        return sets[0] if len(sets) == 1 else set().union(*sets)

    def _store_unindexable(self, dot_gits: list[str], git_files: Files, refused: Files) -> None:
        """Put the files that no index can hold into the snapshot repo."""
        entries = repositories.store(self.repo, dot_gits, git_files, self._git_files)
        if entries != self._git_files:
            repositories.save_known(self.repo, entries)
            self._git_files = entries
        self._refused = {
            path: repositories.store_file(self.repo, path, status, self._refused.get(path), scrub=False)
            for path, status in refused.items()
        }

    def _commit(self, start_tree: str | None, refused: Files, bare: list[str], empty: list[str]) -> str:
        repo = self.repo
        empty = sorted(empty + listing.empty_directories(self._root, bare))
        manifest = SnapshotManifest(empty, self._modes | _unusual_modes(refused)).encode()
        repo.replace("manifest", manifest)
        root = {
            "files": (TREE, self.files_tree),
            "start": (TREE, start_tree or self.files_tree),
            "git": (TREE, repositories.flat_tree(repo, self._git_files)),
            "manifest": (FILE, repo.write_object("blob", manifest)),
        }
        if self._refused:
            root["refused"] = (TREE, repositories.flat_tree(repo, self._refused))
        return repo.write_commit(repo.write_tree(root))

    def _exclude_stamp(self) -> str:
        try:
            return repositories.stamp(self.repo.exclude.stat())
        except OSError:
            return ""


def _split_off_unindexable(survey: Survey, present: Files) -> tuple[Files, Files]:
    """The repositories' files that travel, and the files that git refuses, which are taken out of `present`."""
    refused = [path for path, status in present.items() if git_refuses(path, symlink=stat.S_ISLNK(status.st_mode))]
    git_files = {path: status for path, status in survey.files.items() if repositories.travels(path, status)}
    return git_files, {path: present.pop(path) for path in refused}


def _sizes(files: Files) -> dict[str, int]:
    return {path: status.st_size for path, status in files.items()}


def _unusual_modes(files: Files) -> dict[str, int]:
    modes = ((path, status.st_mode & 0o777) for path, status in files.items() if stat.S_ISREG(status.st_mode))
    return {path: mode for path, mode in modes if mode not in _USUAL_MODES}
