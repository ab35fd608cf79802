"""Reading feeds, and the sinks' cursors in them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field

from turnpike_core import jsonio
from turnpike_core.contract.agents import CONTRACTS
from turnpike_core.contract.turns import Closing
from turnpike_core.jsonio import JsonObject
from turnpike_core.settings import MiB
from turnpike_core.store.database import Database
from turnpike_core.store.effects import FeedName
from turnpike_core.store.encoding import parse_closing, seed
from turnpike_core.store.keys import SessionKey, agent_of
from turnpike_core.tracing import Trace

_PAGE_EVENTS = 500
_PAGE_BYTES = 4 * MiB


@dataclass(slots=True)
class Page:
    feed: FeedName
    epoch: str
    first: int
    events: list[JsonObject]
    length: int
    """How many events the feed had when this was read."""
    closings: dict[int, Closing] = field(default_factory=dict)
    """By the `seq` of each `turn_end`."""

    @property
    def next(self) -> int:
        return self.first + len(self.events)


@dataclass(frozen=True, slots=True)
class Source:
    """The session that events come from."""

    key: SessionKey
    session_id: str
    parent_session_id: str | None
    trace: Trace
    """Of its latest turn."""


@dataclass(frozen=True, slots=True)
class Reading:
    source: Source | None
    """None if the session is gone."""
    expired_at_ms: int | None
    pages: list[Page]


@dataclass(frozen=True, slots=True)
class Cursor:
    sink: str
    feed: FeedName
    epoch: str
    next: int


# A stored entry: an event, the marker of an `agent_end`, or a closing with the first `seq` of its turn.
_Entry = tuple[str | int, bytes]


class Feeds:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def read(
        self, session: SessionKey, starts: Mapping[FeedName, int], *, sink: str | None = None, count: int = _PAGE_EVENTS
    ) -> Reading:
        """A page of each feed in `starts`, from there or from the sink's cursor, whichever is further."""
        reply, stored = await self._entries(session, starts, sink, count)
        pages = []
        for found, entries in zip(reply["pages"], stored, strict=True):
            page = Page(found["feed"], found["epoch"], found["first"], [], found["length"])
            await self._expand(session, page, entries)
            pages.append(page)
        source = None
        if "session_id" in reply:
            source = Source(session, reply["session_id"], reply.get("parent_session_id"), Trace.within(reply))
        return Reading(source, int(reply["expired_at"]) if "expired_at" in reply else None, pages)

    async def _expand(self, session: SessionKey, page: Page, entries: list[_Entry]) -> None:
        """Fill the page. A turn's closing frames are stored as its outcome, and are made here."""
        agent_end = None
        for seq, (kind, data) in enumerate(entries, page.first):
            if isinstance(kind, int):
                closing = page.closings[seq] = parse_closing(data)
                earlier = await self._frames(session, kind, min(seq, page.first))
                frames = earlier + page.events[max(0, kind - page.first) :]
                turn_end, agent_end = CONTRACTS[agent_of(session)].closing_frames(closing, frames)
                page.events.append(turn_end)
            elif kind == "event":
                page.events.append(jsonio.loads(data))
            elif agent_end:
                page.events.append(agent_end)
            else:  # the page begins between the two closing frames
                both = (await self.read(session, {"agent": seq - 1}, count=2)).pages[0]
                page.events.extend(both.events[1:])

    async def _frames(self, session: SessionKey, start: int, end: int) -> list[JsonObject]:
        frames: list[JsonObject] = []
        while start + len(frames) < end:
            at = start + len(frames)
            _, (entries,) = await self._entries(session, {"agent": at}, None, min(end - at, _PAGE_EVENTS))
            if not entries:  # the feed was deleted meanwhile
                break
            frames += (jsonio.loads(data) for _, data in entries)
        return frames

    async def _entries(
        self, session: SessionKey, starts: Mapping[FeedName, int], sink: str | None, count: int
    ) -> tuple[JsonObject, list[list[_Entry]]]:
        args = {"session": session, "feeds": starts, "sink": sink, "count": count, "max_bytes": _PAGE_BYTES}
        reply, values = await self._db.run("read_feeds", args)
        data = iter(values)
        return reply, [[(kind, next(data)) for kind in page["kinds"]] for page in reply["pages"]]

    async def save_cursors(self, cursors: Mapping[SessionKey, Iterable[Cursor]], sinks: Sequence[str]) -> None:
        sessions = {session: [asdict(cursor) for cursor in moved] for session, moved in cursors.items()}
        await self._db.run("save_cursors", {"sessions": sessions, "sinks": sinks})

    async def undelivered(self, count: int = 10_000) -> list[SessionKey]:
        """Sessions with events that some sink has not had, longest first."""
        found = await self._db.command(lambda redis: redis.zrange(self._db.key("undelivered"), 0, count - 1))
        return [SessionKey(session.decode()) for session in found if isinstance(session, bytes)]

    async def rotate_epochs(self, sessions: Sequence[SessionKey]) -> None:
        await self._db.run("rotate_epochs", {"sessions": sessions, "seed": seed()})
