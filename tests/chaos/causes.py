"""The checks that a fault accounts for every failure, refusal and move."""

import itertools
import math

_OUTAGES = ("redis_restarted", "redis_failed_over", "redis_slot_moved", "redis_full")
_OUTAGES += ("nats_restarted", "nats_wiped", "nats_leader_killed")
# For each failure, the faults that can account for it. All of a tuple must have come together.
_CAUSES = {
    "handler_lost": [
        ("handler_killed",),
        ("handler_frozen",),
        ("handler_cut_off",),
        ("handler_hurried",),
        *(("handler_drained", other) for other in (*_OUTAGES, "agent_hung")),
    ],
    "agent_crashed": [("agent_killed",), ("handler_broken",)],  # which kills paused agents, taking them for warm ones
    "agent_idle": [("agent_hung",)],
    "agent_start_failed": [("agent_killed",), ("agent_hung",)],
    "transcript_not_saved": [("agent_killed",), ("agent_hung",)],
    "store_full": [("redis_full",)],
}
# The bus's own errors and Turnpike's passing ones, which a caller answers by trying again.
_RETRIED = {"timeout", "function_not_found", "invocation_stopped", "invocation_error", "connection_closed"}
_RETRIED |= {"store_unavailable", "store_full", "blobs_unavailable", "relay_draining", "archive_unavailable"}
# Refusals that another check judges. For other verbs P2 and `turns` say when a turn or a session must be known.
_JUDGED_ELSEWHERE = {
    "sessions::fork": set(),
    "sessions::rewind": {"session_busy"},
    "workspace::read": {"unknown_path", "unknown_session"},
    "respond": {"input_expired"},
}
# How a flood's requests are answered when all is well: by a reply, by what is wrong with them, or by a lack of room.
_FLOOD_ANSWERS = {"answered", "unknown_pool", "invocation_failed", "request_too_large", "overloaded"}
# The faults for which a running turn may leave its handler.
_MOVERS = {"handler_killed", "handler_frozen", "handler_cut_off", "handler_drained", "handler_hurried"}


def failures_have_a_cause(index):
    for turn, outcome in index.outcomes.items():
        if outcome["stop_reason"] == "aborted" and not was_stopped(index, index.turns[turn]):
            yield f"{turn} was aborted, and nobody had stopped or interrupted it"
        elif outcome["is_error"] and not _was_hit(index, index.turns[turn], outcome):
            yield f"{turn} failed as {outcome.get('error_code')}, which no fault accounts for: {outcome['result']}"
    for call in index.history.calls:
        expected = _RETRIED | _JUDGED_ELSEWHERE.get(call.verb, {"unknown_turn", "unknown_session"})
        if call.error == "archive_lost" and _was_wiped_asleep(index, call):
            continue
        if call.error == "workspace_lost" and _was_wiped(index, call.session, call.ended):
            expected.add("workspace_lost")
        flooded = any(fault.kind == "relay_flooded" for fault in index.faults_between(call.began, call.ended))
        if flooded and call.verb not in ("status", "stop"):
            expected.add("overloaded")
        if call.error and call.error.lower() not in expected:
            yield f"{call.verb} of {call.turn or call.session} was answered with {call.error}: {call.message}"
    yield from _gate_failures_have_a_cause(index)
    for flood in (fault for fault in index.history.faults if fault.kind == "relay_flooded"):
        for code in {code.lower() for code in flood.effects} - _FLOOD_ANSWERS - _RETRIED:
            yield f"a request of a flood was answered with {code}"


def moves_have_a_cause(index):
    """With `on_crash: "continue"`, a turn that was taken from a healthy handler still succeeds."""
    for turn in index.turns:
        handler = None
        for request in index.requests[turn]:
            faults = index.faults_between(index.sent(turn), request.time) if request.latest == "carry on" else None
            if faults is not None and not any(f.kind in _MOVERS and handler in (None, f.target) for f in faults):
                yield f"{turn} was taken from {handler or 'its handler'}, which no fault accounts for"
            handler = None if index.turns[turn].replies else request.handler  # A parked turn moves unseen.


def _gate_failures_have_a_cause(index):
    for turn in index.turns:
        for before, request in itertools.pairwise(index.requests[turn]):
            if not index.faults_between(before.time, request.time):
                for step in sorted(set(request.unreachable) - set(before.unreachable)):
                    yield f"the gate was unreachable for {step}, which no fault accounts for"


def was_stopped(index, turn):
    for call in index.calls_in[turn.session]:
        stops = call.verb == "stop" and call.turn in (None, turn.id)
        interrupts = call.verb in ("run", "start") and index.turns[call.turn].on_busy == "interrupt"
        until = call.ended if call.reply else math.inf  # a call without an answer may act at any time
        aimed = stops or (interrupts and call.turn != turn.id)
        if aimed and call.began < index.over(turn.id) and until > index.sent(turn.id):
            return True
    return False


def _was_hit(index, turn, outcome):
    if outcome.get("error_code") == "workspace_lost":
        return _was_wiped(index, turn.session, index.over(turn.id))
    kinds = {
        fault.kind
        for fault in index.faults_between(index.sent(turn.id), index.over(turn.id))
        if not fault.kind.startswith(("handler", "agent")) or fault.target == outcome.get("handler")
    }
    return any(kinds.issuperset(cause) for cause in _CAUSES.get(outcome.get("error_code"), ()))


def _was_wiped(index, session, until):
    """Workspaces are kept in NATS, and go with its data. A fork has the packs of those that it descends from."""
    since = min(call.began for call in index.calls_in[index.lineage.root(session)])
    return any(fault.kind == "nats_wiped" for fault in index.faults_between(since, until))


def _was_wiped_asleep(index, call):
    """Archives are kept in NATS too, but a wipe does nothing to a session that is seen awake after it."""
    calls = [other for other in index.calls_in[call.session] if other.ended < call.began]
    since = max((other.began for other in calls if other.outcome or other.admitted), default=-math.inf)
    return any(fault.kind == "nats_wiped" for fault in index.faults_between(since, call.ended))
