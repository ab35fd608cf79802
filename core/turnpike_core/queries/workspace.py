"""The files of a session's workspace, and their changes: as last saved, or as one of its turns left them."""

import base64
import codecs
import zlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from turnpike_core.contract.names import spelled
from turnpike_core.contract.queries import DirectoryQuery, FileQuery, WorkspaceQuery
from turnpike_core.contract.replies import DiffReply, DirectoryEntry, DirectoryReply, FileReply
from turnpike_core.errors import InvalidRequest, NotRestorable, UnknownCursor, UnknownSession, WorkspaceLost
from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots import Snapshot
from turnpike_core.snapshots.cache import PackCache
from turnpike_core.snapshots.changes import compare
from turnpike_core.snapshots.files import Entry, Files, Reserve, no_limit
from turnpike_core.snapshots.layers import Owner
from turnpike_core.snapshots.objects import Objects
from turnpike_core.store import Store
from turnpike_core.store.keys import session_key
from turnpike_core.store.missing import missing_session
from turnpike_core.values import jsonio
from turnpike_core.values.text import quoted
from turnpike_core.values.units import KiB, MiB

T = TypeVar("T")

_ENVELOPE_BYTES = 4 * KiB  # This covers the frame, a cursor and a reply's small fields.
_LIST_BYTES = 2 * MiB


class Span(NamedTuple):
    """The snapshots that a query is about. None stands for a workspace that is empty, or that had not yet begun."""

    before: Snapshot | None
    after: Snapshot | None


async def read_workspace(
    store: Store, agent: str, query: WorkspaceQuery, read: Callable[[Span], Awaitable[T]], *, changes: bool = False
) -> T:
    """Apply `read` to the query's snapshots. Only a turn's `changes` have a `before`."""
    span = await _span(store, agent, query, changes)
    while True:
        try:
            return await read(span)
        except WorkspaceLost:  # Meanwhile a turn may have compacted the blobs, or the session may have been deleted.
            tried, span = span, await _span(store, agent, query, changes)
            if span == tried:
                raise


async def _span(store: Store, agent: str, query: WorkspaceQuery, changes: bool) -> Span:
    named = f"session {quoted(query.session_id)}"
    if query.turn_id is None:
        session = await store.sessions.read(session_key(agent, query.session_id))
        if session.record is None:
            raise missing_session(query.session_id, session.expired_at_ms)
        if session.snapshot is None and session.record.cwd:
            raise UnknownSession(f"{named} has no workspace: it works in {quoted(session.record.cwd)} on its handler")
        return Span(None, _decoded(session.snapshot))
    named = f"turn {quoted(query.turn_id)} of {named}"
    turn = await store.history.snapshots(agent, query.session_id, query.turn_id)
    if turn.cwd:
        raise UnknownSession(f"{named} had no workspace: it worked in {quoted(turn.cwd)} on its handler")
    if changes and not turn.knows_before:
        raise NotRestorable(f"{named} ran in format 1, which does not keep the files that it began with; omit turn_id")
    return Span(_decoded(turn.before) if changes else None, _decoded(turn.after))


def _decoded(stored: str | None) -> Snapshot | None:
    return Snapshot.decode(stored) if stored else None


@dataclass(frozen=True)
class WorkspaceReader:
    """Answers queries through a cache. Each reply fits in `max_bytes` as JSON."""

    store: Store
    cache: PackCache
    agent: str
    max_bytes: int

    async def list(self, query: DirectoryQuery, reserve: Reserve = no_limit) -> DirectoryReply:
        after = _name_in(query.cursor, query.path) if query.cursor else b""

        async def children(files: Files) -> list[Entry]:
            return await files.children(await files.directory(query.path), after, query.limit + 1)

        found = await self.with_files(query, children, reserve)
        entries, room = list[DirectoryEntry](), min(self._room(query), _LIST_BYTES)
        for entry in found[: query.limit]:
            shown = DirectoryEntry(path=spelled(entry.path), type=entry.type, size=entry.size)
            if (room := room - len(jsonio.dumps(shown)) - 1) < 0 and entries:
                break
            entries.append(shown)
        cursor = _cursor(found[len(entries) - 1].name, query.path) if len(entries) < len(found) else None
        return DirectoryReply(session_id=query.session_id, entries=entries, next_cursor=cursor)

    async def read(self, query: FileQuery, reserve: Reserve = no_limit) -> FileReply:
        room, path = self._room(query), quoted(query.path)

        async def page(files: Files) -> FileReply:
            file = await files.file(query.path)
            size, version = file.size or 0, str(file.oid)
            if query.version not in (None, version):
                raise UnknownCursor(f"{path} has changed since that version; read it again from offset 0")
            if query.offset > size:
                raise InvalidRequest(f"offset {query.offset} is past the end of {path}, which has {size} bytes")
            data = await files.read(file, query.offset, min(query.limit, room, size - query.offset))
            reply = FileReply(session_id=query.session_id, size=size, version=version, next_offset=None)
            if text := await in_thread(_text_that_fits, data, room, whole=query.offset + len(data) == size):
                reply["text"], length = text
            else:
                length = min(len(data), room // 4 * 3)
                reply["base64"] = base64.b64encode(data[:length]).decode()
            if query.offset + length < size:
                reply["next_offset"] = query.offset + length
            return reply

        return await self.with_files(query, page, reserve)

    async def diff(self, query: WorkspaceQuery) -> DiffReply:
        half = self._room(query) // 2
        diff = await self._with_objects(query, lambda objects, span: compare(objects, *span, half), changes=True)
        files = [file.model_dump(mode="json") for file in diff.files]
        return DiffReply(
            session_id=query.session_id, base=diff.base, files=files, patch=diff.patch, truncated=diff.truncated
        )

    async def with_files(
        self, query: WorkspaceQuery, read: Callable[[Files], Awaitable[T]], reserve: Reserve = no_limit
    ) -> T:
        async def read_files(objects: Objects, span: Span) -> T:
            return await read(await Files.of(objects, span.after, reserve))

        return await self._with_objects(query, read_files)

    async def _with_objects(
        self, query: WorkspaceQuery, read: Callable[[Objects, Span], Awaitable[T]], *, changes: bool = False
    ) -> T:
        # The incarnation is read first, so that a deleted session's packs are never kept for a new one with its id.
        session = session_key(self.agent, query.session_id)
        [(incarnation, _)] = await self.store.sessions.incarnations([session])

        async def read_span(span: Span) -> T:
            snapshots = [snapshot for snapshot in span if snapshot]
            return await self.cache.read(snapshots, lambda objects: read(objects, span), Owner(session, incarnation))

        return await read_workspace(self.store, self.agent, query, read_span, changes=changes)

    def _room(self, query: WorkspaceQuery) -> int:
        return max(self.max_bytes - _ENVELOPE_BYTES - len(jsonio.dumps(query.session_id)), KiB)


def _text_that_fits(data: bytes, room: int, *, whole: bool) -> tuple[str, int] | None:
    """The text that the data begins with, and its bytes; None if it is binary. No character is cut in two."""
    if b"\0" in data:
        return None
    try:
        text, length = codecs.utf_8_decode(data, "strict", whole)
    except UnicodeDecodeError:
        return None
    while (needed := len(jsonio.dumps(text))) > room:  # An escape takes up to six bytes.
        text, length = codecs.utf_8_decode(data[: length * room // needed * 15 // 16], "strict", False)
    return (text, length) if length or not data else None


def _cursor(name: bytes, directory: str) -> str:
    """A cursor holds the last name, so paging neither skips nor repeats a file while others come and go."""
    check = zlib.crc32(name + jsonio.dumps(directory)).to_bytes(4)
    return "c" + base64.urlsafe_b64encode(check + name).decode()


def _name_in(cursor: str, directory: str) -> bytes:
    with suppress(ValueError):
        if cursor == _cursor(name := base64.urlsafe_b64decode(cursor[1:])[4:], directory):
            return name
    raise UnknownCursor(
        f"cursor {quoted(cursor)} is not the next_cursor of a page of this path; omit it to start again"
    )
