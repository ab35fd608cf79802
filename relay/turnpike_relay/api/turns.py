"""`run`, `start`, `task`, `steer`, `follow_up`, `result` and `stop`."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import cast

from turnpike_core.broker import Broker
from turnpike_core.contract.queries import ResultQuery, SteerRequest, StopRequest, TaskFields
from turnpike_core.contract.replies import (
    BusyReply,
    FollowUpReply,
    PromptlessReply,
    ResultReply,
    RunReply,
    StartReply,
    SteerReply,
    StopReply,
)
from turnpike_core.contract.requests import RunRequest
from turnpike_core.engine import Call
from turnpike_core.errors import CannotSteer, InvalidRequest, StoreUnavailable
from turnpike_core.queries.turns import result_reply, run_reply
from turnpike_core.store import Store
from turnpike_core.store.effects import Effects
from turnpike_core.store.keys import TurnKey, session_key, turn_key
from turnpike_core.store.turns import Admission, NewTurn, TurnView
from turnpike_core.telemetry import logs
from turnpike_core.telemetry.tracing import Span
from turnpike_core.values.text import quoted
from turnpike_relay import admission
from turnpike_relay.admission import AdmissionConfig
from turnpike_relay.delivery import Delivery
from turnpike_relay.iii_context import IiiContext
from turnpike_relay.waiters import Waiters, unknown_turn

log = logging.getLogger(__name__)

_NO_LIVE_RUN = {"reason": "no live run"}


class _Promptless(Exception):
    def __init__(self, reply: PromptlessReply | BusyReply) -> None:
        self.reply = reply


class TurnFunctions:
    def __init__(
        self,
        store: Store,
        broker: Broker,
        waiters: Waiters,
        config: Callable[[], AdmissionConfig],
        context: IiiContext,
        delivery: Delivery,
        admitted: Callable[[NewTurn], None],
    ) -> None:
        self._store, self._broker, self._waiters, self._config = store, broker, waiters, config
        self._context, self._delivery, self._admitted = context, delivery, admitted
        self._settings, self._contract = config().settings, config().contract
        self._agent = self._contract.name

    async def run(self, call: Call) -> RunReply | BusyReply | PromptlessReply:
        with Span(f"{self._agent}::run", call.trace) as span:
            config = self._config()
            try:
                turn = await self._new_turn(self._request(call), config, span)
            except _Promptless as promptless:
                return promptless.reply
            turn_id, key = turn.turn_id, turn_key(self._agent, turn.turn_id)
            with self._waiters.register(key) as waiter:
                admitted = await self._admit(turn, config, call)
                if admitted.answer == "busy":
                    return _busy(admitted.session_id)
                if admitted.answer == "joined":
                    waiter.set()
                catch_up = partial(self._delivery.catch_up, session_key(self._agent, admitted.session_id))
                del turn, admitted, config  # Thousands of calls may wait here, and none needs its request.
                call.hold()
                view = await self._waiters.settled(key, turn_id, waiter, call.ticket, catch_up)
            assert view.closing
            return run_reply(self._contract, view, view.closing)

    async def start(self, call: Call, task: str | None = None) -> StartReply:
        with Span(f"{self._agent}::{'start' if task is None else 'task'}", call.trace) as span:
            config = self._config()
            try:
                turn = await self._new_turn(self._request(call), config, span, task)
            except _Promptless as promptless:
                return _not_started(promptless.reply)
            admitted = await self._admit(turn, config, call)
        if admitted.answer == "busy":
            return _not_started(_busy(admitted.session_id))
        return {"session_id": admitted.session_id, "started": True, "turn_id": turn.turn_id}

    async def task(self, call: Call) -> StartReply:
        return await self.start(call, admission.parse(TaskFields, call, self._settings).task)

    async def steer(self, call: Call) -> SteerReply:
        session_id, is_live = await self._message(call, "steer", at_end=False)
        return cast("SteerReply", {"session_id": session_id, "steered": is_live} | ({} if is_live else _NO_LIVE_RUN))

    async def follow_up(self, call: Call) -> FollowUpReply:
        session_id, is_live = await self._message(call, "follow_up", at_end=True)
        return cast("FollowUpReply", {"session_id": session_id, "queued": is_live} | ({} if is_live else _NO_LIVE_RUN))

    async def result(self, call: Call) -> ResultReply:
        query = admission.parse(ResultQuery, call, self._settings)
        key = turn_key(self._agent, query.turn_id)
        view = None
        if query.wait_ms:
            call.hold()
            with self._waiters.register(key) as waiter, suppress(TimeoutError):
                waiter.set()
                async with asyncio.timeout(query.wait_ms / 1000):
                    view = await self._waiters.settled(key, query.turn_id, waiter, call.ticket)
            if view is None:
                await call.ticket.resume()
        if (view := view or await self._read(key, call)) is None:
            raise unknown_turn(query.turn_id)
        return result_reply(self._contract, view)

    async def stop(self, call: Call) -> StopReply:
        request = admission.parse(StopRequest, call, self._settings)
        stopped, effects = await self._store.turns.stop(self._agent, request.session_id, request.turn_id)
        await self._broker.announce(effects)
        if not stopped:
            return cast("StopReply", {"session_id": request.session_id, "stopped": False} | _NO_LIVE_RUN)
        return cast("StopReply", {"session_id": request.session_id, "stopped": True, **self._contract.stopped_reply})

    async def _read(self, key: TurnKey, call: Call) -> TurnView | None:
        return await self._store.turns.read(key, call.ticket.need_to_read)

    def _request(self, call: Call) -> RunRequest:
        asked: RunRequest = admission.parse(self._contract.request_model, call, self._settings)
        call.forget()
        return asked

    async def _message(self, call: Call, verb: str, *, at_end: bool) -> tuple[str, bool]:
        """Admit a steering message that begins no turn. Returns its session's id, and whether that has a live turn."""
        with Span(f"{self._agent}::{verb}", call.trace) as span:
            fields = admission.parse(SteerRequest, call, self._settings).values()
            call.forget()
            config, asked = self._config(), self._contract.request_model.parse(fields | {"on_busy": "steer"})
            turn = replace(await self._new_turn(asked, config, span), only_if_live=True, at_end=at_end)
            return turn.session_id, (await self._admit(turn, config, call)).answer != "idle"

    async def _new_turn(
        self, asked: RunRequest, config: AdmissionConfig, span: Span, task: str | None = None
    ) -> NewTurn:
        if task and asked.on_busy == "steer":
            raise CannotSteer("a task has an outcome of its own, so it cannot steer a turn; call `start` for that")
        session_id = str(uuid.uuid4()) if asked.session_id is None else asked.session_id
        turn_id = asked.turn_id or str(uuid.uuid4())
        logs.about(agent=self._agent, session_id=session_id, turn_id=turn_id)
        span.note(agent=self._agent, session_id=session_id, turn_id=turn_id)
        prompt = task or await self._prompt(asked, session_id)
        context = await self._context.text() if config.wants_context(asked) else None
        return config.new_turn(asked, session_id, turn_id, prompt, context, task, span.trace)

    async def _prompt(self, request: RunRequest, session_id: str) -> str:
        try:
            return self._contract.prompt(request)
        except InvalidRequest as error:
            if (reply := self._contract.promptless_reply(session_id, error)) is None:
                raise
        session = await self._store.sessions.read(session_key(self._agent, session_id))
        raise _Promptless(_busy(session_id) if session.live else reply)

    async def _admit(self, turn: NewTurn, config: AdmissionConfig, call: Call) -> Admission:
        try:
            config.check(turn.request)
            if turn.request.files:
                session = await self._store.sessions.read(session_key(self._agent, turn.session_id))
                config.check_files(turn.request, session)
        except InvalidRequest:
            # The configuration may have changed since a retry's first call, and a refusal says that nothing ran.
            known = turn.request.turn_id and await self._read(turn_key(self._agent, turn.turn_id), call)
            if known and known.fingerprint == turn.fingerprint:
                return Admission("joined", known.session_id, Effects())
            raise
        try:
            admitted = await self._store.turns.admit(turn)
        except StoreUnavailable as error:
            raise StoreUnavailable(
                f"{error}. The turn may have been admitted all the same; "
                f"to be safe, retry with turn_id {quoted(turn.turn_id)}"
            ) from None
        await self._broker.announce(admitted.effects)
        if admitted.answer == "admitted":
            log.debug("admitted a turn")
            self._admitted(turn)
        return admitted


def _busy(session_id: str) -> BusyReply:
    return {"session_id": session_id, "busy": True, "reason": "a run is already active for this session"}


def _not_started(why: PromptlessReply | BusyReply) -> StartReply:
    return cast("StartReply", {**why, "started": False})
