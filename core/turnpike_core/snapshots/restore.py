"""Making a directory equal a snapshot, whatever it holds now. Ignored files stay, and no symlink is followed."""

import os
import stat
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import unquote_to_bytes

from turnpike_core.blobs import Blobs
from turnpike_core.runtime.tasks import together
from turnpike_core.runtime.threads import in_thread
from turnpike_core.runtime.trees import make_directory, prune, remove
from turnpike_core.snapshots import kept, listing, repositories, worktrees
from turnpike_core.snapshots.format import EXECUTABLE, SYMLINK, Snapshot, SnapshotManifest, checked_path, lost
from turnpike_core.snapshots.git import GitFailed, split_paths
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.snapshots.repositories import TreeEntry
from turnpike_core.values.units import MiB


@dataclass(frozen=True)
class Contents:
    """What a snapshot holds beside the tree of ordinary files."""

    manifest: SnapshotManifest
    git_files: dict[str, TreeEntry]
    dot_gits: set[str]
    refused: dict[str, TreeEntry]


async def restore(snapshot: Snapshot, blobs: Blobs, repo: SnapshotRepo) -> None:
    root = repo.work_tree
    await in_thread(repo.prepare)
    await repo.fetch(snapshot, blobs)  # Fetch first, so that lost or damaged blobs leave the directory untouched.
    wanted = await read_contents(repo, snapshot.commit)
    was_empty = await in_thread(lambda: not any(root.iterdir()))
    old_worktrees = (await in_thread(worktrees.find, repo, {".git", *wanted.dot_gits})).inside

    await in_thread(_forget_modes, repo, wanted.manifest)
    await repo.git("read-tree", "--reset", f"{snapshot.commit}:files")
    check_out = partial(repo.git, "checkout-index", "--all", "--force", "--index")
    if was_empty and wanted.dot_gits == {".git"}:  # The two steps then share no path.
        await together(check_out(), _restore_repositories(repo, wanted))
    else:
        await check_out()
        await _restore_repositories(repo, wanted)
    if not was_empty:
        await _remove_strays(repo, wanted.dot_gits, old_worktrees)
    patterns = snapshot.source.keep or []
    if was_empty or await _remove_kept_strays(repo, patterns, wanted):
        await in_thread(kept.note_travelled, repo, patterns)
    await in_thread(kept.record, repo, patterns)
    await write_files(repo, wanted.refused)
    await in_thread(_apply_manifest, root, wanted.manifest)


async def read_contents(repo: SnapshotRepo, commit: str) -> Contents:
    try:
        manifest = await repo.git("cat-file", "blob", f"{commit}:manifest")
        listed = await repo.git("ls-tree", "-z", commit, "--", "files", "start", "git/", "refused/")
        return await in_thread(_parse_contents, manifest, listed)
    except (GitFailed, ValueError) as error:
        raise lost(f"its snapshot is damaged ({error})") from error


def _parse_contents(manifest: bytes, listed: bytes) -> Contents:
    trees: dict[str, dict[str, TreeEntry]] = {"git": {}, "refused": {}}
    rows = {name: (mode, kind, oid) for mode, kind, oid, name in (line.split() for line in split_paths(listed))}
    if any(name not in rows or rows.pop(name)[1] != "tree" for name in ("files", "start")):
        raise ValueError("a tree is missing")
    for name, (mode, _, oid) in rows.items():
        tree, quoted = name.split("/")
        trees[tree][checked_path(os.fsdecode(unquote_to_bytes(quoted)))] = TreeEntry(mode, oid, "")
    return Contents(SnapshotManifest.decode(manifest), trees["git"], set(map(_dot_git, trees["git"])), trees["refused"])


def _dot_git(path: str) -> str:
    parts = path.split("/")
    return "/".join(parts[: parts.index(".git") + 1])


def _forget_modes(repo: SnapshotRepo, manifest: SnapshotManifest) -> None:
    """Git sees only the executable bit, so a file that is to lose an unusual mode must be written anew."""
    with suppress(FileNotFoundError, ValueError):
        before = SnapshotManifest.decode((repo.path / "manifest").read_bytes())
        for path in listing.stat_files(repo.work_tree, before.modes.keys() - manifest.modes.keys()):
            (repo.work_tree / path).unlink()
    repo.replace("manifest", manifest.encode())


async def _restore_repositories(repo: SnapshotRepo, wanted: Contents) -> None:
    root = repo.work_tree
    known = await in_thread(_clear_repositories, repo, wanted.git_files, wanted.dot_gits)
    known |= await write_files(repo, {path: entry for path, entry in wanted.git_files.items() if path not in known})

    def finish() -> None:
        # A rewritten link keeps its stored object, so that a move alone causes no new snapshot.
        for path in worktrees.relink(root, {path for path, entry in known.items() if entry.mode != SYMLINK}):
            known[path] = known[path]._replace(stamp=repositories.stamp((root / path).lstat()))
        repositories.save_known(repo, known)

    await in_thread(finish)


def _clear_repositories(repo: SnapshotRepo, wanted: dict[str, TreeEntry], dot_gits: set[str]) -> dict[str, TreeEntry]:
    """Delete each file of these repositories that is not known to match the snapshot, and return the rest."""
    root, known, same = repo.work_tree, repositories.load_known(repo), {}
    for dot_git in dot_gits:
        make_directory(root, dot_git.rpartition("/")[0])
    for path, status in repositories.survey(root, dot_gits).files.items():
        if path in wanted and known.get(path) == wanted[path]._replace(stamp=repositories.stamp(status)):
            same[path] = known[path]
        else:
            (root / path).unlink()
    for dot_git in dot_gits:
        prune(root / dot_git)  # Git would take even an empty `rebase-merge` for a rebase in progress.
    return same


async def write_files(
    repo: SnapshotRepo, entries: dict[str, TreeEntry], root: Path | None = None
) -> dict[str, TreeEntry]:
    """Write files that git's checkout would not, by default in the workspace, and return their entries with stamps."""
    if not entries:
        return {}
    oids = "".join(f"{entry.oid}\n" for entry in entries.values()).encode()
    async with repo.scratch() as file:
        await repo.git_into(file, "cat-file", "--batch=%(objectsize)", "--buffer", stdin=oids)
        return await in_thread(_unpack, root or repo.work_tree, entries, file)


def _unpack(root: Path, entries: dict[str, TreeEntry], batch: Path) -> dict[str, TreeEntry]:
    written = {}
    with batch.open("rb") as contents:
        for path, entry in entries.items():
            if not (header := contents.readline().strip()).isdigit():
                raise lost(f"its snapshot lacks the object {entry.oid}")
            size = int(header)
            make_directory(root, path.rpartition("/")[0])
            remove(file := root / path)
            if entry.mode == SYMLINK:
                file.symlink_to(os.fsdecode(contents.read(size).replace(b"\0", b"")))
            else:
                mode = 0o777 if entry.mode == EXECUTABLE else 0o444 if repositories.is_object(path) else 0o666
                with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as target:
                    while chunk := contents.read(min(size, MiB)):
                        size -= target.write(chunk)
            contents.read(1)  # A newline follows each object.
            written[path] = entry._replace(stamp=repositories.stamp(file.lstat()))
    return written


async def _remove_strays(repo: SnapshotRepo, dot_gits: set[str], old_worktrees: Collection[str]) -> None:
    """Delete the files and repositories that the snapshot does not hold, unless they are ignored."""
    root = repo.work_tree
    indexed = set(split_paths(await repo.git("ls-files", "-z")))
    directories = await in_thread(listing.parents, indexed)

    def clear(found: listing.Untracked, *, also: Collection[str]) -> bool:
        """Returns whether to list again, because a deleted .gitignore may have hidden other files."""
        files = listing.stat_files(root, set(found.files) - indexed)
        for path in (*files, *set(listing.dot_gits(root, {*also, *found.repositories})) - dot_gits):
            remove(root / path)
        for directory in found.directories:
            prune(root / directory)
        return any(path.endswith(".gitignore") for path in files)

    while await in_thread(clear, await listing.untracked(repo), also=directories):
        pass
    # An ignored worktree's files are hidden from that listing. A worktree that the snapshot lists but does not
    # hold is left alone: an older handler omitted it, so this may be its only copy.
    current = (await in_thread(worktrees.find, repo, dot_gits)).inside
    carried = {worktree for worktree in current if f"{worktree}/.git" in dot_gits}
    for worktree in carried | (set(old_worktrees) - set(current)):
        if await in_thread(listing.stat_files, root, [f"{worktree}/.git"]):
            while await in_thread(clear, await listing.checkout_at(repo, worktree), also=[worktree]):
                pass
            await in_thread(prune, root / worktree)


async def _remove_kept_strays(repo: SnapshotRepo, patterns: list[str], wanted: Contents) -> bool:
    """Delete the ignored files and repositories that the snapshot would hold if they existed, and say if none is left.

    What only a newer pattern matches has never travelled from this machine. This may be its only copy, so it stays.
    """
    if not patterns:
        return True
    earlier, now = await in_thread(kept.travelled, repo), await kept.find(repo, patterns)
    before = now if earlier == patterns else await kept.find(repo, earlier)
    stray_files = now.files - set(split_paths(await repo.git("ls-files", "-z")))
    stray_repositories = {path for path in now.repositories if f"{path}/.git" not in wanted.dot_gits}
    files, dot_gits = stray_files & before.files, {f"{path}/.git" for path in stray_repositories & before.repositories}

    def clear() -> None:
        for path in (*listing.stat_files(repo.work_tree, files), *dot_gits):
            remove(repo.work_tree / path)
        for directory in sorted(listing.parents(files | dot_gits) - {""}, reverse=True):
            with suppress(OSError):  # Only a directory that is now empty goes.
                (repo.work_tree / directory).rmdir()

    await in_thread(clear)
    return stray_files <= before.files and stray_repositories <= before.repositories


def _apply_manifest(root: Path, manifest: SnapshotManifest) -> None:
    for directory in manifest.empty_directories:
        make_directory(root, directory)
    for path, status in listing.stat_files(root, manifest.modes).items():
        if stat.S_ISREG(status.st_mode):
            (root / path).chmod(manifest.modes[path])
