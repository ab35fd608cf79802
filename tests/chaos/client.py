"""Calls through the official SDK. They are retried as the manual tells users to, and every try is recorded."""

import time

from tests.chaos.history import Call
from tests.harness import InvocationError, scaled

TRY_SECONDS = 8
_GIVE_UP_SECONDS = 90
_NO_RETRY = {"unknown_turn", "unknown_session", "unknown_path", "not_restorable", "session_exists"}
_NO_RETRY |= {"workspace_lost", "archive_lost", "input_expired", "unknown_input"}


class GaveUp(Exception):
    pass


class Client:
    def __init__(self, caller, history):
        self._caller, self._history = caller, history
        self.workspace_lost, self.archive_lost = set(), set()
        """The sessions that have been answered so."""

    def ask(self, agent, verb, session, turn=None, fields=None, answer=None, *, until=lambda call: call.reply):
        give_up = time.monotonic() + scaled(_GIVE_UP_SECONDS)
        while time.monotonic() < give_up:
            call = self.try_once(agent, verb, session, turn, fields, answer=answer)
            if call.outcome and call.verb == "run":
                self.try_once(agent, "status", session)
            if until(call) or call.error in _NO_RETRY:
                return call
            time.sleep(0.2)
        raise GaveUp(f"a caller gave up on {verb} of {turn or session}; last {call.reply or call.message}")

    def result(self, turn, **options):
        wait = {"wait_ms": int(scaled(TRY_SECONDS / 2) * 1000)}
        return self.ask(turn.agent, "result", turn.session, turn.id, wait, **options)

    def try_once(self, agent, verb, session, turn=None, fields=None, seconds=TRY_SECONDS, answer=None):
        payload = {"session_id": session, "turn_id": turn, **(fields or {})}
        began = time.time()
        try:
            ending = {"reply": self._caller.call(f"{agent}::{verb}", payload, timeout=seconds)}
        except InvocationError as error:
            ending = {"error": error.code, "message": error.message}
        call = Call(verb=verb, session=session, turn=turn, answer=answer, began=began, ended=time.time(), **ending)
        self._history.calls.append(call)
        if call.outcome and call.outcome.get("error_code") == "workspace_lost":
            self.workspace_lost.add(session)
        if call.error == "archive_lost":
            self.archive_lost.add(session)
        return call
