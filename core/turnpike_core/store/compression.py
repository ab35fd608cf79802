"""Moving the events of settled turns from their streams into blocks, one block at a time."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Annotated

from turnpike_core.runtime.threads import in_thread
from turnpike_core.store import blocks
from turnpike_core.store.blocks import EntryHead
from turnpike_core.store.database import Database
from turnpike_core.store.effects import FeedName
from turnpike_core.store.keys import SessionKey
from turnpike_core.store.scripts import LuaList, script, stored_as
from turnpike_core.values.units import MiB

# A block is read whole for any one of its events. An event that is larger than this has a block to itself.
BLOCK_BYTES, BLOCK_EVENTS = 2 * MiB, 1000
_WAIT_MS = 1000  # By then the sinks have mostly had the events, and need not decompress them.
_COPIES = 4  # An event is in memory as a reply, parsed, joined with its head, and compressed.

MakeRoom = Callable[[int], Awaitable[AbstractContextManager[object, None]]]
"""Waits until so many bytes of memory may be used."""


async def unlimited(size: int) -> AbstractContextManager[object, None]:
    return nullcontext()


@dataclass(frozen=True)
class _Span:
    """What a block takes of one feed."""

    epoch: str
    first: int
    next: int
    last_at: int


@dataclass(frozen=True)
class _NextBlock:
    needs_bytes: int = 0
    spans: dict[FeedName, _Span] = field(default_factory=dict)
    heads: list[tuple[FeedName, EntryHead]] = field(default_factory=list)
    data: Annotated[list[bytes], stored_as("attached")] = field(default_factory=list)


@dataclass(frozen=True)
class _Stored:
    more: bool
    """Whether the block was stored, and further events follow it."""


@dataclass(frozen=True)
class _Due:
    sessions: LuaList[SessionKey]


@script("uncompressed.lua")
def _uncompressed(*, wait_ms: int) -> _Due: ...


@script("next_block.lua", reads="a feed")
def _next_block(*, session: SessionKey, count: int, max_bytes: int) -> _NextBlock: ...


@script("store_block.lua")
def _store_block(block: bytes, /, *, session: SessionKey, spans: Mapping[FeedName, _Span], size: int) -> _Stored: ...


class Compression:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def due(self) -> list[SessionKey]:
        """Some of the sessions that have events to compress. Those that are left so come up again after a minute."""
        return (await self._db.run(_uncompressed(wait_ms=_WAIT_MS), patience=0)).sessions

    async def compress(self, session: SessionKey, make_room: MakeRoom = unlimited) -> None:
        """Compress all events of a format-2 session but its live turn's, or stop where another writer gets ahead."""
        while True:
            found = await self._read(session, BLOCK_BYTES)
            with await make_room(_COPIES * found.needs_bytes):
                if found.needs_bytes:
                    found = await self._read(session, found.needs_bytes)
                if not (found.heads and await self._store(session, found)):
                    return

    async def _read(self, session: SessionKey, max_bytes: int) -> _NextBlock:
        return await self._db.run(_next_block(session=session, count=BLOCK_EVENTS, max_bytes=max_bytes))

    async def _store(self, session: SessionKey, found: _NextBlock) -> bool:
        entries = [(feed, head.entry(data)) for (feed, head), data in zip(found.heads, found.data, strict=True)]
        block, size = await in_thread(blocks.compress, entries)
        return (await self._db.run(_store_block(block, session=session, spans=found.spans, size=size))).more
