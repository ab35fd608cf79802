"""The check that the ledger agrees with what the scripted model served."""

import itertools

from tests.chaos.index import grouped

TOKENS = {"input_tokens": 100, "output_tokens": 10}
"""The scripted model reports these for each request."""


def ledger_is_true(index):
    history = index.history
    if history.ledger is None:
        return
    for agent, turns in grouped(index.turns.values(), "agent").items():
        served = sum(len(index.requests[turn.id]) for turn in turns)
        in_flight = [request for turn in turns for request in _in_flight(index, turn.id)]
        # A sandbox's proxy estimates a cut call's input from its bytes. A call entered twice still shows in the output.
        may_be_estimated = any(request.handler in history.sandboxed for request in in_flight)
        for kind, tokens in TOKENS.items():
            entered = history.ledger.get(agent, {}).get(kind, 0) / tokens
            said = f"the ledger has the {kind} of {entered:g} calls by {agent}, and the model served {served}"
            if entered > served + history.other_requests and not (may_be_estimated and kind == "input_tokens"):
                yield said
            elif entered < served - len(in_flight):
                yield f"{said}, of which {len(in_flight)} were in flight when a turn was cut"


def _in_flight(index, turn):
    """The calls of a turn that may have gone unrecorded. A turn that ran straight to its answer has none."""
    spell = []
    for request, following in itertools.pairwise([*index.requests[turn], None]):
        spell.append(request)
        if following:
            goes_on = following.latest == "work" and following.handler == request.handler and not following.arrivals
        else:
            goes_on = index.succeeded(turn)
        if not goes_on:
            yield from (one for one in spell if one is request or _was_cut_off(index, one))
            spell = []


def _was_cut_off(index, request):
    """Until its lease ends, an agent goes on though its handler is gone or cannot write."""
    faults = index.faults_between(request.time, request.time + index.history.slack)
    return any(fault.target == request.handler or fault.kind.startswith("redis") for fault in faults)
