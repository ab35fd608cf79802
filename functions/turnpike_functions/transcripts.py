"""Transcripts on disk: making the local files equal the stored ones, and finding what they have gained since."""

import errno
import os
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import zstandard

from turnpike_core.errors import TranscriptLost, TranscriptTooLarge
from turnpike_core.runtime.threads import in_thread
from turnpike_core.store.keys import SessionKey
from turnpike_core.store.transcripts import DAMAGED, Manifest, StoredFile, TranscriptChange, Transcripts
from turnpike_core.values.text import quoted
from turnpike_core.values.units import MiB
from turnpike_functions.agents.base import Agent

_CHUNK_BYTES = 4 * MiB
_TAIL_BYTES = 1024
_NO_SUCH_NAME = (errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EEXIST)
_AFRESH = "send new_conversation: true to go on without it"


async def restore(
    agent: Agent, transcripts: Transcripts, session: SessionKey, native_id: str, manifest: Manifest
) -> None:
    """Make the conversation's files under the agent's home equal the stored ones."""
    if not manifest:
        raise TranscriptLost(f"the transcript of conversation {native_id} is no longer in Redis; {_AFRESH}")
    try:
        for name in await in_thread(_keep_what_agrees, agent, native_id, manifest):
            stored = manifest[name]
            await download(transcripts.chunks(session, name, stored.chunks), local_path(agent, name), stored)
    except OSError as error:
        if error.errno not in _NO_SUCH_NAME:
            raise
        raise TranscriptLost(
            f"the stored transcript names a file that cannot be made ({error.strerror}); {_AFRESH}"
        ) from None


def local_path(agent: Agent, name: str) -> Path:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise TranscriptLost(f"the stored transcript names a file outside the agent's home; {_AFRESH}")
    return agent.home / name


def begins_with(path: Path, stored: StoredFile) -> bool:
    """Whether the file holds the stored bytes, perhaps with more after them."""
    crc = size = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        for piece in _pieces(file, 0, stored.size):
            crc, size = zlib.crc32(piece, crc), size + len(piece)
        return (size, crc) == (stored.size, stored.crc)
    return False


async def download(chunks: AsyncIterator[list[bytes]], path: Path, stored: StoredFile) -> None:
    partial, found = path.with_name(f".{path.name}.tmp.{os.getpid()}"), StoredFile()
    try:
        await in_thread(_create, partial)
        async for some in chunks:
            found = await in_thread(_unpack, some, partial, found)
        if (found.size, found.crc) != (stored.size, stored.crc):
            raise TranscriptLost(f"the stored transcript file {quoted(path.name)} is incomplete; {_AFRESH}")
        await in_thread(partial.replace, path)
    except BaseException as error:
        await in_thread(partial.unlink, missing_ok=True)
        if isinstance(error, zstandard.ZstdError):
            raise _damaged(path.name) from None
        raise


def _damaged(name: str) -> TranscriptLost:
    return TranscriptLost(f"the stored transcript file {quoted(name)} is damaged; {_AFRESH}")


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))


def _unpack(chunks: list[bytes], path: Path, so_far: StoredFile) -> StoredFile:
    decompressor, size, crc = zstandard.ZstdDecompressor(), so_far.size, so_far.crc
    with path.open("ab") as file:
        for chunk in chunks:
            # The decompressor allocates whatever size a chunk claims to have.
            if zstandard.frame_content_size(chunk) > _CHUNK_BYTES:
                raise zstandard.ZstdError
            file.write(data := decompressor.decompress(chunk))
            size, crc = size + len(data), zlib.crc32(data, crc)
    return StoredFile(size, crc)


def _keep_what_agrees(agent: Agent, native_id: str, manifest: Manifest) -> list[str]:
    """Remove what is here and out of date, such as the end of a lost turn. Returns the files to download."""
    paths = {name: local_path(agent, name) for name in manifest}
    for name, stored in manifest.items():
        if stored == DAMAGED:
            raise _damaged(name)
    for name in _outdated(agent.transcript_files(native_id), manifest):
        (agent.home / name).unlink(missing_ok=True)
    missing = []
    for name, stored in manifest.items():
        if not begins_with(paths[name], stored):
            missing.append(name)
        elif paths[name].stat().st_size > stored.size:
            os.truncate(paths[name], stored.size)
    return missing


def _outdated(names: list[str], manifest: Manifest) -> Iterator[str]:
    """The local files that the stored conversation has done without, or has moved.

    Older releases did not store every folder. A file in a folder that is not stored may be the only copy, so it stays.
    """
    stored = [PurePosixPath(name) for name in manifest]
    folders, base_names = {path.parent for path in stored}, {path.name for path in stored}
    for name in set(names) - manifest.keys():
        path = PurePosixPath(name)
        if path.suffix == ".jsonl" or path.parent in folders or path.name in base_names:
            yield name


@dataclass(frozen=True, slots=True)
class _Seen:
    """How a file looked when it was last read: enough to tell that it is unchanged, or has only grown."""

    stamp: tuple[int, int, int]
    tail: bytes

    def continues_in(self, file: BinaryIO, size: int) -> bool:
        """Whether `file` is the same one, and still ends as it did at `size`."""
        return os.fstat(file.fileno()).st_ino == self.stamp[0] and _tail(file, size) == self.tail


@dataclass
class TranscriptGrowth:
    change: TranscriptChange
    seen: dict[str, _Seen] = field(default_factory=dict)
    size: int = 0
    """Of all the conversation's files, once the change is stored."""

    def __bool__(self) -> bool:
        return bool(self.change.files or self.change.dropped or self.change.replace)


class Mirror:
    """Follows a conversation's files from their stored state: whole lines of `.jsonl` files, and other files whole.

    It follows files that are rewritten, moved or deleted too. Its methods read the disk, so they belong in a thread.
    """

    def __init__(self, agent: Agent, native_id: str | None, manifest: Manifest, max_bytes: int) -> None:
        self._agent, self._native_id, self._max_bytes = agent, native_id, max_bytes
        self._manifest = dict(manifest)
        self._seen: dict[str, _Seen] = {}
        self._turn_began = self._manifest
        for name, stored in manifest.items():
            with (agent.home / name).open("rb") as file:
                self._seen[name] = _Seen(_stamp(os.fstat(file.fileno())), _tail(file, stored.size))

    def begin_turn(self) -> bool:
        """For another turn of the same process. False if the files have been taken away meanwhile."""
        self._turn_began = self._manifest
        try:
            return all((self._agent.home / name).stat().st_size >= f.size for name, f in self._manifest.items())
        except OSError:
            return False

    def growth(self, native_id: str | None, *, whole: bool = False, final: bool = False) -> TranscriptGrowth:
        """What is not stored yet; with `whole`, everything. A new conversation replaces the old once it has a file.

        `final` says that it will get none in this turn, and is to replace the old one all the same.
        """
        native_id = native_id or self._native_id
        names = self._agent.transcript_files(native_id) if native_id else []
        is_new = native_id != self._native_id
        if not names:
            return TranscriptGrowth(TranscriptChange(replace=is_new and final and self._native_id is not None))
        growth = TranscriptGrowth(TranscriptChange(native_id, replace=whole or is_new))
        if not growth.change.replace:
            unlisted = self._manifest.keys() - set(names)
            growth.change.dropped = sorted(name for name in unlisted if not (self._agent.home / name).exists())
        growth.size = sum(stored.size for stored in self._after(growth).values())
        for name in names:
            with suppress(FileNotFoundError):
                self._read(name, growth)
        # While the agent is moving its files, a listing may have them in neither place. Then they are dropped later.
        if growth.change.dropped and not self._has_all(native_id, names, growth):
            growth.change.dropped = []
        return growth

    def has(self, mark: bytes, growth: TranscriptGrowth) -> bool:
        """Whether `mark` is among the bytes that this turn has added, once `growth` is stored."""
        for name, stored in self._after(growth).items():
            start = self._turn_began.get(name, StoredFile()).size
            if name.endswith(".jsonl") and stored.size > start:
                with suppress(FileNotFoundError), (self._agent.home / name).open("rb") as file:
                    if _holds(file, mark, start, stored.size):
                        return True
        return False

    def stored(self, growth: TranscriptGrowth) -> None:
        self._manifest = self._after(growth)
        self._seen = {name: seen for name, seen in (self._seen | growth.seen).items() if name in self._manifest}
        if growth.change.replace:
            self._native_id = growth.change.native_id

    def _after(self, growth: TranscriptGrowth) -> Manifest:
        change, dropped = growth.change, set(growth.change.dropped)
        kept = {} if change.replace else {name: f for name, f in self._manifest.items() if name not in dropped}
        return kept | change.files

    def _has_all(self, native_id: str | None, names: list[str], growth: TranscriptGrowth) -> bool:
        unmoved = native_id is not None and self._agent.transcript_files(native_id) == names
        return unmoved and self._after(growth).keys() >= set(names)

    def _read(self, name: str, growth: TranscriptGrowth) -> None:
        path, change = self._agent.home / name, growth.change
        stored, seen = (None, None) if change.replace else (self._manifest.get(name), self._seen.get(name))
        if seen and seen.stamp == _stamp(path.stat()):
            return
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            by_line = name.endswith(".jsonl")
            end = _end_of_last_line(file, status.st_size) if by_line else status.st_size
            grew = by_line and stored and seen and end >= stored.size and seen.continues_in(file, stored.size)
            base = stored if grew and stored else StoredFile()
            growth.size += end - (stored.size if stored else 0)
            self._check_size(growth.size)
            chunks, size, crc = [], base.size, base.crc
            for piece in _pieces(file, base.size, end):
                chunks.append(zstandard.compress(piece))
                size, crc = size + len(piece), zlib.crc32(piece, crc)
            growth.seen[name] = _Seen(_stamp(status), _tail(file, size))
        if not stored or (size, crc) != (stored.size, stored.crc):
            change.files[name] = StoredFile(size, crc, base.chunks + len(chunks))
            change.first_chunks[name] = base.chunks
            change.chunks += chunks

    def _check_size(self, total: int) -> None:
        if total > self._max_bytes:
            raise TranscriptTooLarge(
                f"the session's transcript has grown to {total} bytes, and max_transcript_bytes is {self._max_bytes}; "
                f"raise the limit, or {_AFRESH}"
            )


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _tail(file: BinaryIO, end: int) -> bytes:
    return os.pread(file.fileno(), min(end, _TAIL_BYTES), max(0, end - _TAIL_BYTES))


def _pieces(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    while start < end and (piece := os.pread(file.fileno(), min(_CHUNK_BYTES, end - start), start)):
        start += len(piece)
        yield piece


def _holds(file: BinaryIO, mark: bytes, start: int, end: int) -> bool:
    """The file is read and not mapped, since a map would end the handler with SIGBUS if the agent truncated it."""
    offsets = reversed(range(start, end, _CHUNK_BYTES))
    return any(mark in os.pread(file.fileno(), min(_CHUNK_BYTES + len(mark), end - at), at) for at in offsets)


def _end_of_last_line(file: BinaryIO, size: int) -> int:
    """A line that is still being written, or was torn by a full disk, is left out."""
    while size:
        start = max(0, size - 65536)
        if (newline := os.pread(file.fileno(), size - start, start).rfind(b"\n")) >= 0:
            return start + newline + 1
        size = start
    return 0
