"""`run`, `start`, `task`, `result` and `stop`."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from turnpike_core.contract.queries import ResultQuery, StopRequest, TaskFields
from turnpike_core.contract.requests import RunRequest
from turnpike_core.engine import Call
from turnpike_core.engine.budget import WORK_BYTES, reading_bytes
from turnpike_core.errors import InvalidRequest, StoreUnavailable
from turnpike_core.store.effects import Effects
from turnpike_core.store.keys import TurnKey, session_key, turn_key
from turnpike_core.store.turns import Admission, NewTurn, TurnView
from turnpike_core.telemetry import logs
from turnpike_core.telemetry.tracing import Span
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted
from turnpike_relay import admission
from turnpike_relay.admission import Terms
from turnpike_relay.delivery import Delivery
from turnpike_relay.iii_context import IiiContext
from turnpike_relay.parts import Parts
from turnpike_relay.waiting import unknown_turn

log = logging.getLogger(__name__)

_BUSY = {"busy": True, "reason": "a run is already active for this session"}
_UNSETTLED_BYTES = WORK_BYTES // 4  # a turn may settle, with any outcome, between being measured and being read


class _Promptless(Exception):
    def __init__(self, reply: JsonObject) -> None:
        self.reply = reply


class TurnFunctions:
    def __init__(
        self,
        parts: Parts,
        terms: Callable[[], Terms],
        context: IiiContext,
        delivery: Delivery,
        admitted: Callable[[NewTurn], None],
    ) -> None:
        self._parts, self._terms, self._context = parts, terms, context
        self._delivery, self._admitted = delivery, admitted
        self._contract = terms().contract
        self._agent = self._contract.name

    async def run(self, call: Call) -> JsonObject:
        with Span(f"{self._agent}::run", call.trace) as span:
            terms = self._terms()
            try:
                turn = await self._new_turn(call, terms, span)
            except _Promptless as promptless:
                return promptless.reply
            turn_id, key = turn.turn_id, turn_key(self._agent, turn.turn_id)
            with self._parts.waiting.bell(key) as bell:
                admitted = await self._admit(turn, terms, call)
                if admitted.answer == "busy":
                    return {"session_id": admitted.session_id, **_BUSY}
                if admitted.answer == "joined":
                    bell.set()
                catch_up = partial(self._delivery.catch_up, session_key(self._agent, admitted.session_id))
                del turn, admitted, terms  # thousands of calls may wait here, and none needs its request any more
                call.hold()
                view = await self._parts.waiting.settled(key, turn_id, bell, call.ticket, catch_up)
            return self._outcome(view) or {}

    async def start(self, call: Call, task: str | None = None) -> JsonObject:
        with Span(f"{self._agent}::{'start' if task is None else 'task'}", call.trace) as span:
            terms = self._terms()
            try:
                turn = await self._new_turn(call, terms, span, task)
            except _Promptless as promptless:
                return promptless.reply | {"started": False}
            admitted = await self._admit(turn, terms, call)
        if admitted.answer == "busy":
            return {"session_id": admitted.session_id, "started": False, **_BUSY}
        return {"session_id": admitted.session_id, "started": True, "turn_id": turn.turn_id}

    async def task(self, call: Call) -> JsonObject:
        return await self.start(call, admission.parse(TaskFields, call, self._parts.settings).task)

    async def result(self, call: Call) -> JsonObject:
        query = admission.parse(ResultQuery, call, self._parts.settings)
        key = turn_key(self._agent, query.turn_id)
        view = None
        if query.wait_ms:
            call.hold()
            with self._parts.waiting.bell(key) as bell, suppress(TimeoutError):
                bell.set()
                async with asyncio.timeout(query.wait_ms / 1000):
                    view = await self._parts.waiting.settled(key, query.turn_id, bell, call.ticket)
            if view is None:
                await call.ticket.resume()
        if (view := view or await self._read(key, call)) is None:
            raise unknown_turn(query.turn_id)
        return {
            "turn_id": view.turn_id,
            "session_id": view.session_id,
            "state": view.state,
            "pool": view.pool,
            "handler": view.handler,
            "admitted_at_ms": view.admitted_at_ms,
            "phases_ms": view.phases_ms,
            "frames": view.frames and {"from_seq": view.frames[0], "next_seq": view.frames[1]},
            "outcome": self._outcome(view),
        }

    async def stop(self, call: Call) -> JsonObject:
        request = admission.parse(StopRequest, call, self._parts.settings)
        stopped, effects = await self._parts.store.turns.stop(self._agent, request.session_id, request.turn_id)
        await self._parts.broker.announce(effects)
        if not stopped:
            return {"session_id": request.session_id, "stopped": False, "reason": "no live run"}
        return {"session_id": request.session_id, "stopped": True, **self._contract.stopped_reply}

    async def _read(self, key: TurnKey, call: Call) -> TurnView | None:
        stored = await self._parts.store.sizes.turn(key)
        await call.ticket.need(reading_bytes(stored.size) + (0 if stored.over else _UNSETTLED_BYTES))
        return await self._parts.store.turns.read(key)

    async def _new_turn(self, call: Call, terms: Terms, span: Span, task: str | None = None) -> NewTurn:
        asked: RunRequest = admission.parse(self._contract.request_model, call, terms.settings)
        call.forget()
        session_id = str(uuid.uuid4()) if asked.session_id is None else asked.session_id
        turn_id = asked.turn_id or str(uuid.uuid4())
        logs.about(agent=self._agent, session_id=session_id, turn_id=turn_id)
        span.note(agent=self._agent, session_id=session_id, turn_id=turn_id)
        prompt = task or await self._prompt(asked, session_id)
        request, subdir = admission.routed(asked, terms.live)
        context = await self._context.text() if terms.wants_context(request) else None
        spec = terms.spec(request, prompt, subdir, context)
        fingerprint = admission.fingerprint(asked, prompt)
        return NewTurn(self._agent, session_id, turn_id, fingerprint, request, spec, task, span.trace)

    async def _prompt(self, request: Any, session_id: str) -> str:
        try:
            return self._contract.prompt(request)
        except InvalidRequest as error:
            if (reply := self._contract.promptless_reply(session_id, error)) is None:
                raise
        session = await self._parts.store.sessions.read(session_key(self._agent, session_id))
        raise _Promptless({"session_id": session_id, **_BUSY} if session.live else reply)

    async def _admit(self, turn: NewTurn, terms: Terms, call: Call) -> Admission:
        try:
            terms.check(turn.request)
        except InvalidRequest:
            # The configuration may have changed since a retry's first call, and a refusal says that nothing ran.
            known = turn.request.turn_id and await self._read(turn_key(self._agent, turn.turn_id), call)
            if known and known.fingerprint == turn.fingerprint:
                return Admission("joined", known.session_id, Effects())
            raise
        try:
            admitted = await self._parts.store.turns.admit(turn)
        except StoreUnavailable as error:
            raise StoreUnavailable(
                f"{error}. The turn may have been admitted all the same; "
                f"to be safe, retry with turn_id {quoted(turn.turn_id)}"
            ) from None
        await self._parts.broker.announce(admitted.effects)
        if admitted.answer == "admitted":
            log.debug("admitted a turn")
            self._admitted(turn)
        return admitted

    def _outcome(self, view: TurnView) -> JsonObject | None:
        if view.closing is None:
            return None
        reply = self._contract.reply(view.turn_id, view.closing.outcome, view.closing.record)
        return reply | ({"handler": view.handler} if view.handler else {})
