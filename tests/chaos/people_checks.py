"""P11: the checks of steering messages, of inputs and their answers, and of the calls that waited for those."""

import itertools
from collections import Counter

from tests.chaos.causes import was_stopped
from tests.chaos.witness import turn_of


def people_are_heard_once(index):
    yield from _messages_arrive_once(index)
    yield from _joined_messages_are_kept(index)
    yield from _input_frames_pair_up(index)
    yield from _one_answer_stands(index)
    yield from _nothing_runs_unapproved(index)
    yield from _answers_take_effect(index)


def _messages_arrive_once(index):
    """A message is sent again only if a fault took the work that had it, so no conversation has it twice."""
    arrivals = {message: [] for message in index.messages}
    for request in sorted(index.history.requests, key=lambda request: request.time):
        for message, count in Counter(request.prompts + request.messages).items():
            if count > 1 and message in arrivals:
                yield f"the message {message} is in a conversation {count} times"
        for message in (m for m in request.arrivals if index.joined.get(m, request.turn) == request.turn):
            arrivals[message].append(request)
    for message, requests in arrivals.items():
        for request in (r for r in requests if not index.may_have_lost_work(r.turn, r.handler)):
            if message not in index.joined and message in request.messages:
                yield f"the message {message} reached the model in {request.turn}, and became a turn too"
            elif request is not requests[-1]:
                yield f"the message {message} reached the model {len(requests)} times"


def _joined_messages_are_kept(index):
    ancestors = {turn: index.lineage.line(turn)[:-1] for turn in index.turns}
    for message, turn in index.joined.items():
        if index.turns[turn].session != index.messages[message].session:
            yield f"the message {message} has the outcome of {turn}, which is no turn of its session"
            continue
        if index.over(turn) < index.messages_sent[message]:
            yield f"the message {message} joined {turn} after that was seen to be over"
        if any(message in listing.ids for listing in index.history.listings):
            yield f"the message {message} joined {turn}, and is listed as a turn too"
        if was_stopped(index, index.turns[turn]):
            continue
        if index.succeeded(turn) and not any(message in request.messages for request in index.requests[turn][-1:]):
            yield f"the message {message} neither reached the model in {turn} nor became a turn"
        for later in index.history.requests:
            if message not in later.messages and turn in ancestors[later.turn]:
                yield f"the message {message} joined {turn}, but is not in the conversation of {later.turn}"


def _input_frames_pair_up(index):
    for session in index.turns_of:
        frames = [event for event in index.stored[session, "agent"] if event.input]
        for first, second in itertools.zip_longest(frames[::2], frames[1::2]):
            name, kinds = first.input.input_id, (first.type, second and second.type)
            if kinds != ("input_requested", "input_resolved") or second.input.input_id != name:
                yield f"the input frames of {session} do not pair up, from {first.type} of {name} on"
                break
            if (turn := turn_of(first.input.step)) in index.frames and second.seq not in index.frames[turn]:
                yield f"input {name} was resolved outside the frames of {turn}"
    for name, answers in index.answers.items():
        if name not in index.resolved and answers[0].session not in index.history.cut_short:
            yield f"input {name} was listed, and its feed does not say how it ended"


def _one_answer_stands(index):
    for name, answers in index.answers.items():
        if (count := sum(answer.accepted for answer in answers)) > 1:
            yield f"input {name} accepted {count} answers"
    for name, ending in index.resolved.items():
        answers, turn = index.answers[name], index.turns[turn_of(index.steps_asked[name])]
        for call in answers:
            stands = ending.by == "person" and call.answer.reason == ending.reason
            if call.reply and (ending.by, ending.decision) != ("person", call.reply["decision"]):
                yield f"a caller was told {call.reply['decision']} of input {name}, which ended as {ending.how}"
            elif (call.accepted and not stands) or (call.error == "input_expired" and ending.by == "person"):
                yield f"{call.answer.reason} was told {call.error or 'accepted'}, but input {name} has {ending.how}"
        given = {(call.answer.decision, call.answer.reason) for call in answers if call.may_be_accepted}
        has_cause = {
            "person": (ending.decision, ending.reason) in given,
            "timeout": turn.timeout is not None,
            "turn": was_stopped(index, turn) or index.may_have_lost_work(turn.id),
        }
        if not has_cause[ending.by]:
            yield f"input {name} ended as {ending.how}, which nothing accounts for"


def _nothing_runs_unapproved(index):
    """The commands' own notes are held against what the callers sent."""
    for step in (step for turn in index.turns.values() if turn.replies for step in turn.steps):
        approvals, runs = sorted(index.approvals[step]), sorted(command.time for command in index.commands[step])
        if len(runs) > len(approvals):
            yield f"{step} ran {len(runs)} times, with {len(approvals)} approvals"
        elif any(run < approval for run, approval in zip(runs, approvals, strict=False)):
            yield f"{step} ran before it was approved"


def _answers_take_effect(index):
    """A message may turn the model away from a call that it was to make again, and the outcome must then say so."""
    for name, ending in index.resolved.items():
        step = index.steps_asked[name]
        if not index.succeeded(turn := turn_of(step)) or index.may_have_lost_work(turn):
            continue
        warned = {warning["code"] for warning in index.outcomes[turn].get("warnings", ())}
        is_turned_away = turn in index.joined.values() and "approval_unused" in warned
        if ending.decision == "allow" and not index.commands[step] and not is_turned_away:
            yield f"{step} was approved, and never ran"
        is_heard = any(ending.reason in request.reasons for request in index.requests[turn])
        if (ending.by, ending.decision) == ("person", "deny") and not is_heard:
            yield f"the reason for denying {step} never reached the model"
        if list(index.steps_asked.values()).count(step) > 1:
            yield f"a person was asked about {step} more than once"
