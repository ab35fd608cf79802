"""The promises, as questions to a history. Nothing here does I/O or knows how Turnpike works inside."""

import itertools
import math
import signal
from collections import Counter
from typing import NamedTuple

from tests.chaos.causes import failures_have_a_cause, moves_have_a_cause
from tests.chaos.history_checks import deleted_is_gone, restores_are_exact, storage_is_exact, turns_are_listed
from tests.chaos.index import Index, grouped
from tests.chaos.ledger_checks import ledger_is_true
from tests.chaos.people_checks import people_are_heard_once
from tests.chaos.witness import file_lines, turn_of

# The faults that end a relay or handler, with the status that it then has.
_ENDINGS = dict.fromkeys(("handler_killed", "relay_killed"), -signal.SIGKILL)
_ENDINGS |= dict.fromkeys(("handler_drained", "handler_hurried", "relay_drained"), 0)
_RELAY_BYTES = 512_000_000


class Violation(NamedTuple):
    promise: str
    text: str


def check(history):
    index = Index(history)
    return [Violation(promise, text) for promise, find in CHECKS.items() for text in dict.fromkeys(find(index))]


def one_live_turn(index):
    for requests in index.requests_in.values():
        spells = Counter(turn for turn, _ in itertools.groupby(request.turn for request in requests))
        for turn in (turn for turn, count in spells.items() if count > 1):
            yield f"{turn} asked the model both before and after another turn of its session"
    for turns in index.turns_of.values():
        ran = sorted((turn for turn in turns if turn.id in index.frames), key=lambda turn: index.frames[turn.id].start)
        for first, second in itertools.pairwise(ran):
            if index.frames[second.id].start < index.frames[first.id].stop:
                yield f"the frames of {first.id} and {second.id} overlap"
        for first, second in itertools.combinations(ran, 2):
            if first.on_busy != "interrupt" and index.acknowledged(second.id) < index.sent(first.id):
                yield f"{first.id} overtook {second.id}, which was admitted before it was sent"


def settles_once(index):
    for turn in index.turns:
        calls = index.calls[turn]
        is_admitted = turn in index.results or any(call.admitted for call in calls)
        if is_admitted and turn not in index.outcomes and index.turns[turn].session not in index.history.cut_short:
            yield f"{turn} was admitted, and is {index.results.get(turn, {}).get('state', 'unknown')} in the end"
        outcomes = [call.outcome for call in calls if call.outcome]
        if other := next((outcome for outcome in outcomes if outcome != outcomes[0]), None):
            yield f"{turn} has two outcomes: {outcomes[0]} and {other}"
        if turn in index.results and all(call.busy for call in calls if call.verb in ("run", "start")):
            yield f"{turn} was refused, and admitted all the same"
    for session, turns in index.turns_of.items():
        if session in index.history.cut_short:
            continue
        feed = index.stored[session, "agent"]
        settled = [turn.id for turn in turns if turn.id in index.outcomes]
        counts = Counter(event.type for event in feed)
        if not counts["turn_end"] == counts["agent_end"] == len(settled):
            yield (
                f"{session} has {len(settled)} settled turns, "
                f"but {counts['turn_end']} turn_end and {counts['agent_end']} agent_end"
            )
        for turn in (turn for turn in settled if turn in index.frames):
            closing = [(event.type, event.stop_reason) for event in feed if event.seq in index.frames[turn][-2:]]
            if closing != [("turn_end", index.outcomes[turn]["stop_reason"]), ("agent_end", None)]:
                yield f"{turn} ended as {index.outcomes[turn]['stop_reason']}, but its last frames are {closing}"


def prompted_once(index):
    for turn in index.turns:
        requests = index.requests[turn]
        if len(starts := [request.handler for request in requests if request.latest == "prompt"]) > 1:
            yield f"{turn} was started {len(starts)} times, on {', '.join(starts)}"
        if requests and not index.may_be_admitted(turn):
            yield f"{turn} reached the model, but Turnpike does not know it"
    for request in index.history.requests:
        for turn in (turn for turn, count in Counter(request.prompts).items() if count > 1):
            yield f"the prompt of {turn} is in a conversation more than once"


def success_is_remembered(index):
    for turn in filter(index.succeeded, index.turns):
        requests, messages = index.requests[turn], (m for m, joined in index.joined.items() if joined == turn)
        answers = [index.turns[turn].answer, *(index.messages[message].answer for message in messages)]
        # An agent that was moved just after it had answered is asked to carry on, and so answers once more.
        if not requests or not (index.outcomes[turn]["result"] in answers or turn in requests[-1].answers):
            yield f"{turn} succeeded with {index.outcomes[turn]['result']!r}, which the model did not say to it"
    for later in index.history.requests:
        for turn in filter(index.succeeded, index.lineage.line(later.turn)[:-1]):
            if not (turn in later.prompts and turn in later.answers):
                yield f"{turn} succeeded, but is not in the conversation of {later.turn} on {later.handler}"


def successes_are_checked(index):
    for turn in filter(index.succeeded, index.turns):
        due = {"exit_code": 0, "output": f"{turn}\n"} if index.turns[turn].checked else None
        if (found := index.outcomes[turn].get("check")) != due:
            yield f"{turn} succeeded with {found} for its check"


def nothing_without_the_lease(index):
    history = index.history
    for what, acts in (("asked the model", history.requests), ("ran a command", history.commands)):
        for act in acts:
            if act.time > index.over(act.turn) + history.slack:
                yield f"the agent of {act.turn} {what} after the turn was over"
    for requests in index.requests_in.values():
        for before, request in itertools.pairwise(requests):
            # A CLI may take up an approved call where it was parked, with no word to the model.
            is_taken_up = request.file and index.approvals[request.file[-1]] and request.file[-1] not in before.steps
            if request.handler != before.handler and request.latest == "work" and not is_taken_up:
                yield f"{request.handler} went on with {request.turn} after {before.handler} had taken the session"
    for event in history.stored:
        for turn in event.turns if event.feed == "agent" else ():
            if turn in index.outcomes and event.seq not in index.frames.get(turn, ()):
                yield f"{turn} wrote to the feed outside its own frames"


def feeds_are_whole(index):
    for session, feed in sorted({*index.stored, *index.received}):
        name = f"the {feed} feed of {session}"
        stored, received = index.stored[session, feed], index.received[session, feed]
        if session in index.history.cut_short:
            received = [event for event in received if event.seq < len(stored)]
        if [event.seq for event in stored] != list(range(len(stored))):
            yield f"{name} is not numbered from 0 without a gap"
        if earlier := [event for event in received if stored and event.epoch != stored[0].epoch]:
            faults = index.faults_between(earlier[0].time, math.inf)
            if not any(fault.kind == "redis_failed_over" for fault in faults):
                yield f"{name} changed its epoch, though Redis lost nothing"
        identities = {(event.seq, event.event_id, event.digest) for event in stored}
        for event in received:
            if event not in earlier and (event.seq, event.event_id, event.digest) not in identities:
                yield f"the consumer got an event {event.seq} that is not the one in {name}"
        for first, last, since, until in _gaps(stored, received):
            # An engine that is killed takes with it the events that it was offered and had not passed on.
            if not any(fault.kind == "engine_restarted" for fault in index.faults_between(since, until)):
                yield f"the consumer never got events {first} to {last} of {name}"
    digests = {event.place: event.digest for event in index.history.stored}
    for event in (event for event in index.history.replayed if digests.get(event.place) != event.digest):
        yield f"the {event.feed} feed of {event.session} no longer has what an earlier replay gave"


def _gaps(stored, received):
    """Each stretch that never arrived, with the times at which the events on either side of it did."""
    known = {(event.seq, event.digest) for event in stored}
    arrivals = {event.seq: event.time for event in reversed(received) if (event.seq, event.digest) in known}
    for arrived, stretch in itertools.groupby((event.seq for event in stored), arrivals.__contains__):
        if not arrived:
            seqs = list(stretch)
            yield seqs[0], seqs[-1], arrivals.get(seqs[0] - 1, -math.inf), arrivals.get(seqs[-1] + 1, math.inf)


def lock_is_free_when_seen_over(index):
    for session, calls in index.calls_in.items():
        for call in calls:
            live = call.reply.get("turn") if call.verb == "status" and call.reply else None
            if live and index.over(live["turn_id"]) < call.began:
                yield f"status showed {live['turn_id']} as live after it was seen to be over"
            others = filter(
                index.may_be_admitted, (turn.id for turn in index.turns_of[session] if turn.id != call.turn)
            )
            is_refused = call.busy or call.error == "session_busy"
            if is_refused and not any(index.sent(t) < call.ended and index.over(t) > call.began for t in others):
                yield f"{call.turn or call.verb} was refused as busy when every other turn was seen to be over"


def files_agree(index):
    lineage = index.lineage
    for turn in index.turns:
        settled = _settled_file(index, lineage.previous.get(turn))
        for request in (request for request in index.requests[turn] if request.file):
            where = f"the file that {turn} saw on {request.handler}"
            if missing := [step for step in request.steps if step not in request.file]:
                yield f"{where} lacks {missing[0]}, which its conversation tells of"
            yield from _file_faults(index, where, request.file, settled)
            if index.undisturbed(turn):
                settled = request.file
    for call in (call for call in index.history.calls if call.verb == "workspace::diff" and call.reply):
        settled = _settled_file(index, lineage.head(call.session, call.began))
        yield from _file_faults(index, f"the stored file of {call.session}", file_lines(call.reply["patch"]), settled)
    ran = grouped(index.history.commands, "turn")
    for turn in filter(index.undisturbed, index.turns):
        steps, due = [command.step for command in ran[turn]], _steps_due(index, turn)
        if steps != (due[: len(steps)] if turn in index.joined.values() else due):  # A message may end its script.
            yield f"{turn} succeeded undisturbed, but its commands ran as {steps}"


def _steps_due(index, turn):
    """Its commands, but for those that a person, a timeout or an unreachable gate denied."""
    denied = {index.steps_asked[name] for name, ending in index.resolved.items() if ending.decision == "deny"}
    denied |= {step for request in index.requests[turn] for step in request.unreachable}
    return [step for step in index.turns[turn].steps if step not in denied]


def _settled_file(index, point):
    """The file as the last successful turn before a point left it."""
    turns = filter(index.undisturbed, index.lineage.line(point))
    return [[], *(request.file for turn in turns for request in index.requests[turn] if request.file)][-1]


def _file_faults(index, where, lines, settled):
    if lines[: len(settled)] != settled:
        yield f"{where} does not begin with what a successful turn left in it, up to {settled[-1]}"
    for step, count in Counter(lines).items():
        turn = turn_of(step)
        if count > 1 and not (index.turns[turn].on_crash == "continue" and not index.undisturbed(turn)):
            yield f"{where} has {step} {count} times"


def services_stay_up_and_bounded(index):
    history = index.history
    for end in history.exits:
        under_way = (f for f in history.faults if f.target == end.service and f.began <= end.time <= f.ended)
        if not any(_ENDINGS.get(fault.kind) == end.status for fault in under_way):
            yield f"{end.service} exited with status {end.status}, which no fault accounts for"
    if history.relay_peak_bytes >= _RELAY_BYTES:
        yield f"a relay grew to {history.relay_peak_bytes / 1e6:.0f} MB"


def nothing_else_went_wrong(index):
    """A junk message may cost each service one line in its log. Any other error is a fault."""
    yield from index.history.incidents
    lines = Counter()
    for error in index.history.errors:
        junk = [fault for fault in index.faults_between(error.time, error.time) if fault.kind == "nats_junk"]
        lines[cause := (error.service, *(fault.began for fault in junk))] += 1
        if lines[cause] > sum(fault.effects.get("sent", 0) for fault in junk):
            yield f"{error.service} logged: {error.text}"


CHECKS = {
    "P1": one_live_turn,
    "P2": settles_once,
    "P3": prompted_once,
    "P4": success_is_remembered,
    "P5": nothing_without_the_lease,
    "P6": feeds_are_whole,
    "P7": lock_is_free_when_seen_over,
    "P9": services_stay_up_and_bounded,
    "P10": restores_are_exact,
    "P11": people_are_heard_once,
    "files": files_agree,
    "checks": successes_are_checked,
    "turns": turns_are_listed,
    "deletes": deleted_is_gone,
    "storage": storage_is_exact,
    "ledger": ledger_is_true,
    "causes": failures_have_a_cause,
    "moves": moves_have_a_cause,
    "services": nothing_else_went_wrong,
}
