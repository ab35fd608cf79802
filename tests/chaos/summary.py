"""A run's figures, as text."""

import itertools
import math
import statistics
from collections import Counter

from tests.chaos.checker import CHECKS
from tests.chaos.index import Index
from tests.chaos.ledger_checks import TOKENS
from tests.chaos.plan import takes_people

_SHOWN = 8


def summary(history, violations):
    index = Index(history)
    heard = _heard(index)
    rows = {
        "Seed": f"{history.seed}, {history.seconds:.0f} s, with leases of {history.lease:g} s",
        "Turns": _tally(index.turns[turn].agent for turn in index.results),
        "Outcomes": _tally(outcome.get("error_code") or outcome["stop_reason"] for outcome in index.outcomes.values()),
        "Turn times": _times(index),
        "Moves": _moves(index),
        "Ready CLIs": _tally(history.ready_processes),
        "Messages": _tally(_fate(index, message, heard) for message in index.messages),
        "Heard": _tally(index.messages[message].agent for message in heard),
        "Inputs": _tally(f"{ending.decision} by {ending.by}" for ending in index.resolved.values()),
        "Answers": _tally(map(_reception, itertools.chain(*index.answers.values()))),
        "Approved": _tally(f"{agent} {path}" for agent, path in _approved_calls(index)),
        "Restores": _restores(index),
        "Archive": _archive(history),
        "Deleted": _deletions(history),
        "Blobs": _blobs(index),
        "Faults": _tally(fault.kind for fault in history.faults),
        "Dropped": _effects(history, "neighbour_silent", "replies_dropped"),
        "Junk": _effects(history, "nats_junk"),
        "Floods": _effects(history, "relay_flooded"),
        "Services": f"{len(history.exits)} exits; the largest relay had {history.relay_peak_bytes / 1e6:.0f} MB",
        "Calls": _tally(call.error or ("busy" if call.busy else "answered") for call in history.calls),
        "Model": f"{len(history.requests)} requests, {len(history.commands)} commands",
        "Ledger": _ledger(history),
        "Gate": f"{len({step for request in history.requests for step in request.unreachable})} times unreachable",
        "Events": _events(history),
        "Violations": _tally(violation.promise for violation in violations),
    }
    if gaps := untested(history):
        rows["Not tested"] = f"P11, since the run had no {' and no '.join(gaps)}"
    lines = [f"{name:<11} {text}" for name, text in rows.items()]
    for promise in CHECKS:
        texts = [violation.text for violation in violations if violation.promise == promise]
        lines += [f"  {promise}: {text}" for text in texts[:_SHOWN]]
        lines += [f"  {promise}: and {len(texts) - _SHOWN} more"] if len(texts) > _SHOWN else []
    return "\n".join(lines)


def _ledger(history):
    calls = {agent: used["input_tokens"] / TOKENS["input_tokens"] for agent, used in (history.ledger or {}).items()}
    return ", ".join(f"{count:g} calls by {agent}" for agent, count in calls.items()) or "none"


def untested(history):
    """What each agent of a run must have done, and has not, for the run to be a test of P11."""
    index = Index(history)
    done = {
        "joined message": {index.messages[message].agent for message in _heard(index)},
        "approved call": {agent for agent, _ in _approved_calls(index)},
    }
    agents = sorted(filter(takes_people, {turn.agent for turn in history.turns}))
    return [f"{what} for {agent}" for what, by in done.items() for agent in agents if agent not in by]


def _tally(items):
    counts = Counter(items)
    parts = ", ".join(f"{name} {count}" for name, count in counts.most_common())
    return f"{counts.total()}: {parts}" if counts else "0"


def _effects(history, *kinds):
    return _tally(sum((Counter(fault.effects) for fault in history.faults if fault.kind in kinds), Counter()))


def _times(index):
    times = {turn: index.over(turn) - index.sent(turn) for turn in index.turns if index.over(turn) < math.inf}
    if not times:
        return "none"
    slowest = max(times, key=times.get)
    return f"median {statistics.median(times.values()):.2f} s, longest {times[slowest]:.1f} s ({slowest})"


def _moves(index):
    pairs = (pair for requests in index.requests_in.values() for pair in itertools.pairwise(requests))
    moves = sum(before.handler != after.handler for before, after in pairs)
    continued = {request.turn for request in index.history.requests if request.latest == "carry on"}
    return f"{moves} of a session to another handler; {len(continued)} turns were carried on"


def _heard(index):
    """The messages that reached the model in the turns that they joined."""
    return {message for request in index.history.requests for message in request.messages} & index.joined.keys()


def _fate(index, message, heard):
    if message in index.joined:
        return "joined" if message in heard else "ended unheard with their turn"
    if message not in index.results:
        return "not admitted"
    return "became the next turn" if index.results[message]["phases_ms"]["waiting"] else "came late"


def _reception(call):
    if call.reply:
        return "accepted" if call.accepted else "not the first"
    return "too late" if call.error == "input_expired" else "tried again"


def _approved_calls(index):
    """For each that ran: its agent, and whether the answer found the turn held or parked."""
    for call in itertools.chain(*index.answers.values()):
        if call.accepted and call.answer.decision == "allow" and index.commands[call.answer.step]:
            yield index.turns[call.turn].agent, "parked" if call.answer.parked else "held"


def _restores(index):
    def kind(restore):
        if not restore.is_fork:
            return "rewinds"
        return "forks of forks" if restore.source in index.lineage.forks else "forks"

    seen = sum(bool(index.requests[turn]) for turn in index.lineage.after_restore)
    return f"{_tally(map(kind, index.history.restores))}; {seen} first turns after one reached the model"


def _archive(history):
    lost = {call.session for call in history.calls if call.error == "archive_lost"}
    moves = "".join(f"{count} {direction}, " for direction, count in history.archive_moves.items())
    return f"{moves}{len(lost)} lost, {len(history.cut_short)} of them before their last turns were read back"


def _deletions(history):
    deleted, parents = history.deleted_early, {restore.source for restore in history.restores if restore.is_fork}
    return f"{len(deleted)} sessions while turns went on, {len(deleted & parents)} of them parents"


def _blobs(index):
    history = index.history
    if len(history.stocks) < 2:
        return "not counted"
    kept, emptied = history.stocks
    wiped = len(kept.used & history.wiped - kept.whole)
    families = {(index.lineage.root(session), pack) for session, pack in kept.first_packs.items()}
    shared = sum(count > 1 for count in Counter(pack for _, pack in families).values())
    used = f"{len(kept.used)} in use in the end, of which {shared} shared by clones and {wiped} wiped"
    return f"{used}; {len(emptied.stored)} left after deleting all"


def _events(history):
    received = {event.place for event in history.received}
    missed = sum(event.place not in received for event in history.stored)
    repeats = len(history.received) - len(received)
    return f"{len(history.stored)} stored, {missed} not received, {repeats} repeats received"
