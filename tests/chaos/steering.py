"""Folding steering messages into the turns that they steered.

Most checks are about turns. In the folded history, a message is a turn only where it ran as one.
"""

import math
from operator import attrgetter


def joined_turns(history):
    """For each message that did not become a turn, the turn whose outcome its callers got."""
    messages = {turn.id for turn in history.turns if turn.is_message}
    told = ((call.turn, call.outcome["turn_id"]) for call in history.calls if call.outcome and call.turn in messages)
    return {message: turn for message, turn in told if turn != message}


def folded(history, joined):
    calls = [call.model_copy(update={"turn": joined.get(call.turn, call.turn)}) for call in history.calls]
    requests = list(_with_true_arrivals(history))
    starts = {turn.id: _start_of(turn.id, requests, calls) for turn in history.turns if turn.is_message}
    starts |= dict.fromkeys(joined)
    turns = [turn for turn in history.turns if turn.id not in joined]
    requests = [_folded(request, starts) for request in requests]
    return history.model_copy(update={"turns": turns, "calls": calls, "requests": requests})


def _with_true_arrivals(history):
    """A CLI may drop an answer for a message. It then sends its last request again, with the message added."""
    sessions, last = {turn.id: turn.session for turn in history.turns}, {}
    for request in sorted(history.requests, key=attrgetter("time")):
        session = sessions[request.turn]
        before, last[session] = last.get(session), request
        if before and request.arrivals and _only_adds_messages(before, request):
            added = request.prompts[len(before.prompts) :]
            yield request.model_copy(update={"arrivals": added, "latest": "work", "file": None})
        else:
            yield request


def _only_adds_messages(before, request):
    said, added = request.prompts[: len(before.prompts)], request.prompts[len(before.prompts) :]
    is_otherwise_same = attrgetter("handler", "latest", "answers", "steps")
    is_longer = said == before.prompts and added and set(added) <= set(request.arrivals)
    return is_longer and is_otherwise_same(before) == is_otherwise_same(request)


def _start_of(message, requests, calls):
    """The request with which a message began as a turn. Any that had it before belongs to the turn that it steered."""
    ends = {call.turn: call for call in sorted(calls, key=attrgetter("ended"), reverse=True) if call.outcome}
    # If its turn failed before any answer, the next message's turn begins with a request that ends with both.
    over = ends[message].ended if message in ends else math.inf
    if not (arrivals := [request for request in requests if message in request.arrivals and request.time <= over]):
        return None
    start = arrivals[-1]
    # A turn that failed may have given the message to the model, and the message's own turn then have got nowhere.
    earlier = start.prompts[: start.prompts.index(message)]
    failed = (ends[turn] for turn in earlier if turn in ends and ends[turn].outcome["is_error"])
    was_early = any(end.ended > start.time and end.outcome.get("handler") == start.handler for end in failed)
    got_nowhere = message in ends and ends[message].outcome["stop_reason"] != "end"
    return None if was_early and got_nowhere else start


def _folded(request, starts):
    """`starts` has every message, with the request that began its turn, if there was one."""
    prompts, messages, owners = [], [], {}
    for turn in request.prompts:
        if prompts and turn in starts and not (starts[turn] and starts[turn].time <= request.time):
            messages.append(turn)
            owners[turn] = prompts[-1]
        else:
            prompts.append(turn)
    changes = {"prompts": prompts, "messages": messages, "answers": [owners.get(t, t) for t in request.answers]}
    if starts.get(prompts[-1]) is request:
        changes |= {"latest": "prompt", "file": None}
    return request.model_copy(update=changes)
