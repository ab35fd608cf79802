"""Finding what a conversation's files have gained since they were stored."""

import os
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

import zstandard

from turnpike_core.errors import TranscriptNotSaved, TranscriptTooLarge
from turnpike_core.runtime.files import open_regular, stamp
from turnpike_core.snapshots.git import printable_path
from turnpike_core.store.transcripts import Manifest, StoredFile, TranscriptChange
from turnpike_core.values.text import quoted
from turnpike_functions.agents.driver import Driver
from turnpike_functions.transcripts.files import CHUNK_BYTES, REMEDY, pieces, reading_transcript, stays_inside

_TAIL_BYTES = 1024
_MAX_SANDBOX_FILES = 20_000  # Each has an entry in Redis, even if it is empty.


@dataclass(frozen=True, slots=True)
class _LastRead:
    """How a file looked when it was last read: enough to tell that it is unchanged, or has only grown."""

    stamp: tuple[int, int, int]
    tail: bytes

    def continues_in(self, file: BinaryIO, size: int) -> bool:
        """Whether `file` is the file that was read, and its bytes just before `size` are unchanged."""
        return os.fstat(file.fileno()).st_ino == self.stamp[0] and _tail(file, size) == self.tail


@dataclass
class TranscriptGrowth:
    """What a conversation's files have gained since they were last stored. It is false if there is nothing."""

    change: TranscriptChange
    last_read: dict[str, _LastRead] = field(default_factory=dict)
    size: int = 0
    """The bytes in all the conversation's files, once the change is stored."""
    unfinished: int = 0
    """The bytes that were passed over after the last lines of its logs."""

    def __bool__(self) -> bool:
        return bool(self.change.files or self.change.dropped or self.change.replace)


class Mirror:
    """Tracks which bytes of a conversation's files are stored: `.jsonl` logs by whole lines, and other files whole.

    Call `growth`, store its change, and then call `stored`. The mirror also follows files that are moved or deleted.
    The constructor, `begin_turn`, `growth`, `has` and `gains` read the disk, so call them in a thread.
    """

    def __init__(self, driver: Driver, native_id: str | None, manifest: Manifest, max_bytes: int) -> None:
        self._driver, self._native_id, self._max_bytes = driver, native_id, max_bytes
        self._manifest = dict(manifest)
        self._last_read: dict[str, _LastRead] = {}
        self._manifest_at_turn_start = self._manifest
        for name, stored in manifest.items():
            with open_regular(driver.home / name) as file:
                self._last_read[name] = _LastRead(stamp(os.fstat(file.fileno())), _tail(file, stored.size))

    def begin_turn(self) -> bool:
        """Start another turn of the same process. Returns False if a stored file has since shrunk or gone."""
        self._manifest_at_turn_start = self._manifest
        try:
            return all((self._driver.home / name).stat().st_size >= f.size for name, f in self._manifest.items())
        except OSError:
            return False

    @reading_transcript()
    def growth(self, native_id: str | None, *, whole: bool = False, final: bool = False) -> TranscriptGrowth:
        """Read what is not stored yet, or with `whole`, everything.

        A new conversation replaces the stored one only once it has a file. With `final`, which marks the turn's last
        call, it replaces the stored one even if it has no file.
        """
        native_id = native_id or self._native_id
        names = self._driver.transcript_files(native_id) if native_id else []
        is_new = native_id != self._native_id
        if not names:
            return TranscriptGrowth(TranscriptChange(replace=is_new and final and self._native_id is not None))
        self._check_names(names)
        growth = TranscriptGrowth(TranscriptChange(native_id, replace=whole or is_new))
        if not growth.change.replace:
            unlisted = self._manifest.keys() - set(names)
            growth.change.dropped = sorted(name for name in unlisted if not (self._driver.home / name).exists())
        growth.size = sum(stored.size for stored in self._manifest_after(growth).values())
        for name in names:
            with suppress(FileNotFoundError):
                self._read(name, growth)
        # A listing made while the agent moves a file may miss it in both places, so only a stable one counts.
        if growth.change.dropped and not self._listing_is_stable(native_id, names, growth):
            growth.change.dropped = []
        return growth

    def has(self, mark: bytes, growth: TranscriptGrowth) -> bool:
        """Whether `mark` is in the lines that this turn has added to a `.jsonl` file, once `growth` is stored."""
        return self._has(mark, self._manifest_at_turn_start, self._manifest_after(growth))

    def gains(self, mark: bytes, growth: TranscriptGrowth) -> bool:
        """Whether `mark` is in the lines that `growth` itself stores."""
        continued = {name: self._manifest[name] for name, first in growth.change.first_chunks.items() if first}
        return self._has(mark, continued, growth.change.files)

    def stored(self, growth: TranscriptGrowth) -> None:
        """Record that the store has accepted `growth`."""
        self._manifest = self._manifest_after(growth)
        reads = self._last_read | growth.last_read
        self._last_read = {name: read for name, read in reads.items() if name in self._manifest}
        if growth.change.replace:
            self._native_id = growth.change.native_id

    @reading_transcript()
    def _has(self, mark: bytes, before: Manifest, after: Manifest) -> bool:
        for name, stored in after.items():
            start = before.get(name, StoredFile()).size
            if name.endswith(".jsonl") and stored.size > start:
                with suppress(FileNotFoundError), open_regular(self._driver.home / name) as file:
                    if _contains(file, mark, start, stored.size):
                        return True
        return False

    def _manifest_after(self, growth: TranscriptGrowth) -> Manifest:
        change, dropped = growth.change, set(growth.change.dropped)
        kept = {} if change.replace else {name: f for name, f in self._manifest.items() if name not in dropped}
        return kept | change.files

    def _listing_is_stable(self, native_id: str | None, names: list[str], growth: TranscriptGrowth) -> bool:
        unmoved = native_id is not None and self._driver.transcript_files(native_id) == names
        return unmoved and self._manifest_after(growth).keys() >= set(names)

    def _read(self, name: str, growth: TranscriptGrowth) -> None:
        path, change = self._driver.home / name, growth.change
        stored, last_read = (None, None) if change.replace else (self._manifest.get(name), self._last_read.get(name))
        if last_read and last_read.stamp == stamp(path.stat()):
            return
        with open_regular(path) as file:
            status = os.fstat(file.fileno())
            is_log = name.endswith(".jsonl")
            if status.st_size + growth.unfinished > 2 * self._max_bytes:  # A sparse file could be searched for ever.
                self._check_size(status.st_size + growth.unfinished)
            end = _end_of_last_line(file, status.st_size) if is_log else status.st_size
            growth.unfinished += status.st_size - end
            grew = is_log and stored and last_read and end >= stored.size and last_read.continues_in(file, stored.size)
            base = stored if grew and stored else StoredFile()
            growth.size += end - (stored.size if stored else 0)
            self._check_size(growth.size)
            chunks, size, crc = [], base.size, base.crc
            for piece in pieces(file, base.size, end):
                chunks.append(zstandard.compress(piece))
                size, crc = size + len(piece), zlib.crc32(piece, crc)
            growth.last_read[name] = _LastRead(stamp(status), _tail(file, size))
        if not stored or (size, crc) != (stored.size, stored.crc):
            change.files[name] = StoredFile(size, crc, base.chunks + len(chunks))
            change.first_chunks[name] = base.chunks
            change.chunks += chunks

    def _check_names(self, names: list[str]) -> None:
        """A driver may have taken a name from what its agent wrote."""
        if len(names) > _MAX_SANDBOX_FILES and self._driver.is_sandboxed:
            raise TranscriptTooLarge(f"the session's transcript has more than {_MAX_SANDBOX_FILES:,} files; {REMEDY}")
        for name in names:
            if name not in self._manifest and not (stays_inside(name) and printable_path(name) == name):
                raise TranscriptNotSaved(
                    f"the agent's transcript has the file {quoted(printable_path(name))}, which is outside its home or "
                    "is not named in UTF-8"
                )

    def _check_size(self, total: int) -> None:
        if total > self._max_bytes:
            raise TranscriptTooLarge(
                f"the session's transcript has grown to {total} bytes, and max_transcript_bytes is {self._max_bytes}; "
                f"raise the limit, or {REMEDY}"
            )


def _tail(file: BinaryIO, end: int) -> bytes:
    return os.pread(file.fileno(), min(end, _TAIL_BYTES), max(0, end - _TAIL_BYTES))


def _contains(file: BinaryIO, mark: bytes, start: int, end: int) -> bool:
    """Search a range of the file. It is read and not mapped, because truncating a mapped file raises SIGBUS."""
    offsets = reversed(range(start, end, CHUNK_BYTES))
    return any(mark in os.pread(file.fileno(), min(CHUNK_BYTES + len(mark), end - at), at) for at in offsets)


def _end_of_last_line(file: BinaryIO, size: int) -> int:
    """The offset after the last newline, which omits a line that is being written or was torn by a full disk."""
    while size:
        start = max(0, size - 65536)
        if (newline := os.pread(file.fileno(), size - start, start).rfind(b"\n")) >= 0:
            return start + newline + 1
        size = start
    return 0
