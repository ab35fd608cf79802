"""How much a read would bring, so that its reader can first make room."""

from dataclasses import dataclass

from turnpike_core.store.database import Database
from turnpike_core.store.keys import SessionKey, TurnKey


@dataclass(frozen=True, slots=True)
class TurnSize:
    over: bool
    """Whether it has settled or is gone. Until then it may gain an outcome of any size."""
    size: int


class Sizes:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def turn(self, turn: TurnKey) -> TurnSize:
        found, _ = await self._db.run("sizes", {"turn": turn})
        return TurnSize(found["over"], found["size"])

    async def session(self, session: SessionKey, *, feeds: bool = False) -> int:
        """Its record, and if asked its whole feeds: a closing is expanded from frames that lie outside its page."""
        found, _ = await self._db.run("sizes", {"session": session, "feeds": feeds})
        return int(found["size"])
