"""A history, arranged for the checker's questions."""

import math
from collections import defaultdict
from operator import attrgetter

from tests.chaos.lineage import Lineage
from tests.chaos.steering import folded, joined_turns

# The faults that may take a turn from its handler at any moment, and not only between two commands.
_ABRUPT = {"handler_killed", "handler_frozen", "handler_cut_off", "handler_hurried"}


def grouped(items, *keys):
    groups, key = defaultdict(list), attrgetter(*keys)
    for item in items:
        groups[key(item)].append(item)
    return groups


class Index:
    def __init__(self, history):
        self.messages = {turn.id: turn for turn in history.turns if turn.is_message}
        tries = grouped(history.calls, "turn")
        self.messages_sent = {m: min((call.began for call in tries[m]), default=math.inf) for m in self.messages}
        self.joined = joined_turns(history)
        self.history = history = folded(history, self.joined)
        self.turns = {turn.id: turn for turn in history.turns}
        self.turns_of = grouped(history.turns, "session")
        calls = sorted(history.calls, key=attrgetter("ended"))
        self.calls, self.calls_in = grouped(calls, "turn"), grouped(calls, "session")
        requests = sorted(history.requests, key=attrgetter("time"))
        self.requests = grouped(requests, "turn")
        self.requests_in = defaultdict(list)
        for request in requests:
            self.requests_in[self.turns[request.turn].session].append(request)
        self.stored = grouped(history.stored, "session", "feed")
        self.received = grouped(history.received, "session", "feed")
        self.restores = grouped(history.restores, "session")
        self.listings = grouped(history.listings, "session")
        self.commands = grouped(history.commands, "step")

        inputs = [event.input for event in history.stored if event.input]
        self.steps_asked = {frame.input_id: frame.step for frame in inputs if frame.step}
        self.resolved = {frame.input_id: frame for frame in inputs if frame.by and frame.input_id in self.steps_asked}
        self.answers = grouped((call for call in calls if call.answer), "answer.input_id")
        self.approvals = self._approvals()
        """For each command, when each approval that it may have had was first sent."""

        self.results = {call.turn: call.reply for call in calls if call.verb == "result" and call.reply}
        """The last that `result` said of each turn that Turnpike knows."""
        self.outcomes = {turn: result["outcome"] for turn, result in self.results.items() if result["outcome"]}
        self.frames = {
            turn: range(frames["from_seq"], frames["next_seq"])
            for turn, result in self.results.items()
            if (frames := result["frames"])
        }
        """Each turn's part of its agent feed. One that was stopped while it waited has none."""
        self._over = {turn: self._first_seen_over(turn) for turn in self.turns}
        self.lineage = Lineage(self)

    def sent(self, turn):
        return min((call.began for call in self.calls[turn]), default=math.inf)

    def acknowledged(self, turn):
        return min((call.ended for call in self.calls[turn] if call.admitted), default=math.inf)

    def over(self, turn):
        """When anyone first had its outcome or its `agent_end`."""
        return self._over[turn]

    def may_be_admitted(self, turn):
        return turn in self.results or self.turns[turn].session in self.history.cut_short

    def succeeded(self, turn):
        outcome = self.outcomes.get(turn)
        return outcome is not None and not outcome["is_error"] and outcome["stop_reason"] == "end"

    def undisturbed(self, turn):
        """It succeeded, and left an agent process only to wait for a person."""
        if self.turns[turn].replies and self.may_have_lost_work(turn):
            return False  # It may then have been continued with no request to carry on.
        return self.succeeded(turn) and all(request.latest != "carry on" for request in self.requests[turn])

    def may_have_lost_work(self, turn, handler=None):
        """It failed, or a fault may have cut it off in the middle of a step, or after its last checkpoint."""
        faults = [f for f in self.faults_between(self.sent(turn), self.over(turn)) if handler in (None, f.target)]
        # A drain interrupts commands only when it is three quarters through its three leases.
        is_late = any(f.kind == "handler_drained" and f.ended - f.began > 2.25 * self.history.lease for f in faults)
        has_failed = turn not in self.outcomes or self.outcomes[turn]["is_error"]
        return has_failed or is_late or any(fault.kind in _ABRUPT for fault in faults)

    def faults_between(self, began, ended):
        """Those that were under way at some time in between, or had ended so lately that they were still felt."""
        felt = self.history.lease + self.history.slack
        return [fault for fault in self.history.faults if fault.began <= ended and began <= fault.ended + felt]

    def _approvals(self):
        approvals = defaultdict(list)
        for name, calls in self.answers.items():
            candidates = [call for call in calls if call.accepted] or [call for call in calls if call.may_be_accepted]
            allows = [call for call in candidates if call.answer.decision == "allow"]
            if allows and (name not in self.resolved or self.resolved[name].decision == "allow"):
                approvals[allows[0].answer.step].append(min(call.began for call in allows))
        return approvals

    def _first_seen_over(self, turn):
        times = [call.ended for call in self.calls[turn] if call.outcome]
        if frames := self.frames.get(turn):
            events = self.received[self.turns[turn].session, "agent"]
            times += [event.time for event in events if (event.seq, event.type) == (frames[-1], "agent_end")]
        return min(times, default=math.inf)
