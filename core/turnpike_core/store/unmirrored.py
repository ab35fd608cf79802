"""Sessions that were changed without a relay, which alone can bring the console's copies of them up to date."""

from typing import NamedTuple, cast

from pydantic import TypeAdapter

from turnpike_core.store.database import Database
from turnpike_core.store.encoding import each_readable
from turnpike_core.values import jsonio

_AT_ONCE = 100


class Change(NamedTuple):
    session_id: str
    was_child: bool = False
    """Whether the console showed a session that is now deleted as another's child."""


_CHANGE = TypeAdapter(Change)


class Unmirrored:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def add(self, agent: str, change: Change) -> None:
        await self._db.command(lambda redis: redis.sadd(self._db.key("unmirrored", agent), jsonio.dumps([*change])))

    async def take(self, agent: str) -> list[Change]:
        found = await self._db.command(lambda redis: redis.spop(self._db.key("unmirrored", agent), _AT_ONCE))
        return each_readable("a changed session", cast("list[bytes]", found), _CHANGE.validate_json)
