"""The person whom turns ask about their commands, and the policy that refers those commands to one."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.chaos import witness
from tests.chaos.history import Answer

_OPPOSITE = {"allow": "deny", "deny": "allow"}


async def policy(question):
    return {"decision": "needs_approval" if witness.ASKS in json.dumps(question["args"]) else "allow"}


class Person:
    def __init__(self, client, history):
        self._client, self._hold = client, history.hold
        self._numbers = itertools.count(1)

    def attend(self, turn):
        """Replies to each of the turn's inputs as planned, until the turn is over."""
        afterthoughts = []
        while self._wait(turn, lambda result: result["state"] == "needs_input"):
            listed = self._client.ask(turn.agent, "inputs::list", turn.session).reply
            for asked in (asked for asked in listed["inputs"] if asked["turn_id"] == turn.id):
                about = {"input_id": asked["input_id"], "step": witness.step_in(asked["args"])}
                reply = turn.replies[turn.steps.index(about["step"])]
                self._reply(turn, about, reply)
                afterthoughts += [about | {"decision": _OPPOSITE[reply.decision]}] if reply.again else []
        for afterthought in afterthoughts:
            self._respond(turn, **afterthought)

    def _reply(self, turn, about, reply):
        time.sleep(reply.delay * self._hold)
        result = self._wait(turn, lambda result: not (reply.parked and result["handler"]))
        if reply.stops:
            self._client.ask(turn.agent, "stop", turn.session, turn.id)
        respond = partial(self._respond, turn, parked=bool(result) and not result["handler"], **about)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(respond, filter(None, (reply.decision, reply.rival))))

    def _respond(self, turn, decision, **about):
        answer = Answer(decision=decision, reason=witness.reason(next(self._numbers)), **about)
        fields = answer.model_dump(include={"input_id", "decision", "reason"})
        self._client.ask(turn.agent, "respond", turn.session, turn.id, fields, answer)

    def _wait(self, turn, condition):
        """The first `result` that meets the condition, or None if the turn is over first."""

        def is_due(call):
            return call.reply and (call.outcome or condition(call.reply))

        call = self._client.ask(turn.agent, "result", turn.session, turn.id, until=is_due)
        return None if call.outcome else call.reply
