"""How much a read would bring, so that its reader can first make room."""

from dataclasses import dataclass

from turnpike_core.store.database import Database
from turnpike_core.store.keys import SessionKey
from turnpike_core.store.scripts import script


@dataclass(frozen=True, slots=True)
class _SessionSize:
    size: int


@script("sizes.lua")
def _session_size(*, session: SessionKey, feeds: bool) -> _SessionSize: ...


class Sizes:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def session(self, session: SessionKey, *, feeds: bool = False) -> int:
        """The size of the record. `feeds` adds the whole feeds, since a closing repeats frames from outside a page.

        Archived feeds are brought back first, so that their reader does not wait for that with its room taken.
        """
        return (await self._db.run(_session_size(session=session, feeds=feeds))).size
