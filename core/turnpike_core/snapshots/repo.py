"""The private git directory in which a workspace's snapshots are built and unpacked."""

import asyncio
import hashlib
import io
import os
import secrets
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO

from turnpike_core.blobs import Blobs
from turnpike_core.errors import BlobsUnavailable, WorkspaceFailed, WorkspaceLost
from turnpike_core.runtime.threads import in_thread, opened
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots import pack_files
from turnpike_core.snapshots.compaction import landmarks
from turnpike_core.snapshots.format import TREE, Pack, Packs, Snapshot, is_inside, lost, stored_index
from turnpike_core.snapshots.git import GitFailed, run_git, split_paths
from turnpike_core.values.units import MiB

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
_READER_CONFIG = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {}\n"
# These attributes outrank every .gitattributes, so git converts no file on its way in or out.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding !diff\n"
_MAX_PATH_CHARACTERS = 4096
_GIT_SECONDS = 900  # Without a timeout, git would wait for ever on a pipe that is named .gitignore.


class BlobMissing(WorkspaceLost):
    """The blob store lacks a pack, so repairing the local copy cannot help."""


class SnapshotRepo:
    """A git directory outside the workspace, whose work tree is the workspace.

    Git runs here without the user's or the workspace's configuration and hooks. The methods that are not coroutines use
    the disk, so call them in a thread.
    """

    def __init__(self, path: Path, work_tree: Path) -> None:
        self.path = path
        self.work_tree = work_tree
        self.confined_to: Path | None = None
        """The workspace, if a sandbox writes to it: nothing outside is then looked at by a path that it names."""
        self.index = path / "index"
        self.exclude = work_tree / ".git" / "info" / "exclude"
        self.packs = path / "objects" / "pack"

    def prepare(self) -> None:
        """Create the repo if it is missing, and remove the lock that a killed git may have left."""
        (self.path / "index.lock").unlink(missing_ok=True)
        if (self.path / "HEAD").exists():
            return
        for directory in ("objects/pack", "refs", "info", "complete", "tmp"):
            (self.path / directory).mkdir(parents=True, exist_ok=True)
        (self.path / "config").write_text(_CONFIG)
        (self.path / "info" / "attributes").write_text(_ATTRIBUTES)
        self.write_object("tree", b"")
        self.replace("HEAD", b"ref: refs/heads/none\n")

    def reset(self) -> None:
        """Delete everything but the objects. Call `prepare` afterwards."""
        for child in self.path.iterdir() if self.path.is_dir() else [self.path]:
            if child.name != "objects":
                remove(child)

    async def git(
        self,
        *arguments: str | Path,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        index: Path | None = None,
        literal: bool = True,
        git_dir: Path | None = None,
    ) -> bytes:
        env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(git_dir or self.path),
            "GIT_WORK_TREE": str(self.work_tree),
            "GIT_INDEX_FILE": str(index or self.index),
            "GIT_CONFIG_NOSYSTEM": "1",  # HOME is unset, so git finds no global configuration either.
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_LITERAL_PATHSPECS": str(int(literal)),
        }
        try:
            async with asyncio.timeout(_GIT_SECONDS):
                return await self._run(arguments, env, stdin, stdout)
        except TimeoutError:
            raise WorkspaceFailed(
                f"git {arguments[0]} did not finish within {_GIT_SECONDS:g} s; check the handler's disk, and that no "
                ".gitignore or .gitattributes in the workspace is a pipe"
            ) from None

    async def _run(
        self, arguments: tuple[str | Path, ...], env: dict[str, str], stdin: bytes | IO[bytes], stdout: IO[bytes] | None
    ) -> bytes:
        return await run_git(*arguments, cwd=self.work_tree, env=env, stdin=stdin, stdout=stdout)

    async def paths_in(self, index: Path, object_format: str) -> list[str]:
        """The paths in the index of one of the workspace's repositories. Raises `GitFailed`.

        Git reads an index with the hashes of the repository that it runs in, so this uses one of the same kind. It
        lists whatever names the file has, `../x` and `/x` too, so those are dropped here.
        """
        reader = await in_thread(self._index_reader, object_format)
        listed = await self.git("ls-files", "-z", index=index, git_dir=reader)
        return await in_thread(_paths_inside, listed)

    def _index_reader(self, object_format: str) -> Path:
        """An empty repository with these hashes."""
        name = f"readers/{object_format}"
        if not (self.path / name / "HEAD").exists():
            for directory in ("objects", "refs"):
                (self.path / name / directory).mkdir(parents=True, exist_ok=True)
            (self.path / name / "config").write_text(_READER_CONFIG.format(object_format))
            self.replace(f"{name}/HEAD", b"ref: refs/heads/none\n")
        return self.path / name

    async def git_into(self, file: Path, *arguments: str, stdin: bytes = b"") -> None:
        async with opened(file, "wb") as target:
            await self.git(*arguments, stdin=stdin, stdout=target)

    @asynccontextmanager
    async def scratch(self) -> AsyncIterator[Path]:
        file = self._scratch_name()
        try:
            yield file
        finally:
            await in_thread(file.unlink, missing_ok=True)

    def replace(self, name: str, data: bytes) -> None:
        with self._draft() as file:
            file.write_bytes(data)
            file.replace(self.path / name)

    def write_object(self, kind: str, data: bytes) -> str:
        return self.write_stream(kind, io.BytesIO(data), len(data))

    def write_stream(self, kind: str, source: IO[bytes], size: int) -> str:
        """Store a loose object without starting git. It stays uncompressed until it is packed."""
        chunk = f"{kind} {size}\0".encode()
        digest, deflate = hashlib.sha1(), zlib.compressobj(0)
        with self._draft() as file:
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
        """Store a commit with no time and no parent, so that equal contents give equal commits."""
        who = "Turnpike <> 0 +0000"
        commit = self.write_object("commit", f"tree {tree}\nauthor {who}\ncommitter {who}\n\nSnapshot\n".encode())
        self._note_complete(commit)
        return commit

    def has(self, commit: str) -> bool:
        """Whether this commit is here with all that it refers to."""
        return (self.path / "complete" / commit).exists()

    def packs_here(self, packs: Packs) -> int:
        """How many of a chain's packs need no download: those up to the last whose commit is here."""
        return max((at + 1 for at, pack in enumerate(packs) if self.has(pack.commit)), default=0)

    async def fetch(self, snapshot: Snapshot, blobs: Blobs) -> None:
        """Download the packs that are not here yet."""
        packs = snapshot.packs
        for pack in packs[await in_thread(self.packs_here, packs) :]:
            await self.download(pack, blobs)
            # Git completes a thin pack with a copy of each file that it changes, so the repo grows quickly.
            await self.repack_if_grown(pack.commit, *landmarks(packs))

    async def download(self, pack: Pack, blobs: Blobs) -> Path:
        """Add a pack whose forerunners are here, and return its file."""
        async with self.scratch() as file:
            if not await blobs.get(pack.blob, file):
                raise lost(f'"{pack.blob}" is missing from the blob store, whole or in part', BlobMissing)
            return await self._with_stored_index(pack, file, blobs) or await self._with_new_index(pack, file)

    def adopt(self, pack: Pack, file: Path, index: Path) -> Path | None:
        """Add a pack that has been indexed before, and return its file here. None if either file is damaged."""
        found = pack_files.checksum(index)
        if not found or pack.index not in (None, found):
            return None
        if (name := pack_files.indexed_by(index)) != pack_files.checksum(file):
            return None
        for part, source in (("pack", file), ("idx", index)):
            with self._draft() as draft:
                pack_files.link_or_copy(source, draft)
                draft.replace(self.packs / f"pack-{name}.{part}")
        self._note_complete(pack.commit)
        return self.packs / f"pack-{name}.pack"

    async def pack_changes(self, commit: str, since: str, file: Path) -> None:
        # --shallow lets `since` serve as a base for deltas although it is no ancestor.
        options = ("--revs", "--thin", "--shallow", "--delta-base-offset", "--stdout", "-q")
        await self.git_into(file, "pack-objects", *options, stdin=f"{commit}\n^{since}\n".encode())

    async def pack(self, objects: Iterable[str], *options: str) -> Path:
        """Add a pack of these objects to the repo, and return its file."""
        listed = "".join(f"{name}\n" for name in objects).encode()
        name = await self.git("pack-objects", "--delta-base-offset", "-q", *options, self.packs / "pack", stdin=listed)
        return self.packs / f"pack-{name.decode().strip()}.pack"

    async def pack_whole(self, *commits: str, beside: Sequence[Path] = ()) -> Path:
        """Pack all of these commits, less what the packs `beside` hold, and drop every other object."""
        pack = await self.pack(commits, "--revs", *(f"--keep-pack={file.name}" for file in beside))
        await in_thread(self._keep_only, commits, [pack, *beside])
        return pack

    async def repack_if_grown(self, *keep: str) -> None:
        """Repack to only these commits, once the objects take 1.5 times the space of the largest pack.

        The threshold keeps the repo near the size of what it must hold, and the cost of repacking in proportion to what
        was added.
        """
        if await in_thread(self._has_outgrown_its_pack):
            await self.pack_whole(*await in_thread(lambda: [commit for commit in keep if self.has(commit)]))

    async def _with_stored_index(self, pack: Pack, file: Path, blobs: Blobs) -> Path | None:
        if pack.index:
            async with self.scratch() as index:
                with suppress(BlobsUnavailable):  # S3 may answer so for a missing blob.
                    if await blobs.get(stored_index(pack.blob), index):
                        return await in_thread(self.adopt, pack, file, index)
        return None

    async def _with_new_index(self, pack: Pack, file: Path) -> Path:
        try:
            async with opened(file, "rb") as source:
                said = await self.git("index-pack", "--stdin", "--fix-thin", stdin=source)
        except GitFailed as error:
            # A report would make every session that shares the pack upload its own copy, so it takes proof.
            if pack.shared and await in_thread(pack_files.checksum, file) is not None:
                raise
            raise lost(f'"{pack.blob}" is damaged ({error})') from error
        await in_thread(self._note_complete, pack.commit)
        return self.packs / f"pack-{said.split()[1].decode()}.pack"

    def _has_outgrown_its_pack(self) -> bool:
        packed = [file.stat().st_size for file in self.packs.glob("*.pack")]
        loose = sum(file.stat().st_blocks * 512 for file in self.packs.parent.glob("??/*"))
        return sum(packed) + loose > 1.5 * max(packed, default=0) + MiB

    def _keep_only(self, commits: Iterable[str], packs: Iterable[Path]) -> None:
        kept = {*commits, *(pack.stem for pack in packs)}
        for file in (*(self.path / "complete").iterdir(), *(self.path / "tmp").iterdir(), *self.packs.iterdir()):
            if file.stem not in kept:
                remove(file)
        for directory in self.packs.parent.glob("??"):
            remove(directory)

    def _note_complete(self, commit: str) -> None:
        (self.path / "complete" / commit).touch()

    def _scratch_name(self) -> Path:
        return self.path / "tmp" / secrets.token_hex(8)

    @contextmanager
    def _draft(self) -> Iterator[Path]:
        file = self._scratch_name()
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)


def _paths_inside(listed: bytes) -> list[str]:
    paths = [path for path in split_paths(listed) if len(path) <= _MAX_PATH_CHARACTERS]
    slashed = b"/" + listed.replace(b"\0", b"/")
    return list(filter(is_inside, paths)) if any(odd in slashed for odd in (b"//", b"/./", b"/../")) else paths
