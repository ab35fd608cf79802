"""Stored transcripts: files as numbered, compressed chunks, and a manifest that says what each file should be."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from turnpike_core.runtime.retries import FOREVER
from turnpike_core.store.database import Database
from turnpike_core.store.keys import SessionKey
from turnpike_core.values.jsonio import JsonObject

_CHUNKS_AT_ONCE = 128
_ENTRY = re.compile(r"([0-9]{1,14}):([0-9]{1,10}):([0-9]{1,14})")


@dataclass(frozen=True, slots=True)
class StoredFile:
    size: int = 0
    crc: int = 0
    chunks: int = 0


Manifest = dict[str, StoredFile]
# Stands for an entry that cannot be read. No file equals it, so the fault shows only when the file is needed.
DAMAGED = StoredFile(size=-1)


@dataclass
class TranscriptChange:
    native_id: str | None = None
    replace: bool = False
    """Drop all that is stored first."""
    files: Manifest = field(default_factory=dict)
    first_chunks: dict[str, int] = field(default_factory=dict)
    """For each of `files`, the number of its first chunk in `chunks`."""
    chunks: list[bytes] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    """Stored files that the agent has deleted, or moved to one of `files`."""

    def args(self) -> JsonObject:
        files = [
            {"name": name, "size": f.size, "crc": f.crc, "chunks": f.chunks, "first_chunk": self.first_chunks[name]}
            for name, f in self.files.items()
        ]
        return {"native_id": self.native_id, "replace": self.replace, "files": files, "dropped": self.dropped}


def parse_manifest(fields: dict[str, str]) -> Manifest:
    return {name: _parse_entry(entry) for name, entry in fields.items()}


def _parse_entry(entry: str) -> StoredFile:
    stored = StoredFile(*map(int, match.groups())) if (match := _ENTRY.fullmatch(entry)) else DAMAGED
    return stored if stored.chunks <= stored.size else DAMAGED


class Transcripts:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def chunks(self, session: SessionKey, name: str, count: int) -> AsyncIterator[list[bytes]]:
        """A file's chunks in order, some at a time. It ends early at one that is missing."""
        for start in range(0, count, _CHUNKS_AT_ONCE):
            found = await self._read(
                session, [f"{name}:{n}" for n in range(start, min(count, start + _CHUNKS_AT_ONCE))]
            )
            if None in found:
                return
            yield [chunk for chunk in found if isinstance(chunk, bytes)]

    async def _read(self, session: SessionKey, fields: list[str]) -> list[bytes | str | None]:
        key = self._db.key("transcript", session)
        return list(await self._db.command(lambda redis: redis.hmget(key, fields), patience=FOREVER))
