"""Sessions: reading, listing, importing and removing."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from redis.asyncio import Redis

from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import Record, TurnState
from turnpike_core.errors import SessionBusy
from turnpike_core.store.database import Database
from turnpike_core.store.encoding import milliseconds, new_attempt_id, parse_record, reading, record_fields
from turnpike_core.store.keys import FORMAT, SessionKey, agent_of, blob_prefix, session_key
from turnpike_core.store.transcripts import Manifest, TranscriptChange, parse_manifest
from turnpike_core.values.jsonio import JsonObject

_RECORDS_AT_ONCE = 500  # a script holds up every other client while it runs


@dataclass(frozen=True)
class LiveTurn:
    turn_id: str
    state: TurnState
    pool: str
    handler: str | None
    since_ms: int


@dataclass(frozen=True)
class SessionView:
    record: Record | None = None
    expired_at_ms: int | None = None
    live: LiveTurn | None = None
    waiting: int = 0
    last_lease: str | None = None
    snapshot: str | None = None
    manifest: Manifest = field(default_factory=dict)


@dataclass(frozen=True)
class Removed:
    session_id: str | None
    """None if only the note of its expiry was left."""
    was_child: bool
    blob_prefix: str | None
    """In the trash until `Sessions.trash_emptied` is told of it."""


class Sessions:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db = database
        self._settings = settings

    async def read(self, session: SessionKey, *, manifest: bool = False) -> SessionView:
        found, _ = await self._db.run("read_session", {"session": session, "manifest": manifest})
        with reading("the session"):
            return self._view(found)

    def _view(self, found: JsonObject) -> SessionView:
        if "record" not in found:
            return SessionView(expired_at_ms=int(found["expired_at"]) if "expired_at" in found else None)
        live = None
        if turn := found.get("live"):
            live = LiveTurn(turn["turn_id"], turn["state"], turn["pool"], turn.get("handler_name"), int(turn["since"]))
        return SessionView(
            record=parse_record(found["record"]),
            live=live,
            waiting=found["waiting"],
            last_lease=found.get("version"),
            snapshot=found.get("snapshot"),
            manifest=parse_manifest(found.get("manifest", {})),
        )

    async def scan(
        self, agent: str, after: int = 0, expect: int = _RECORDS_AT_ONCE
    ) -> AsyncIterator[tuple[int, Record]]:
        """Records with their serial numbers, oldest first. `expect` is how many the caller is likely to want."""
        count = min(expect, _RECORDS_AT_ONCE)
        while True:
            reply, _ = await self._db.run("list_sessions", {"agent": agent, "after": after, "count": count})
            for after, fields in reply["rows"]:
                if fields:
                    yield after, parse_record(fields)
            if not reply["more"]:
                return
            count = _RECORDS_AT_ONCE

    async def last_serial(self, agent: str) -> int:
        """The highest serial number that any of the agent's sessions has had."""
        index = self._db.key("sessions", agent)
        last = await self._db.command(lambda redis: redis.zrange(index, -1, -1, withscores=True))
        return int(last[0][1]) if last else 0

    async def incarnations(self, sessions: Sequence[SessionKey]) -> list[tuple[str | None, bool]]:
        """For each session, its `incarnation` (None if it is gone) and whether it has a live turn."""

        async def read(redis: Redis) -> list[list[bytes | None] | Exception]:
            pipeline = redis.pipeline(transaction=False)
            for session in sessions:
                pipeline.hmget(self._db.key("session", session), ["life", "live"])
            return await pipeline.execute(raise_on_error=False)

        rows = (row if isinstance(row, list) else [None, None] for row in await self._db.command(read))
        return [
            (incarnation.decode(errors="replace") if incarnation else None, bool(live)) for incarnation, live in rows
        ]

    async def bring_in(self, agent: str, record: Record, transcript: TranscriptChange, last_lease: str | None) -> bool:
        """Store a session from outside, unless it is live or its `last_lease` has changed."""
        args = transcript.args() | {
            "session": session_key(agent, record.session_id),
            "agent": agent,
            "record": record_fields(record),
            "last_lease": last_lease,
            "keep_session": milliseconds(self._settings.session_retention_seconds),
            "keep_feed": milliseconds(self._settings.feed_retention_seconds),
            "format": FORMAT,
            "attempt_id": new_attempt_id(),
        }
        reply, _ = await self._db.run("import_session", args, *transcript.chunks, replicated=True)
        return bool(reply["answer"] == "ok")

    async def remove(self, session: SessionKey, *, expire: bool = False) -> Removed | None:
        """Delete a session, or expire it if it is due. None if there was nothing to do."""
        args = {"session": session, "agent": agent_of(session), "expire": expire}
        reply, _ = await self._db.run("remove_session", args)
        if reply["answer"] == "busy" and not expire:
            raise SessionBusy("the session has a live turn; stop it first, then delete the session")
        if reply["answer"] != "removed":
            return None
        prefix = blob_prefix(session, reply["life"]) if "life" in reply else None
        return Removed(reply.get("session_id"), "parent_session_id" in reply, prefix)

    async def trash_emptied(self, prefix: str) -> None:
        await self._db.command(lambda redis: redis.srem(self._db.key("trash"), prefix))
