"""One file of a transcript on disk: its place, its checksum, and replacing text in it. All of this blocks."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from turnpike_core.errors import TranscriptLost, TranscriptNotSaved
from turnpike_core.runtime.files import FULL_DISK, open_regular
from turnpike_core.store.transcripts import StoredFile
from turnpike_core.values.units import KiB, MiB

CHUNK_BYTES = 4 * MiB
REMEDY = "send new_conversation: true to go on without it"

_REPLACED_AT_ONCE = 64 * KiB  # This stays in the processor's cache from one pair to the next.


@contextmanager
def reading_transcript() -> Iterator[None]:
    """Name the failure to read what an agent has written. A full disk keeps its own error."""
    try:
        yield
    except (OSError, RecursionError) as error:
        if getattr(error, "errno", None) in FULL_DISK:
            raise
        raise TranscriptNotSaved(
            f"the agent's transcript could not be read ({error}); its files must be plain ones, which the handler can "
            "read. The next turn goes on from what was stored"
        ) from error


def stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or "\0" in name)


def path_in(folder: Path, name: str) -> Path:
    """The place of a stored file under an agent's home, or under a folder that stands in for one."""
    if not stays_inside(name):
        raise TranscriptLost(f"the stored transcript names a file outside the agent's home; {REMEDY}")
    return folder / name


def create(path: Path) -> BinaryIO:
    """An empty file that only this user can read."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    return open_regular(path, "wb")


def pieces(file: BinaryIO, start: int, end: int, size: int = CHUNK_BYTES) -> Iterator[bytes]:
    while start < end and (piece := os.pread(file.fileno(), min(size, end - start), start)):
        start += len(piece)
        yield piece


def begins_with(path: Path, stored: StoredFile) -> bool:
    """Whether the file holds the stored bytes, perhaps with more after them."""
    crc = size = 0
    with suppress(FileNotFoundError), open_regular(path) as file:
        for piece in pieces(file, 0, stored.size):
            crc, size = zlib.crc32(piece, crc), size + len(piece)
        return (size, crc) == (stored.size, stored.crc)
    return False


def replace_in(path: Path, pairs: Sequence[tuple[str, str]]) -> StoredFile:
    """Apply each pair in turn to the whole file, and return its new size and CRC."""
    crc = size = 0
    with open_regular(path) as old:
        path.unlink()
        with create(path) as new:
            for piece in replaced(pieces(old, 0, os.fstat(old.fileno()).st_size, _REPLACED_AT_ONCE), pairs):
                new.write(piece)
                crc, size = zlib.crc32(piece, crc), size + len(piece)
    return StoredFile(size, crc)


def replaced(stream: Iterable[bytes], pairs: Sequence[tuple[str, str]]) -> Iterator[bytes]:
    """What `bytes.replace` with each pair in turn would make of the whole stream, wherever its pieces are cut."""
    replacers = [_Replacer(old.encode(), new.encode()) for old, new in pairs if old]
    for piece in stream:
        for replacer in replacers:
            piece = replacer.feed(piece)
        yield piece
    rest = b""
    for replacer in replacers:
        rest = replacer.feed(rest) + replacer.held
    yield rest


class _Replacer:
    def __init__(self, old: bytes, new: bytes) -> None:
        self._old, self._new = old, new
        self.held = b""
        """The end of the stream so far, in which an occurrence may begin."""

    def feed(self, piece: bytes) -> bytes:
        *before, last = (self.held + piece).split(self._old)
        settled = max(0, len(last) - len(self._old) + 1)
        self.held = last[settled:]
        return self._new.join((*before, last[:settled]))
