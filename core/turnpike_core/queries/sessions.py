"""A session's status and events, and the list of sessions."""

import re

from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.events import Envelope
from turnpike_core.contract.queries import EventsQuery, SessionsQuery
from turnpike_core.contract.replies import (
    EventsReply,
    LastTurnStatus,
    SessionRecord,
    SessionsReply,
    StatusReply,
    TurnStatus,
)
from turnpike_core.contract.turns import Record
from turnpike_core.errors import UnknownCursor
from turnpike_core.store import Store
from turnpike_core.store.keys import session_key
from turnpike_core.store.missing import missing_session, unknown_pool
from turnpike_core.store.sessions import LastTurn
from turnpike_core.values import jsonio
from turnpike_core.values.text import quoted

_SCAN_LIMIT = 20_000  # A filter that matches little gives a short page, not a long wait.
_ENVELOPE_BYTES = 4096


async def status(store: Store, contract: AnyContract, session_id: str) -> StatusReply:
    session = await store.sessions.read(session_key(contract.name, session_id), turns=True)
    record = contract.record(session.record) if session.record else None
    reply = StatusReply(session_id=session_id, live=session.live is not None, record=record)
    if live := session.live:
        reply["turn"] = TurnStatus(
            turn_id=live.turn_id, state=live.state, pool=live.pool, handler=live.handler, since_ms=live.since_ms
        )
        if live.held_by:
            reply["turn"]["held_by"] = live.held_by
        reply["waiting"] = session.waiting
        reply["waiting_turns"] = [
            {"turn_id": turn.turn_id, "admitted_at_ms": turn.admitted_at_ms} for turn in session.waiting_turns
        ]
    if session.last_turn:
        reply["last_turn"] = _last_turn(session.last_turn)
    if session.archived:
        reply["archived"] = True
    if session.expired_at_ms:
        reply["expired"], reply["expired_at_ms"] = True, session.expired_at_ms
    return reply


def _last_turn(turn: LastTurn) -> LastTurnStatus:
    shown = LastTurnStatus(
        turn_id=turn.turn_id, settled_at_ms=turn.at_ms, stop_reason=turn.stop_reason, is_error=turn.error is not None
    )
    if turn.error_code:
        shown["error_code"] = turn.error_code
    if turn.error is not None:
        shown["error"] = turn.error
    return shown


async def list_sessions(store: Store, contract: AnyContract, query: SessionsQuery, max_bytes: int) -> SessionsReply:
    """List sessions in the order of their creation, so that paging neither skips nor repeats any."""
    if query.pool is not None:
        await _check_pool(store, query.pool)
    last = await _serial(store, contract.name, query.cursor) if query.cursor else 0
    sessions: list[SessionRecord] = []
    room, scanned = max_bytes - _ENVELOPE_BYTES, 0
    async for serial, record in store.sessions.scan(contract.name, last, expect=query.limit + 1):
        if scanned == _SCAN_LIMIT:
            return {"sessions": sessions, "next_cursor": str(last)}
        if _matches(record, query):
            shown = contract.record(record)
            room -= len(jsonio.dumps(shown)) + 1
            if len(sessions) == query.limit or (sessions and room < 0):
                return {"sessions": sessions, "next_cursor": str(last)}
            sessions.append(shown)
        last, scanned = serial, scanned + 1
    return {"sessions": sessions, "next_cursor": None}


async def _check_pool(store: Store, pool: str) -> None:
    known = ["default", *(found.name for found in (await store.fleet.overview()).pools)]
    if pool not in known:
        raise unknown_pool(pool, known)


async def _serial(store: Store, agent: str, cursor: str) -> int:
    if re.fullmatch(r"[0-9]{1,14}", cursor) and int(cursor) <= await store.sessions.last_serial(agent):
        return int(cursor)
    raise UnknownCursor(f"cursor {quoted(cursor)} is not the next_cursor of any page; omit it to start again")


def _matches(record: Record, query: SessionsQuery) -> bool:
    return (
        query.status in (None, record.status)
        and query.pool in (None, record.pool)
        and query.account in (None, record.account or "")
        and query.parent_session_id in (None, record.parent_session_id)
        and record.session_id.startswith(query.prefix or "")
        and record.updated_at_ms >= (query.updated_since_ms or 0)
    )


async def list_events(store: Store, agent: str, query: EventsQuery, max_bytes: int) -> EventsReply:
    session_id = query.session_id
    reading = await store.feeds.read(session_key(agent, session_id), {query.feed: query.from_seq}, count=query.limit)
    if reading.source is None:
        raise missing_session(session_id, reading.expired_at_ms)
    (page,) = reading.pages
    if query.epoch not in (None, page.epoch):
        raise UnknownCursor(
            f"epoch {quoted(query.epoch or '')} is not the {query.feed} feed's: the feed has expired, been deleted "
            "or been rolled back; read it again from seq 0"
        )
    if query.from_seq > page.length:
        raise UnknownCursor(
            f"from_seq {query.from_seq} is past the end of the {query.feed} feed, which is {page.length}"
        )
    events: list[Envelope] = []
    room = max_bytes - _ENVELOPE_BYTES
    for seq in range(page.first, page.next):
        item = page.envelope(agent, session_id, seq)
        room -= len(jsonio.dumps(item)) + 1
        if events and room < 0:
            break
        events.append(item)
    next_seq = page.first + len(events)
    return EventsReply(
        events=events, epoch=page.epoch or None, next_seq=next_seq, has_more=next_seq < page.length, length=page.length
    )
