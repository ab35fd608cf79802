"""The sessions of all agents as people look for them: the most recently used first, searched and filtered."""

import time
from dataclasses import asdict, dataclass
from typing import Annotated, Literal

from pydantic import TypeAdapter

from turnpike_core.store.database import Database
from turnpike_core.store.encoding import StoredRecord, skipping_damaged
from turnpike_core.store.keys import SessionKey
from turnpike_core.store.scripts import script

_AT_ONCE = 1000  # A script holds up every other client while it runs.

SessionState = Literal["queued", "running", "needs_input", "working", "done", "error"]


@dataclass(frozen=True)
class Filter:
    text: str = ""
    """A part of the id or of the last prompt's excerpt."""
    agent: str | None = None
    state: SessionState | None = None
    """`working` stands for any live turn."""
    account: str | None = None
    pool: str | None = None


@dataclass(frozen=True)
class Place:
    """Where in the list a page ended."""

    key: str
    at_ms: int


@dataclass(frozen=True)
class Parent:
    session_id: str | None = None
    """None if it is gone."""


@dataclass(frozen=True)
class Listing:
    key: SessionKey
    record: StoredRecord
    state: SessionState
    last_prompt: str | None = None
    last_permission: str | None = None
    """The permission mode that its last turn asked for, if that is one of a few words."""
    forked_from: Parent | None = None


@dataclass(frozen=True)
class Found:
    rows: Annotated[list[Listing], skipping_damaged("a listed session", TypeAdapter(Listing).validate_python)]
    total: int = 0
    """All sessions, whether they match or not."""
    next: Place | None = None


@dataclass(frozen=True)
class _Scanned:
    cursor: str


@script("find_sessions.lua")
def _find(
    *,
    wanted: dict[str, str],
    spellings: list[str],
    session: SessionKey | None,
    after: Place | None,
    count: int,
    look_at: int,
) -> Found: ...


@script("index_sessions.lua")
def _index(*, index: str, cursor: str) -> _Scanned: ...


class Catalog:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def find(self, wanted: Filter, after: Place | None, count: int, seconds: float) -> Found:
        """A page of matches. It is short, and yet has a `next`, if the search took more than `seconds`."""
        # Lua ignores case only in ASCII, so other letters are tried in each of their usual cases.
        text, give_up, rows = wanted.text, time.monotonic() + seconds, list[Listing]()
        cases = text, text.lower(), text.capitalize(), text.title(), text.upper()
        spellings = list({case.encode().lower().decode() for case in cases if case})
        values = {name: value for name, value in asdict(wanted).items() if value is not None}
        while True:
            room = count - len(rows)
            call = _find(wanted=values, spellings=spellings, session=None, after=after, count=room, look_at=_AT_ONCE)
            found = await self._db.run(call)
            rows, after = rows + found.rows, found.next
            if after is None or len(rows) == count or time.monotonic() > give_up:
                return Found(rows, found.total, after)

    async def listing(self, session: SessionKey) -> Listing | None:
        found = await self._db.run(_find(wanted={}, spellings=[], session=session, after=None, count=1, look_at=1))
        return next(iter(found.rows), None)

    async def is_complete(self) -> bool:
        """False once the first release has added or removed sessions, since it does not keep this index."""

        async def size(index: str) -> int:
            return await self._db.command(lambda redis: redis.zcard(self._db.key(index)))

        return await size("recent") == await size("expiry")

    async def complete(self) -> None:
        for index in ("expiry", "recent"):
            cursor = "0"
            while (cursor := (await self._db.run(_index(index=index, cursor=cursor))).cursor) != "0":
                pass
