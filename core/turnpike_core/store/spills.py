"""Messages that are too large for NATS, kept in Redis for the moment between their sender and their reader."""

import uuid

from turnpike_core.store.database import Database

_KEEP_SECONDS = 30


class Spills:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def put(self, message: bytes) -> str:
        """Returns the name to send in the message's place."""
        name = uuid.uuid4().hex
        await self._db.command(lambda redis: redis.set(self._key(name), message, ex=_KEEP_SECONDS), needs_room=True)
        return name

    async def take(self, name: str) -> bytes | None:
        """None if the message has expired or has been taken."""
        message = await self._db.command(lambda redis: redis.getdel(self._key(name)))
        return message if isinstance(message, bytes) else None

    def _key(self, name: str) -> str:
        return self._db.key("parcel", name)
