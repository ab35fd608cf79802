"""Transcripts on disk: making the local files equal the stored ones, and finding what they have gained since."""

import asyncio
import mmap
import os
import zlib
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO

import zstandard

from turnpike_core.errors import TranscriptLost, TranscriptTooLarge
from turnpike_core.settings import MiB
from turnpike_core.store.keys import SessionKey
from turnpike_core.store.transcripts import Manifest, StoredFile, TranscriptChange, Transcripts
from turnpike_functions.agents.base import Agent

_CHUNK_BYTES = 4 * MiB
_TAIL_BYTES = 1024
_AFRESH = "send new_conversation: true to go on without it"


async def restore(
    agent: Agent, transcripts: Transcripts, session: SessionKey, native_id: str, manifest: Manifest
) -> None:
    """Make the conversation's files under the agent's home equal the stored ones."""
    if not manifest:
        raise TranscriptLost(f"the transcript of conversation {native_id} is no longer in Redis; {_AFRESH}")
    for name in await asyncio.to_thread(_keep_what_agrees, agent, native_id, manifest):
        await download(
            transcripts.chunks(session, name, manifest[name].chunks), local_path(agent, name), manifest[name]
        )


def local_path(agent: Agent, name: str) -> Path:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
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
    partial = path.with_name(f".{path.name}.tmp.{os.getpid()}")
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            crc = 0
            async for some in chunks:
                crc = await asyncio.to_thread(_unpack, some, file, crc)
            if (file.tell(), crc) != (stored.size, stored.crc):
                raise TranscriptLost(f"the stored transcript file {path.name} is incomplete; {_AFRESH}")
        partial.replace(path)
    except zstandard.ZstdError:
        raise TranscriptLost(f"the stored transcript file {path.name} is damaged; {_AFRESH}") from None
    finally:
        partial.unlink(missing_ok=True)


def _unpack(chunks: list[bytes], file: BinaryIO, crc: int) -> int:
    decompressor = zstandard.ZstdDecompressor()
    for chunk in chunks:
        file.write(data := decompressor.decompress(chunk))
        crc = zlib.crc32(data, crc)
    return crc


def _keep_what_agrees(agent: Agent, native_id: str, manifest: Manifest) -> list[str]:
    """Remove all that is here and not stored, such as the end of a lost turn. Returns the files to download."""
    for name in set(agent.transcript_files(native_id)) - manifest.keys():
        (agent.home / name).unlink(missing_ok=True)
    missing = []
    for name, stored in manifest.items():
        if not begins_with(path := local_path(agent, name), stored):
            missing.append(name)
        elif path.stat().st_size > stored.size:
            os.truncate(path, stored.size)
    return missing


@dataclass(frozen=True, slots=True)
class _Seen:
    """How a file looked when it was last read: enough to tell that it is unchanged, or has only grown."""

    stamp: tuple[int, int, int]
    tail: bytes


@dataclass
class Growth:
    change: TranscriptChange
    seen: dict[str, _Seen] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.change.files or self.change.replace)


class Mirror:
    """Follows a conversation's files from their stored state: whole lines of `.jsonl` files, and other files whole.

    Its methods read the disk, so they belong in a thread.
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

    def growth(self, native_id: str | None, *, whole: bool = False, final: bool = False) -> Growth:
        """What is not stored yet; with `whole`, everything. A new conversation replaces the old once it has a file.

        `final` says that it will get none in this turn, and is to replace the old one all the same.
        """
        native_id = native_id or self._native_id
        names = self._agent.transcript_files(native_id) if native_id else []
        is_new = native_id != self._native_id
        if not names:
            return Growth(TranscriptChange(replace=is_new and final and self._native_id is not None))
        growth = Growth(TranscriptChange(native_id, replace=whole or is_new))
        for name in names:
            with suppress(FileNotFoundError):
                self._read(name, growth)
        return growth

    def has(self, mark: bytes, growth: Growth) -> bool:
        """Whether `mark` is among the bytes that this turn has added, once `growth` is stored."""
        for name, stored in self._after(growth).items():
            start = self._turn_began.get(name, StoredFile()).size
            if name.endswith(".jsonl") and stored.size > start:
                with (
                    suppress(FileNotFoundError, ValueError),
                    (self._agent.home / name).open("rb") as file,
                    mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
                ):
                    if data.rfind(mark, start, stored.size) >= 0:
                        return True
        return False

    def stored(self, growth: Growth) -> None:
        self._manifest = self._after(growth)
        self._seen = growth.seen if growth.change.replace else self._seen | growth.seen
        if growth.change.replace:
            self._native_id = growth.change.native_id

    def _after(self, growth: Growth) -> Manifest:
        return growth.change.files if growth.change.replace else self._manifest | growth.change.files

    def _read(self, name: str, growth: Growth) -> None:
        path, change = self._agent.home / name, growth.change
        stored, seen = (None, None) if change.replace else (self._manifest.get(name), self._seen.get(name))
        if seen and seen.stamp == _stamp(path.stat()):
            return
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            by_line = name.endswith(".jsonl")
            end = _end_of_last_line(file, status.st_size) if by_line else status.st_size
            grew = by_line and stored and seen and end >= stored.size and _tail(file, stored.size) == seen.tail
            base = stored if grew and stored else StoredFile()
            self._check_size(growth, name, end)
            chunks, size, crc = [], base.size, base.crc
            for piece in _pieces(file, base.size, end):
                chunks.append(zstandard.compress(piece))
                size, crc = size + len(piece), zlib.crc32(piece, crc)
            growth.seen[name] = _Seen(_stamp(status), _tail(file, size))
        if not stored or (size, crc) != (stored.size, stored.crc):
            change.files[name] = StoredFile(size, crc, base.chunks + len(chunks))
            change.first_chunks[name] = base.chunks
            change.chunks += chunks

    def _check_size(self, growth: Growth, name: str, size: int) -> None:
        total = size + sum(stored.size for other, stored in self._after(growth).items() if other != name)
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


def _end_of_last_line(file: BinaryIO, size: int) -> int:
    """A line that is still being written, or was torn by a full disk, is left out."""
    while size:
        start = max(0, size - 65536)
        if (newline := os.pread(file.fileno(), size - start, start).rfind(b"\n")) >= 0:
            return start + newline + 1
        size = start
    return 0
