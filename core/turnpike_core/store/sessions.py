"""Sessions: reading, listing, importing and removing."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Unpack

from pydantic import BaseModel, BeforeValidator, SkipValidation
from redis.asyncio import Redis

from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import HeldBy, Record, TurnState
from turnpike_core.errors import SessionBusy, StoredDataDamaged
from turnpike_core.store.database import Database
from turnpike_core.store.encoding import (
    NONE_IF_DAMAGED,
    StoredRecord,
    milliseconds,
    new_attempt_id,
    parse_closing,
    parse_record,
    record_fields,
    summary,
)
from turnpike_core.store.keys import SessionKey, agent_of, session_key
from turnpike_core.store.scripts import LuaList, script, stored_as
from turnpike_core.store.transcripts import StoredManifest, TranscriptArgs, TranscriptChange
from turnpike_core.values import jsonio

_NAMED = 100
_RECORDS_AT_ONCE = 500  # A script holds up every other client while it runs.


@dataclass(frozen=True, kw_only=True)
class LiveTurn:
    turn_id: str
    state: TurnState
    pool: str
    handler: Annotated[str | None, stored_as("handler_name")] = None
    since_ms: Annotated[int, stored_as("since")]
    held_by: HeldBy | None = None


@dataclass(frozen=True)
class WaitingTurn:
    turn_id: str = ""
    admitted_at_ms: Annotated[int, stored_as("admitted_at")] = 0


class LastTurn(BaseModel, frozen=True):
    turn_id: str
    at_ms: int
    stop_reason: str | None = None
    """None only in format 1, for a turn with a very long result."""
    error_code: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class SessionView:
    record: StoredRecord | None = None
    """None if there is no such session, or if it has expired."""
    expired_at_ms: Annotated[int | None, stored_as("expired_at")] = None
    incarnation: Annotated[str, stored_as("life")] = ""
    live: LiveTurn | None = None
    archived: bool = False
    waiting: int = 0
    last_lease: Annotated[str | None, stored_as("version")] = None
    """The lease that last prompted an agent for this session, or the attempt that last imported it."""
    snapshot: str | None = None
    manifest: StoredManifest = field(default_factory=dict)
    borrowed_id: str | None = None
    """For a fork that has not run yet, the native id of the conversation that `manifest` names."""
    waiting_turns: LuaList[WaitingTurn] = field(default_factory=list)
    last_turn: Annotated[LastTurn | None, BeforeValidator(jsonio.loads), NONE_IF_DAMAGED] = None
    last_closing: Annotated[bytes, stored_as("attached")] = b""
    """If the last turn ran in format 1, the closing that has the rest of `last_turn`."""


@dataclass(frozen=True)
class Removed:
    session_id: str | None
    """None if only the note of its expiry was left."""
    was_child: bool


@dataclass(frozen=True)
class _ListReply:
    rows: LuaList[tuple[SkipValidation[int], dict[str, str]]]
    """Each serial number with its record's fields, of which a removed session has none."""
    more: bool


@dataclass(frozen=True)
class _ImportReply:
    answer: Literal["ok", "changed"]


@dataclass(frozen=True)
class _RemoveReply:
    answer: Literal["removed", "absent", "busy"]
    session_id: str | None = None
    parent_session_id: str | None = None


@script("read_session.lua", reads="the session")
def _read_session(*, session: SessionKey, manifest: bool, turns: int | None) -> SessionView: ...


@script("list_sessions.lua")
def _list_sessions(*, agent: str, after: int, count: int) -> _ListReply: ...


@script("import_session.lua")
def _import_session(
    *chunks: bytes,
    session: SessionKey,
    agent: str,
    record: dict[str, str],
    last_lease: str | None,
    keep_session: int,
    keep_feed: int,
    attempt_id: str,
    **transcript: Unpack[TranscriptArgs],
) -> _ImportReply: ...


@script("remove_session.lua")
def _remove_session(*, session: SessionKey, agent: str, expire: bool, relay: str | None) -> _RemoveReply: ...


class Sessions:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db = database
        self._settings = settings

    async def read(self, session: SessionKey, *, manifest: bool = False, turns: bool = False) -> SessionView:
        """`turns` asks for the last turn, and for the first of those that wait."""
        view = await self._db.run(_read_session(session=session, manifest=manifest, turns=_NAMED if turns else None))
        if view.last_turn and view.last_closing:
            with suppress(StoredDataDamaged):
                told = summary(parse_closing(view.last_closing).outcome)
                view = replace(view, last_turn=LastTurn.model_validate(view.last_turn.model_dump() | told))
        return view

    async def scan(
        self, agent: str, after: int = 0, expect: int = _RECORDS_AT_ONCE
    ) -> AsyncIterator[tuple[int, Record]]:
        """Records with their serial numbers, oldest first. `expect` is how many the caller is likely to want."""
        count = min(expect, _RECORDS_AT_ONCE)
        while True:
            reply = await self._db.run(_list_sessions(agent=agent, after=after, count=count))
            for after, fields in reply.rows:
                if fields:
                    yield after, parse_record(fields)
            if not reply.more:
                return
            count = _RECORDS_AT_ONCE

    async def last_serial(self, agent: str) -> int:
        """The highest serial number that any of the agent's sessions has had."""
        last = await self._db.command(
            lambda redis: redis.zrange(self._db.key("sessions", agent), -1, -1, withscores=True)
        )
        return int(last[0][1]) if last else 0

    async def incarnations(self, sessions: Sequence[SessionKey]) -> list[tuple[str | None, bool]]:
        """For each session, its `incarnation` (None if it is gone) and whether it has a live turn, unless parked."""
        rows = await self._fields_of_each("session", sessions, ["life", "live"])
        turns = [live for _, live in rows if live]
        phases = await self._fields_of_each("turn", turns, ["phase"]) if turns else []
        at_work = {turn for turn, [phase] in zip(turns, phases, strict=True) if phase != "needs_input"}
        return [(incarnation, live in at_work) for incarnation, live in rows]

    async def _fields_of_each(self, kind: str, keys: Sequence[str], fields: list[str]) -> list[list[str | None]]:
        async def read(redis: Redis) -> list[list[bytes | None] | Exception]:
            pipeline = redis.pipeline(transaction=False)
            for key in keys:
                pipeline.hmget(self._db.key(kind, key), fields)
            rows: list[list[bytes | None] | Exception] = await pipeline.execute(raise_on_error=False)
            for row in rows:  # A damaged hash counts as gone. One that has moved to another node must not.
                if isinstance(row, Exception) and "WRONGTYPE" not in str(row):
                    raise row
            return rows

        rows = (row if isinstance(row, list) else [None] * len(fields) for row in await self._db.command(read))
        return [[value.decode(errors="replace") if value else None for value in row] for row in rows]

    async def bring_in(self, agent: str, record: Record, transcript: TranscriptChange, last_lease: str | None) -> bool:
        """Store a session from outside, unless it is live or its `last_lease` has changed."""
        call = _import_session(
            *transcript.chunks,
            session=session_key(agent, record.session_id),
            agent=agent,
            record=record_fields(record),
            last_lease=last_lease,
            keep_session=milliseconds(self._settings.session_retention_seconds),
            keep_feed=milliseconds(self._settings.feed_retention_seconds),
            attempt_id=new_attempt_id(),
            **transcript.args(),
        )
        return (await self._db.run(call, replicated=True)).answer == "ok"

    async def remove(self, session: SessionKey, *, expire: bool = False) -> Removed | None:
        """Delete a session, or expire it if it is due. None if there was nothing to do."""
        relay = None if expire else self._db.relay  # Any relay may remove what is due.
        reply = await self._db.run(
            _remove_session(session=session, agent=agent_of(session), expire=expire, relay=relay)
        )
        if reply.answer == "busy" and not expire:
            raise SessionBusy("the session has a live turn; stop it first, then delete the session")
        if reply.answer != "removed":
            return None
        return Removed(reply.session_id, reply.parent_session_id is not None)
