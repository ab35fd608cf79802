"""Making a directory equal a snapshot, whatever it holds now. Ignored files stay, and no symlink is followed."""

import os
import stat
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO
from urllib.parse import unquote_to_bytes

from turnpike_core.blobs import Blobs
from turnpike_core.errors import WorkspaceLost
from turnpike_core.settings import MiB
from turnpike_core.snapshots import listing, repositories
from turnpike_core.snapshots.format import EXECUTABLE, SYMLINK, Manifest, Snapshot
from turnpike_core.snapshots.git import printable, split_paths
from turnpike_core.snapshots.repositories import Entry
from turnpike_core.snapshots.trees import prune
from turnpike_core.snapshots.vault import Vault
from turnpike_core.tasks import together
from turnpike_core.threads import in_thread


async def restore(snapshot: Snapshot, blobs: Blobs, vault: Vault) -> None:
    root, commit = vault.work_tree, snapshot.commit
    vault.prepare()
    await vault.fetch(snapshot, blobs)  # first, so that lost blobs leave the directory as it is
    was_empty = not any(root.iterdir())
    manifest = Manifest.decode(await vault.git("cat-file", "blob", f"{commit}:manifest"))
    git_files = _parse_tree(await vault.git("ls-tree", "-z", f"{commit}:git"))

    await in_thread(_forget_modes, vault, manifest)
    await vault.git("read-tree", "--reset", f"{commit}:files")
    dot_gits = {_dot_git(path) for path in git_files}
    check_out = partial(vault.git, "checkout-index", "--all", "--force", "--index")
    if was_empty and dot_gits == {".git"}:  # the two then touch no path in common
        await together(check_out(), _restore_repositories(vault, git_files))
    else:
        await check_out()
        await _restore_repositories(vault, git_files)
    if not was_empty:
        await _remove_strays(vault, dot_gits)
    await in_thread(_apply_manifest, root, manifest)


def _parse_tree(output: bytes) -> dict[str, Entry]:
    rows = (line.split() for line in split_paths(output))
    return {os.fsdecode(unquote_to_bytes(name)): Entry(mode, oid, "") for mode, _, oid, name in rows}


def _dot_git(path: str) -> str:
    parts = path.split("/")
    return "/".join(parts[: parts.index(".git") + 1])


def _forget_modes(vault: Vault, manifest: Manifest) -> None:
    """Git sees only the executable bit, so a file that is to lose an unusual mode must be written anew."""
    with suppress(FileNotFoundError):
        before = Manifest.decode((vault.path / "manifest").read_bytes())
        for path in listing.stat_files(vault.work_tree, before.modes.keys() - manifest.modes.keys()):
            (vault.work_tree / path).unlink()
    vault.replace("manifest", manifest.encode())


async def _restore_repositories(vault: Vault, wanted: dict[str, Entry]) -> None:
    kept = await in_thread(_clear_repositories, vault, wanted)
    missing = {path: entry for path, entry in wanted.items() if path not in kept}
    with vault.scratch() as file, file.open("w+b") as contents:
        if missing:
            oids = "".join(f"{entry.oid}\n" for entry in missing.values()).encode()
            await vault.git("cat-file", "--batch=%(objectsize)", "--buffer", stdin=oids, stdout=contents)
            contents.seek(0)
        written = await in_thread(_write_files, vault.work_tree, missing, contents)
    repositories.save_known(vault, kept | written)


def _clear_repositories(vault: Vault, wanted: dict[str, Entry]) -> dict[str, Entry]:
    """Delete all in the wanted repositories that is not known to be right, and return the rest."""
    root, known, kept = vault.work_tree, repositories.load_known(vault), {}
    dot_gits = {_dot_git(path) for path in wanted}
    for dot_git in dot_gits:
        _make_directory(root, dot_git.rpartition("/")[0])
    for path, status in repositories.survey(root, dot_gits).files.items():
        if path in wanted and known.get(path) == wanted[path]._replace(stamp=repositories.stamp(status)):
            kept[path] = known[path]
        else:
            (root / path).unlink()
    for dot_git in dot_gits:
        prune(root / dot_git)  # an empty `rebase-merge` would still mean a rebase
    return kept


def _write_files(root: Path, entries: dict[str, Entry], contents: IO[bytes]) -> dict[str, Entry]:
    written = {}
    for path, entry in entries.items():
        directory, _, name = path.rpartition("/")
        file = _make_directory(root, directory) / _checked(name, path)
        listing.remove(file)
        size = int(contents.readline())
        if entry.mode == SYMLINK:
            file.symlink_to(os.fsdecode(contents.read(size)))
        else:
            mode = 0o777 if entry.mode == EXECUTABLE else 0o444 if repositories.is_object(path) else 0o666
            with os.fdopen(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as target:
                while chunk := contents.read(min(size, MiB)):
                    size -= target.write(chunk)
        contents.read(1)  # the newline after each object
        written[path] = entry._replace(stamp=repositories.stamp(file.lstat()))
    return written


async def _remove_strays(vault: Vault, dot_gits: set[str]) -> None:
    root = vault.work_tree
    indexed = listing.parents(split_paths(await vault.git("ls-files", "-z")))

    def remove(found: listing.Untracked) -> None:
        strays = set(listing.dot_gits(root, {*indexed, *found.repositories})) - dot_gits
        for path in (*found.files, *strays):
            listing.remove(root / path)
        for directory in found.directories:
            prune(root / directory)

    hidden = True
    while hidden:  # a stray .gitignore may have hidden other strays
        found = await listing.untracked(vault)
        await in_thread(remove, found)
        hidden = any(path.endswith(".gitignore") for path in found.files)


def _apply_manifest(root: Path, manifest: Manifest) -> None:
    for directory in manifest.empty_directories:
        _make_directory(root, directory)
    for path, status in listing.stat_files(root, manifest.modes).items():
        if stat.S_ISREG(status.st_mode):
            (root / path).chmod(manifest.modes[path] & 0o777)


def _make_directory(root: Path, path: str) -> Path:
    """Make each part a real directory, in place of any file or symlink."""
    for part in path.split("/") if path else ():
        root /= _checked(part, path)
        if root.is_symlink() or not root.is_dir():
            root.unlink(missing_ok=True)
            root.mkdir()
    return root


def _checked(part: str, path: str) -> str:
    if part in ("", ".", ".."):
        raise WorkspaceLost(f'the stored workspace is damaged: "{printable(path)}" is outside it; delete the session')
    return part
