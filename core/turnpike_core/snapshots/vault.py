"""The private git directory in which a workspace's snapshots are built and unpacked."""

import hashlib
import io
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from turnpike_core.blobs import Blobs
from turnpike_core.errors import WorkspaceLost
from turnpike_core.settings import MiB
from turnpike_core.snapshots.format import TREE, Snapshot
from turnpike_core.snapshots.git import GitFailed, run_git
from turnpike_core.threads import in_thread

_CONFIG = """\
[core]
repositoryformatversion = 0
bare = false
filemode = true
symlinks = true
protectNTFS = false
fsync = none
compression = 1
bigFileThreshold = 32m
[checkout]
workers = 4
[pack]
useSparse = false
[index]
version = 4
skipHash = true
"""
# These outrank every .gitattributes, so no file is converted on its way in or out.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding !diff\n"


class Vault:
    """Git runs here with no configuration but ours: neither the user's nor the workspace's, hooks included."""

    def __init__(self, path: Path, work_tree: Path) -> None:
        self.path = path
        self.work_tree = work_tree
        self.index = path / "index"
        self.packs = path / "objects" / "pack"

    def prepare(self) -> None:
        """Create it, or clear away what a killed git left."""
        (self.path / "index.lock").unlink(missing_ok=True)
        if (self.path / "HEAD").exists():
            return
        for directory in ("objects/pack", "refs", "info", "complete", "tmp"):
            (self.path / directory).mkdir(parents=True, exist_ok=True)
        (self.path / "config").write_text(_CONFIG)
        (self.path / "info" / "attributes").write_text(_ATTRIBUTES)
        self.write_object("tree", b"")
        self.replace("HEAD", b"ref: refs/heads/none\n")

    async def git(
        self,
        *arguments: str | Path,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        index: Path | None = None,
    ) -> bytes:
        env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(self.path),
            "GIT_WORK_TREE": str(self.work_tree),
            "GIT_INDEX_FILE": str(index or self.index),
            "GIT_CONFIG_NOSYSTEM": "1",  # with no HOME there is no global one either
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_LITERAL_PATHSPECS": "1",
        }
        return await run_git(*arguments, cwd=self.work_tree, env=env, stdin=stdin, stdout=stdout)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        file = self.path / "tmp" / secrets.token_hex(8)
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)

    def replace(self, name: str, data: bytes) -> None:
        with self.scratch() as file:
            file.write_bytes(data)
            file.replace(self.path / name)

    def write_object(self, kind: str, data: bytes) -> str:
        return self.write_stream(kind, io.BytesIO(data), len(data))

    def write_stream(self, kind: str, source: IO[bytes], size: int) -> str:
        """Store a loose object, which is too little work to start a process for. Packing compresses it later."""
        chunk = f"{kind} {size}\0".encode()
        digest, deflate = hashlib.sha1(), zlib.compressobj(0)
        with self.scratch() as file:
            with file.open("wb") as target:
                while chunk:
                    digest.update(chunk)
                    target.write(deflate.compress(chunk))
                    chunk = source.read(min(size, MiB))
                    size -= len(chunk)
                target.write(deflate.flush())
            if size:
                raise EOFError("a file shrank while it was read")
            name = digest.hexdigest()
            (self.path / "objects" / name[:2]).mkdir(exist_ok=True)
            file.replace(self.path / "objects" / name[:2] / name[2:])
        return name

    def write_tree(self, entries: Mapping[str, tuple[str, str]]) -> str:
        """Store a tree, given each ASCII name's mode and object."""
        ordered = sorted(entries.items(), key=lambda item: item[0] + ("/" if item[1][0] == TREE else ""))
        lines = (f"{mode} {name}\0".encode() + bytes.fromhex(oid) for name, (mode, oid) in ordered)
        return self.write_object("tree", b"".join(lines))

    def write_commit(self, tree: str) -> str:
        """With no time and no parent, equal contents give equal commits."""
        who = "Turnpike <> 0 +0000"
        commit = self.write_object("commit", f"tree {tree}\nauthor {who}\ncommitter {who}\n\nSnapshot\n".encode())
        self._note_complete(commit)
        return commit

    def has(self, commit: str) -> bool:
        """Whether this commit is here with all that it refers to."""
        return (self.path / "complete" / commit).exists()

    async def fetch(self, snapshot: Snapshot, blobs: Blobs) -> None:
        """Download the packs that are not here yet."""
        first = max((at + 1 for at, pack in enumerate(snapshot.packs) if self.has(pack.commit)), default=0)
        for pack in snapshot.packs[first:]:
            with self.scratch() as file:
                if not await blobs.get(pack.blob, file):
                    raise _lost(pack.blob, "is missing from the blob store")
                try:
                    with file.open("rb") as source:
                        await self.git("index-pack", "--stdin", "--fix-thin", stdin=source)
                except GitFailed as error:
                    raise _lost(pack.blob, f"is damaged ({error})") from error
            self._note_complete(pack.commit)

    async def pack_changes(self, commit: str, since: str, file: Path) -> None:
        # --shallow lets `since` serve as a base for deltas although it is no ancestor.
        with file.open("wb") as target:
            revisions = f"{commit}\n^{since}\n".encode()
            options = ("--revs", "--thin", "--shallow", "--delta-base-offset", "--stdout", "-q")
            await self.git("pack-objects", *options, stdin=revisions, stdout=target)

    async def pack_whole(self, commit: str) -> Path:
        """Pack all of the newest commit, and drop every other object, so that the vault does not grow for ever."""
        options = ("--revs", "--delta-base-offset", "-q")
        name = await self.git("pack-objects", *options, self.packs / "pack", stdin=f"{commit}\n".encode())
        pack = self.packs / f"pack-{name.decode().strip()}.pack"
        await in_thread(self._keep_only, commit, pack)
        return pack

    def _keep_only(self, commit: str, pack: Path) -> None:
        for file in (*(self.path / "complete").iterdir(), *(self.path / "tmp").iterdir(), *self.packs.iterdir()):
            if file.stem not in (commit, pack.stem):
                file.unlink()
        for directory in self.packs.parent.glob("??"):
            shutil.rmtree(directory)

    def _note_complete(self, commit: str) -> None:
        (self.path / "complete" / commit).touch()


def _lost(blob: str, what: str) -> WorkspaceLost:
    return WorkspaceLost(
        f'the session\'s workspace is lost: "{blob}" {what}; bring the store back from a backup, '
        "or delete the session to start afresh"
    )
