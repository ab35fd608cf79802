"""What the iii console reads: records in `state`, and child sessions in the session worker. All is best effort."""

import asyncio
import logging
import sys
import time
import weakref
from contextlib import suppress
from typing import NamedTuple, NoReturn

from turnpike_core.contract.agent import AnyContract
from turnpike_core.contract.events import event_id
from turnpike_core.contract.turns import Closing
from turnpike_core.engine import Absent, Disconnected, Link, Neighbour
from turnpike_core.errors import Overloaded, StoreUnavailable
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.room import Room
from turnpike_core.runtime.tasks import Background
from turnpike_core.store import Store
from turnpike_core.store.effects import FeedName
from turnpike_core.store.feeds import Page, Source
from turnpike_core.store.keys import SessionKey, session_key
from turnpike_core.store.turns import NewTurn
from turnpike_core.telemetry.tracing import Trace
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted
from turnpike_core.values.units import KiB, MiB

log = logging.getLogger(__name__)

_TASKS_SCOPE = "agent_tasks"
_SHOWING = "showing a turn in the console"
_SHOWN_AT_ONCE = 16
_CATCH_UP_SECONDS = 2
_BACKLOG_BYTES = 32 * MiB
_ERRAND_BYTES = 3 * KiB


class _Child(NamedTuple):
    session_id: str
    parent: str
    prompt: str
    trace: Trace


class ConsoleSink:
    name = "console"

    def __init__(self, link: Link, store: Store, contract: AnyContract, *, mirror: bool) -> None:
        self._store, self._contract, self._mirror = store, contract, mirror
        self._state, self._sessions = Neighbour(link, "state"), Neighbour(link, "session")
        self._turns_scope = f"{contract.name}_turns"
        self._locks = weakref.WeakValueDictionary[SessionKey, asyncio.Lock]()
        self._errands, self._backlog = Background(), Room(_BACKLOG_BYTES)
        self._showing = asyncio.Semaphore(_SHOWN_AT_ONCE)

    @property
    def _is_mirroring(self) -> bool:
        return self._mirror and self._state.expected

    def wants(self, session: SessionKey, feed: FeedName, may_be_child: bool = True) -> bool:
        """Without a state worker, only a child session has anything to show."""
        return feed == "agent" and (may_be_child or self._state.expected)

    def admitted(self, turn: NewTurn) -> None:
        """Show a new turn, without waiting. If the backlog is full, the session appears when the turn settles."""
        parent = turn.request.parent_session_id
        child = None if parent is None else _Child(turn.session_id, parent, turn.spec.prompt, turn.trace)
        self.changed(session_key(turn.agent, turn.session_id), child)

    def changed(self, session: SessionKey, child: _Child | None = None) -> None:
        """Show the session's record as it is now, without waiting."""
        if not (child or self._is_mirroring):
            return
        texts = (child.session_id, child.parent, child.prompt, child.trace.baggage) if child else ()
        if share := self._backlog.take_now(_ERRAND_BYTES + sum(map(sys.getsizeof, texts))):
            show = self._show(session, child)
            self._errands.start(_SHOWING, show).add_done_callback(lambda _: share.release())
        else:
            report(_SHOWING, Overloaded("the state and session workers are too far behind, so some are left out"))

    async def catch_up(self) -> NoReturn:
        """Follow the changes that commands and the web page have made, perhaps while the engine was down."""
        while True:
            await asyncio.sleep(_CATCH_UP_SECONDS)
            with suppress(StoreUnavailable):
                for session_id, was_child in await self._store.unmirrored.take(self._contract.name):
                    session = session_key(self._contract.name, session_id)
                    if (await self._store.sessions.read(session)).record:
                        self.changed(session)
                    else:
                        await self.removed(session, session_id, was_child=was_child)

    async def close(self) -> None:
        await self._errands.cancel()

    async def _show(self, session: SessionKey, child: _Child | None) -> None:
        with suppress(StoreUnavailable, Disconnected):
            async with self._in_order(session), self._showing:
                await self._mirror_record(session)
                if child:
                    await self._show_child(child)

    async def _show_child(self, child: _Child) -> None:
        about, trace = {"session_id": child.session_id}, child.trace
        metadata = {"agent": self._contract.worker, "parent_session_id": child.parent}
        title = " ".join(child.prompt[:1000].split())[:60]
        content = [{"type": "text", "text": child.prompt}]
        prompt = {"role": "user", "content": content, "timestamp": int(time.time() * 1000)}
        await self._sessions.tell("ensure", about | {"title": title, "metadata": metadata}, trace=trace)
        await self._sessions.tell("set-status", about | {"status": "working"}, trace=trace)
        await self._sessions.tell("append", about | {"message": prompt}, trace=trace, cut="message")

    async def deliver(self, source: Source, page: Page) -> None:
        async with self._in_order(source.key):
            for seq, frame in enumerate(page.events, page.first):
                if closing := page.closings.get(seq):
                    await self._settled(source, closing)
                elif source.parent_session_id is not None and (message := _message(frame)):
                    entry = {"message": message, "entry_id": event_id(source.session_id, page.epoch, seq)}
                    await self._sessions.tell("append", entry | {"session_id": source.session_id}, cut="message")

    async def removed(self, session: SessionKey, session_id: str, *, was_child: bool) -> None:
        async with self._in_order(session):
            has_tasks = self._contract.has_tasks
            # Without the mirror, a record under this id is a stock worker's.
            mirrored = [self._contract.record_scope, *[self._turns_scope] * has_tasks] if self._mirror else []
            scopes = [*mirrored, *[_TASKS_SCOPE] * has_tasks]
            for scope in scopes:
                await self._state.tell("delete", {"scope": scope, "key": session_id})
            if was_child:
                await self._sessions.tell("delete", {"session_id": session_id})

    async def _settled(self, source: Source, closing: Closing) -> None:
        outcome = closing.outcome
        status = "error" if outcome.is_error else "done"
        text = {"error" if outcome.is_error else "result": outcome.result}
        if await self._mirror_record(source.key) and self._contract.has_tasks:
            await self._set(self._turns_scope, source.session_id, self._turn(closing) | text)
        if closing.task is not None:
            task = {"session_id": source.session_id, "agent": self._contract.worker, "task": closing.task}
            parent = {"parent_session_id": source.parent_session_id} if source.parent_session_id else {}
            ended = {"status": status, "updated_at_ms": closing.at_ms}
            await self._set(_TASKS_SCOPE, source.session_id, task | parent | ended | text)
        if source.parent_session_id is not None:
            await self._sessions.tell("set-status", {"session_id": source.session_id, "status": status})

    def _turn(self, closing: Closing) -> JsonObject:
        outcome = closing.outcome
        return {
            "id": closing.record.session_id,
            "source": "run",
            "status": "error" if outcome.is_error else "stopped" if outcome.stop_reason == "aborted" else "completed",
            "turn_id": closing.turn_id,
            self._contract.native_id_field: closing.record.native_id,
            "stop_reason": outcome.stop_reason,
            "result": None,
            "error": None,
            "settled_at_ms": closing.at_ms,
        }

    async def _mirror_record(self, session: SessionKey) -> bool:
        """Write the record as it is now, so that a late write cannot bring back an earlier one."""
        if not self._is_mirroring:
            return False
        if record := (await self._store.sessions.read(session)).record:
            if record.native_id is None and record.turns == 0:
                await self._rescue_stock_record(record.session_id)
            await self._set(self._contract.record_scope, record.session_id, dict(self._contract.record(record)))
        return record is not None

    async def _rescue_stock_record(self, session_id: str) -> None:
        """Copy a stock worker's record aside before overwriting it, since nothing else leads to its conversation."""
        scope = self._contract.record_scope
        with suppress(Absent):
            found = await self._state.call("get", {"scope": scope, "key": session_id})
            if isinstance(found, dict) and found.get(self._contract.native_id_field):
                await self._set(f"{scope}_replaced", session_id, found)
                log.warning(
                    "session %s was not imported, and has begun afresh; the stock worker's record of it is now in "
                    "the state scope %s_replaced (see docs/migrating.md)",
                    quoted(session_id),
                    scope,
                )

    async def _set(self, scope: str, key: str, value: JsonObject) -> None:
        await self._state.tell("set", {"scope": scope, "key": key, "value": value}, cut="value")

    def _in_order(self, session: SessionKey) -> asyncio.Lock:
        return self._locks.setdefault(session, asyncio.Lock())


def _message(frame: JsonObject) -> JsonObject | None:
    """A frame as an entry of the session worker's transcript, if it is one."""
    if frame["type"] == "message_complete":
        return dict(frame["message"])
    if frame["type"] == "function_execution_end":
        call = {key: frame[key] for key in ("function_call_id", "function_id", "is_error")}
        return {"role": "function_result", **call, **frame["result"], "timestamp": int(time.time() * 1000)}
    return None
