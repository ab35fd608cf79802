"""Exporting a snapshot and listing its changes. Both need only its blobs, and no handler."""

import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from turnpike_core.blobs import Blobs
from turnpike_core.errors import InvalidRequest
from turnpike_core.runtime.threads import in_thread, opened
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots.format import Snapshot
from turnpike_core.snapshots.git import disk_errors, printable_path, split_paths
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.snapshots.restore import read_contents, restore

Status = Literal["added", "modified", "deleted", "type_changed"]
_STATUS: dict[str, Status] = {"A": "added", "M": "modified", "D": "deleted", "T": "type_changed"}
_NEXT_FILE = b"\ndiff --git "
_ROW_BYTES = 80  # This is the size of a `FileChange` as JSON, without its path.


class FileChange(BaseModel):
    path: str
    status: Status
    additions: int | None
    """Lines added; null for a binary file."""
    deletions: int | None
    """Lines deleted; null for a binary file."""


class Diff(BaseModel):
    base: str | None
    """The commit that the workspace started from; null if it started empty."""
    files: list[FileChange]
    patch: str
    """For `git apply`."""
    truncated: bool
    """Whether files were left out of the patch or the list. What is there still applies."""


async def export(snapshot: Snapshot, blobs: Blobs, directory: Path) -> None:
    """Write the workspace into a new or empty directory, which stays empty if that fails."""
    directory = directory.absolute()
    with disk_errors():
        await in_thread(_make_empty, directory)
        try:
            async with _temporary_repo(directory) as repo:
                await restore(snapshot, blobs, repo)
        except BaseException:
            for child in await in_thread(lambda: list(directory.iterdir())):
                await in_thread(remove, child)
            raise


def _make_empty(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise InvalidRequest(f'"{directory}" is not an empty directory; export to a new one')
    directory.mkdir(parents=True, exist_ok=True)


async def diff(snapshot: Snapshot, blobs: Blobs, *, max_bytes: int) -> Diff:
    """Every change since the workspace started, committed or not. The patch and the list each fit `max_bytes`."""
    trees = (f"{snapshot.commit}:start", f"{snapshot.commit}:files")
    with disk_errors():
        async with _temporary_repo() as repo:
            await repo.fetch(snapshot, blobs)
            refused = (await read_contents(repo, snapshot.commit)).refused
            counts = await repo.git("diff-tree", "-r", "-z", "--raw", "--numstat", *trees)
            files = await in_thread(_changes, split_paths(counts))
            patch, cut = await _patch(repo, trees, max_bytes)
            if not_text := [part for part in patch.split(_NEXT_FILE) if not _is_utf8(part)]:
                # JSON cannot carry text in another encoding, so those files get binary patches, which are ASCII.
                await in_thread(_treat_as_binary, repo, not_text)
                patch, cut = await _patch(repo, trees, max_bytes)
    # `git apply` would reject the whole patch for one refused path, so such files are only listed.
    files += (FileChange(path=printable_path(path), status="added", additions=None, deletions=None) for path in refused)
    listed, room = [], max_bytes
    for change in files:
        if (room := room - len(change.path.encode()) - _ROW_BYTES) >= 0:
            listed.append(change)
    # A symlink's target in another encoding has no binary form, and is left out.
    parts = [b"diff --git " + part + b"\n" for part in (b"\n" + patch[:-1]).split(_NEXT_FILE)[1:]]
    text = [part.decode() for part in parts if _is_utf8(part)]
    truncated = cut or bool(refused) or len(listed) < len(files) or len(text) < len(parts)
    return Diff(base=snapshot.start_commit, files=listed, patch="".join(text), truncated=truncated)


@asynccontextmanager
async def _temporary_repo(work_tree: Path | None = None) -> AsyncIterator[SnapshotRepo]:
    # The thread records the directory here, so that it is removed even if this task is cancelled meanwhile.
    made: list[Path] = []
    try:
        await in_thread(lambda: made.append(Path(tempfile.mkdtemp(prefix="turnpike-"))))
        repo = SnapshotRepo(made[0] / "vault", work_tree or made[0])
        await in_thread(repo.prepare)
        yield repo
    finally:
        for path in made:
            await in_thread(remove, path)


def _changes(fields: list[str]) -> list[FileChange]:
    """Git prints two fields of `--raw` for each file, and then one of `--numstat` for each."""
    count, changes = len(fields) // 3, []
    for raw, counts in zip(fields[: 2 * count : 2], fields[2 * count :], strict=True):
        added, deleted, path = counts.split("\t", 2)
        additions, deletions = (None, None) if added == "-" else (int(added), int(deleted))
        changes.append(
            FileChange(path=printable_path(path), status=_STATUS[raw[-1]], additions=additions, deletions=deletions)
        )
    return changes


async def _patch(repo: SnapshotRepo, trees: tuple[str, str], max_bytes: int) -> tuple[bytes, bool]:
    """The patches of as many whole files as fit in `max_bytes`, and whether any were left out."""
    async with repo.scratch() as file:
        await repo.git_into(file, "diff-tree", "-r", "--patch", "--binary", "--full-index", *trees)
        async with opened(file, "rb") as output:
            patch = await in_thread(output.read, max_bytes + len(_NEXT_FILE))
    if len(patch) <= max_bytes:
        return patch, False
    return patch[: patch.rfind(_NEXT_FILE, 0, max_bytes + len(_NEXT_FILE) - 1) + 1], True


def _treat_as_binary(repo: SnapshotRepo, patches: list[bytes]) -> None:
    with (repo.path / "info" / "attributes").open("ab") as attributes:
        for patch in patches:
            names = patch.partition(b"\n")[0].removeprefix(b"diff --git ")
            # The name stays C-quoted, which an attributes file accepts.
            name = names[: len(names) // 2].strip(b'"').removeprefix(b"a/")
            attributes.write(b'"/' + re.sub(rb"[*?\[]|\\\\", b"?", name) + b'" -diff\n')


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
