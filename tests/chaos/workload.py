"""Callers and a consumer, all through the official SDK. They retry as the manual tells users to, and record it all."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from tests.chaos import witness
from tests.chaos.history import Call
from tests.harness import InvocationError, scaled

_FIELDS = {"iii_context": False, "permission_mode": "bypassPermissions", "sandbox_mode": "danger-full-access"}
# With these a turn also has the relay call the directory and the session worker. Every other session sends them.
_NEIGHBOURLY = {"iii_context": True, "parent_session_id": "chaos"}
_NO_RETRY = ("unknown_turn", "unknown_session", "workspace_lost")
_TRY_SECONDS = 8
_GIVE_UP_SECONDS = 90
_DELIVERY_SECONDS = 15
_FEEDS = ("agent", "raw")


class GaveUp(Exception):
    pass


class Workload:
    def __init__(self, deployment, history, pace, planned_sessions):
        fleet, self._history, self._pace = deployment.fleet, history, pace
        self._caller, self._consumer = deployment.caller(), fleet.caller()
        self._notes = fleet.directory / "commands.txt"
        self._errands = ThreadPoolExecutor(16)
        self._sessions, self._lost, self._numbers = [], set(), itertools.count(planned_sessions)
        for feed in _FEEDS:
            self._consumer.serve(f"chaos::{feed}", self._receiver(feed))

    def play(self, session):
        try:
            while session and not self._pace.abandoned:
                session = self._play(session)
        except GaveUp as error:
            self._history.incidents.append(str(error))
            self._pace.abandon()

    def _play(self, session):
        """A session that has lost its workspace is of no more use, so the rest of its moves go to a new one."""
        self._bind(session)
        for number, move in enumerate(session.moves, 1):
            if not self._pace.start_turns(move.size):
                return None
            self._history.turns.extend(move.turns)
            getattr(self, move.kind)(move, *move.turns)
            if session.id in self._lost and (rest := session.moves[number:]):
                return session.successor(f"s{next(self._numbers)}", rest)
        self._ask(session.agent, "workspace::diff", session.id)
        return None

    def _bind(self, session):
        for feed in _FEEDS:
            binding = {"function_id": f"chaos::{feed}", "config": {"session_id": session.id}}
            self._consumer.sdk.register_trigger({"type": f"{session.agent}::{feed}-event", **binding})
        self._ask(session.agent, "status", session.id, caller=self._consumer)  # a round trip, behind the bindings
        self._sessions.append(session)

    def run(self, move, turn):
        """An impatient caller's first try times out while the turn goes on."""
        self._send("run", turn, first_try=move.delay if move.choice and turn.pause else None)

    def start(self, move, turn):
        self._start_all([turn])
        self._wait_for([turn])

    def twice(self, move, turn):
        """The same call twice at once, and perhaps again when it is over."""
        twin = self._errands.submit(self._send, "run", turn)
        self._send("run", turn)
        twin.result()
        if move.choice:
            self._send("run", turn)

    def enqueue(self, move, *turns):
        self._start_all(turns)
        self._wait_for(turns)

    def interrupt(self, move, first, second):
        self._start_all([first])
        time.sleep(move.delay)
        self._send("run", second)
        self._wait_for([first])

    intrude = interrupt  # they differ in the second turn's `on_busy`

    def stop(self, move, *turns):
        self._start_all(turns)
        time.sleep(move.delay)
        last = turns[-1]
        self._ask(last.agent, "stop", last.session, last.id if move.choice else None)
        self._wait_for(turns)

    def read_back(self):
        """With every fault mended: each turn's result, each feed, and time for the consumer to catch up."""
        history = self._history
        try:
            list(self._errands.map(self._read_result, history.turns))
            for events in self._errands.map(self._replay, self._sessions):
                history.stored += events
        except GaveUp as error:
            history.incidents.append(str(error))
        count, since = -1, time.monotonic()
        wanted = {event.place for event in history.stored}
        while missing := wanted - {event.place for event in list(history.received)}:
            if len(missing) != count:
                count, since = len(missing), time.monotonic()
            elif time.monotonic() - since > scaled(_DELIVERY_SECONDS):
                break
            time.sleep(0.2)
        history.commands = witness.commands(self._notes)

    def close(self):
        self._pace.abandon()
        self._errands.shutdown(cancel_futures=True)

    def _receiver(self, feed):
        async def receive(payload):
            event = witness.event(feed, payload, time.time())
            self._history.received.append(event)
            if (feed, event.type) == ("agent", "agent_end") and not self._pace.abandoned:
                self._errands.submit(self._try, self._consumer, payload["source"], "status", event.session)

        return receive

    def _start_all(self, turns):
        for turn in turns:
            self._send("start", turn)

    def _wait_for(self, turns):
        for turn in turns:
            wait = {"wait_ms": int(scaled(_TRY_SECONDS / 2) * 1000)}
            self._ask(turn.agent, "result", turn.session, turn.id, wait, until=lambda call: call.outcome)

    def _send(self, verb, turn, first_try=None):
        fields = {"prompt": witness.prompt(turn, self._notes), "on_busy": turn.on_busy, "on_crash": turn.on_crash}
        fields |= _NEIGHBOURLY if int(turn.session[1:]) % 2 == 0 else {}
        if first_try:
            self._try(self._caller, turn.agent, verb, turn.session, turn.id, _FIELDS | fields, first_try)
        self._ask(turn.agent, verb, turn.session, turn.id, _FIELDS | fields)

    def _read_result(self, turn):
        self._ask(turn.agent, "result", turn.session, turn.id, {"wait_ms": int(scaled(_TRY_SECONDS / 2) * 1000)})

    def _replay(self, session):
        events = []
        for feed in _FEEDS:
            page = {"has_more": True, "next_seq": 0}
            while page and page["has_more"]:
                fields = {"feed": feed, "from_seq": page["next_seq"]}
                call = self._ask(session.agent, "events::list", session.id, None, fields)
                page, call.reply = call.reply, call.reply and {}
                events += [witness.event(feed, payload) for payload in page["events"]] if page else []
        return events

    def _ask(self, agent, verb, session, turn=None, fields=None, *, caller=None, until=lambda call: call.reply):
        give_up = time.monotonic() + scaled(_GIVE_UP_SECONDS)
        while time.monotonic() < give_up:
            call = self._try(caller or self._caller, agent, verb, session, turn, fields)
            if call.outcome and call.outcome.get("error_code") == "workspace_lost":
                self._lost.add(session)
            if call.outcome and call.verb == "run":
                self._try(self._caller, agent, "status", session)
            if until(call) or call.error in _NO_RETRY:
                return call
            time.sleep(0.2)
        raise GaveUp(f"a caller gave up on {verb} of {turn or session}; last {call.reply or call.message}")

    def _try(self, caller, agent, verb, session, turn=None, fields=None, seconds=_TRY_SECONDS):
        payload = {"session_id": session, "turn_id": turn, **(fields or {})}
        began = time.time()
        try:
            answer = {"reply": caller.call(f"{agent}::{verb}", payload, timeout=seconds)}
        except InvocationError as error:
            answer = {"error": error.code, "message": error.message}
        call = Call(verb=verb, session=session, turn=turn, began=began, ended=time.time(), **answer)
        self._history.calls.append(call)
        return call
