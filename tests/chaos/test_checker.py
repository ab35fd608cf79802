"""Each check passes a history that keeps its promise, and fails one that breaks it."""

import pytest
from click.testing import CliRunner

from tests.chaos.__main__ import main
from tests.chaos.checker import CHECKS, check
from tests.chaos.history import Command, Fault
from tests.chaos.nemesis import KINDS
from tests.chaos.plan import draw
from tests.chaos.steering import folded, joined_turns
from tests.chaos.story import A, B, C, D, F, Family, M, N, People, Story
from turnpike_core.agents import AGENTS


def swap_frames(s):
    first, second = s.result[A].reply, s.result[B].reply
    first["frames"], second["frames"] = second["frames"], first["frames"]


def append_closing(s):
    s.history.stored += [event.model_copy(update={"seq": event.seq + 2}) for event in s.history.stored[-2:]]


def under(kind, change):
    return lambda s: (s.fault(kind, "h1", 11), change(s))


def lose_handler(s, at, calls):
    """B's handler is killed at about its first call, which is at 11, or its second, which is at 13."""
    s.end(B, error_code="handler_lost")
    s.history.faults.append(Fault(kind="handler_killed", target="h1", began=at, ended=14))
    s.ledger(calls)


def estimate_cut_call(s, sandboxed, calls=6):
    lose_handler(s, 13.2, calls)
    s.history.sandboxed = {sandboxed}
    s.history.ledger["claude"]["input_tokens"] += 15_000


# None of these may cost a turn, move one or end a service.
HARMLESS = ("neighbour_silent", "replies_dropped", "nats_junk", "relay_flooded", "redis_clock_stepped")

BROKEN = [
    *(("causes", "no fault", under(kind, lambda s: s.end(B, error_code="handler_lost"))) for kind in HARMLESS),
    *(("moves", "s0t2 was taken from h1", under(kind, lambda s: s.carry_on(B))) for kind in HARMLESS),
    *(("P9", "h1 exited with status 1", under(kind, lambda s: s.exit("h1", 11.5, 1))) for kind in HARMLESS),
    ("moves", "taken from h1", lambda s: (s.carry_on(B), s.fault("handler_killed", "h2", 11))),
    ("P9", "status 0", lambda s: s.exit("relay-1", 5, 0)),
    ("P9", "status 1", under("handler_drained", lambda s: s.exit("h1", 11.5, 1))),
    ("P9", "status -9", under("handler_killed", lambda s: s.exit("h2", 11.5, -9))),
    ("P9", "status -9", under("handler_killed", lambda s: s.exit("h1", 10.9, -9))),
    ("P9", "grew to 600 MB", lambda s: setattr(s.history, "relay_peak_bytes", 600_000_000)),
    ("causes", "overloaded", lambda s: s.call("run", 9, B, error="overloaded")),
    ("causes", "overloaded", under("relay_flooded", lambda s: s.call("status", 11.5, error="overloaded"))),
    ("causes", "of a flood", lambda s: s.fault("relay_flooded", "relay-1", 5, answered=9, internal_error=1)),
    ("services", "h1 logged", lambda s: (s.fault("nats_junk", "nats", 5, sent=2), s.log_errors(9))),
    ("services", "h1 logged", lambda s: (s.fault("nats_junk", "nats", 5, sent=2), s.log_errors(5.5, count=3))),
    ("ledger", "of 7 calls by claude, and the model served 6", lambda s: s.ledger(7)),
    ("ledger", "of 5 calls by claude, and the model served 6, of which 0", lambda s: s.ledger(5)),
    ("ledger", "of 0 calls", lambda s: setattr(s.history, "ledger", {})),
    ("ledger", "output_tokens of 0.6", lambda s: (s.ledger(6), s.history.ledger["claude"].update(output_tokens=6))),
    ("ledger", "of 4 calls by claude, and the model served 6, of which 1", lambda s: lose_handler(s, 13.2, calls=4)),
    ("ledger", "input_tokens of 156 calls", lambda s: estimate_cut_call(s, sandboxed="h2")),
    ("ledger", "output_tokens of 7 calls", lambda s: estimate_cut_call(s, sandboxed="h1", calls=7)),
    ("P1", "both before and after", lambda s: s.ask_again(s.closing[A], time=12)),
    ("P1", "overlap", lambda s: s.result[B].reply["frames"].update(from_seq=2)),
    ("P1", "overtook", swap_frames),
    ("P2", "is running in the end", lambda s: s.result[C].reply.update(state="running", outcome=None, frames=None)),
    ("P2", "is unknown in the end", lambda s: s.history.calls.remove(s.result[C])),
    ("P2", "two outcomes", lambda s: s.run[B].reply.update(stop_reason="aborted")),
    ("P2", "admitted all the same", lambda s: setattr(s.run[B], "reply", {"busy": True})),
    ("P2", "4 turn_end and 4 agent_end", append_closing),
    ("P2", "its last frames", lambda s: setattr(s.history.stored[1], "stop_reason", "error")),
    ("P3", "started 2 times", lambda s: s.ask_again(s.opening[B], time=12, handler="h2")),
    ("P3", "more than once", lambda s: s.closing[C].prompts.insert(0, A)),
    ("P3", "does not know it", lambda s: s.history.calls.remove(s.result[C])),
    ("P4", "not in the conversation", lambda s: s.opening[C].prompts.remove(B)),
    ("P4", "not in the conversation", lambda s: s.opening[C].answers.remove(B)),
    ("P4", "did not say", lambda s: s.result[B].reply["outcome"].update(result="Something else.")),
    ("P5", "asked the model after", lambda s: s.ask_again(s.closing[C], time=26)),
    ("P5", "ran a command after", lambda s: setattr(s.history.commands[0], "time", 6)),
    ("P5", "h2 had taken", lambda s: s.ask_again(s.opening[B], time=12, handler="h2", latest="carry on")),
    ("P5", "outside its own frames", lambda s: s.history.stored[3].turns.append(A)),
    ("P6", "without a gap", lambda s: s.history.stored.pop(3)),
    ("P6", "changed its epoch", Story.change_epoch),
    ("P6", "not the one", lambda s: setattr(s.history.received[3], "digest", "another")),
    ("P6", "not the one", lambda s: setattr(s.history.received[3], "event_id", "another")),
    ("P6", "never got events 4 to 4", lambda s: s.history.received.pop(4)),
    ("P6", "never got", lambda s: (s.history.received.pop(4), s.fault("engine_restarted", "engine", 25))),
    ("P7", "as live", lambda s: s.call("status", 4.5, reply={"live": True, "turn": {"turn_id": A}})),
    ("P7", "refused as busy", lambda s: s.intruder(at=6)),
    ("files", "which its conversation tells of", lambda s: (s.end(B, "aborted"), s.closing[C].file.remove(f"{B}.0"))),
    ("files", "does not begin with", lambda s: s.closing[C].file.reverse()),
    ("files", "the stored file", lambda s: s.diff.reply.update(patch=f"+line:{A}.0\n")),
    ("files", "2 times", lambda s: (s.carry_on(C), s.write_twice(C))),
    ("files", "commands ran as", lambda s: s.history.commands.append(Command(step=f"{A}.0", time=2.5))),
    ("checks", "with None for its check", lambda s: setattr(s.turn[B], "checked", True)),
    ("causes", "nobody had stopped", lambda s: (s.end(B, "aborted"), s.call("stop", 2, reply={"stopped": True}))),
    ("causes", "no fault", lambda s: (s.end(B, error_code="handler_lost"), s.fault("handler_killed", "h2", 12))),
    ("causes", "no fault", lambda s: (s.end(B, error_code="handler_lost"), s.fault("handler_killed", "h1", 2))),
    ("causes", "no fault", lambda s: (s.end(B, error_code="handler_lost"), s.fault("redis_restarted", "redis", 12))),
    ("causes", "no fault", lambda s: s.end(B, error_code="workspace_lost")),
    ("causes", "internal_error", lambda s: s.call("status", 7, error="internal_error")),
    ("services", "exited", lambda s: s.history.incidents.append("redis exited by itself")),
]

ALLOWED = {
    "nothing goes wrong": lambda s: None,
    "the ledger has every call": lambda s: s.ledger(6),
    "the ledger lacks the call in flight": lambda s: lose_handler(s, 13.2, calls=5),
    "the ledger lacks the calls of an agent without its handler": lambda s: lose_handler(s, 10.9, calls=4),
    "a sandbox's proxy estimates the call in flight": lambda s: estimate_cut_call(s, sandboxed="h1"),
    "an event arrives twice": lambda s: s.history.received.append(s.history.received[0]),
    "a dying engine drops an event": lambda s: (s.history.received.pop(4), s.fault("engine_restarted", "engine", 13)),
    "a failover changes the epoch": lambda s: (s.change_epoch(), s.fault("redis_failed_over", "redis", 6)),
    "a live turn refuses another": lambda s: s.intruder(at=2),
    "a stopped turn is aborted": lambda s: (s.end(B, "aborted"), s.call("stop", 12, reply={"stopped": True})),
    "a killed handler loses its turn": lambda s: (
        s.end(B, error_code="handler_lost"),
        s.fault("handler_killed", "h1", 12),
    ),
    "a continued turn repeats a command": lambda s: (
        setattr(s.turn[C], "on_crash", "continue"),
        s.fault("handler_killed", "h2", 21),
        s.carry_on(C),
        s.write_twice(C),
    ),
    "a killed handler exits": under("handler_killed", lambda s: s.exit("h1", 11.5, -9)),
    "a drained handler exits with 0": under("handler_drained", lambda s: s.exit("h1", 11.5, 0)),
    "a flood has calls refused": lambda s: (
        s.fault("relay_flooded", "relay-1", 11, overloaded=9, TIMEOUT=1),
        s.call("run", 11.5, B, error="overloaded"),
    ),
    "each junk message is logged": lambda s: (s.fault("nats_junk", "nats", 5, sent=2), s.log_errors(5.5, count=2)),
}


def fail_and_forget(s):
    """Only C, which began from B's point too, shows that the point has B's command."""
    s.end(B, error_code="agent_crashed")
    s.forget(D, "steps", of=B)


BROKEN_IN_A_FAMILY = [
    ("P10", "s1t1 on h1 has something of s0t2", lambda s: s.opening[F].prompts.insert(1, B)),
    ("P10", "s1t1 on h1 has something of s0t2", lambda s: s.closing[F].file.insert(1, f"{B}.0")),
    ("P10", "s0t4 on h2 has something of s0t3", lambda s: s.opening[D].answers.append(C)),
    ("P10", "s0t4 on h2 has something of s1t1", lambda s: s.closing[D].steps.append(f"{F}.0")),
    ("P10", "file of s1 has something of s0t4", lambda s: s.forks_diff.reply.update(patch=f"line:{A}.0 line:{D}.0")),
    ("P10", "point of s0t1 in s0 has something of s1t1", lambda s: s.read.reply.update(text=f"line:{F}.0")),
    ("P10", "the feed of s1 tells of s0t1", lambda s: s.history.stored[9].turns.append(A)),
    ("P10", "the conversation of the point of s0t1", lambda s: s.forget(F, "steps", of=A)),
    ("P10", "the conversation of the point of s0t2", lambda s: s.opening[D].prompts.sort(key=[B, A, D].index)),
    ("P10", "the conversation of the point of s0t2", fail_and_forget),
    ("P10", "the file of the point of s0t1", lambda s: (s.end(A, "aborted"), s.forget(F, "file", of=A))),
    ("P10", "the file of the point of s0t2", lambda s: s.forget(D, "file", of=B)),
    ("P10", "[] for a read in s1", lambda s: s.call("workspace::read", 111, A, session="s1", error="unknown_path")),
    ("P10", "the newest point was that of s0t3", lambda s: setattr(s.fork, "newest", True)),
    ("P10", "rewound while s0t3 was live", lambda s: vars(s.rewind).update(began=21.5, ended=22)),
    ("P4", "s0t1 succeeded, but is not in the conversation of s1t1", lambda s: s.forget(F, "answers", of=A)),
    ("P6", "an earlier replay", lambda s: setattr(s.history.replayed[0], "digest", "another")),
    ("P7", "sessions::rewind was refused", lambda s: s.call("sessions::rewind", 69, error="session_busy")),
    ("files", "the stored file of s1", lambda s: s.forks_diff.reply.update(patch=f"+line:{F}.0\n")),
    ("turns", "has ['s0t1', 's0t2', 's0t4'], but", lambda s: s.after.turns.pop(2)),
    ("turns", "the list of s1 has [], but", lambda s: s.inherited.turns.clear()),
    ("turns", "the list of s1 has ['s0t1', 's0t2']", lambda s: s.inherited.turns.append(s.before.turns[1])),
    ("turns", "has s0t4 2 times", lambda s: s.after.turns.append(s.after.turns[-1])),
    ("turns", "another prompt for s0t1", lambda s: setattr(s.inherited.turns[0], "prompt", "another")),
    ("turns", "has the outcome None", lambda s: setattr(s.after.turns[0], "outcome", None)),
    ("turns", "rewound: False of s0t3", lambda s: setattr(s.after.turns[2], "rewound", False)),
    ("turns", "rewound: True of s0t4", lambda s: setattr(s.after.turns[3], "rewound", True)),
    ("turns", "restorable: False of s0t2", lambda s: setattr(s.after.turns[1], "restorable", False)),
    ("turns", "restorable: True of s0t1", lambda s: setattr(s.history, "kept_points", 3)),
    ("turns", "the list of s0 changed", lambda s: s.before.turns.reverse()),
    ("turns", "does not begin like that of s0", lambda s: s.after.turns.reverse()),
    ("deletes", "gone before it was deleted", lambda s: s.delete.reply.update(deleted=False)),
    ("deletes", "status found s0", lambda s: s.gone.reply.update(record={"turns": 1})),
    ("deletes", "sessions::delete found s0", lambda s: s.call("sessions::delete", 120, reply={"deleted": True})),
    ("storage", "part point:1 is wrong", lambda s: s.kept.miscounted.update({"point:1": "2 hold it"})),
    ("storage", "packs/a is in use", lambda s: (s.kept.whole.clear(), s.history.wiped.add("packs/b"))),
    ("storage", "after the run, blob packs/b is stored", lambda s: s.kept.stored.add("packs/b")),
    ("storage", "was deleted, blob packs/a is stored", lambda s: s.emptied.stored.add("packs/a")),
    ("storage", "chunks of no blob", lambda s: s.kept.stray_chunks.append("a.subject")),
    ("storage", "is left in Redis", lambda s: s.emptied.keys.append("turnpike:part:entry:1")),
    ("storage", "is left in h1/work.log", lambda s: s.emptied.traces.append("h1/work.log")),
    ("causes", "with archive_lost", Family.lose_archive),
    ("causes", "with archive_lost", lambda s: (s.lose_archive(), s.fault("nats_wiped", "nats", 55))),
    ("causes", "with unknown_turn", lambda s: s.call("sessions::fork", 49, error="unknown_turn")),
    ("causes", "with not_restorable", lambda s: s.call("sessions::rewind", 69, error="not_restorable")),
]

ALLOWED_IN_A_FAMILY = {
    "a family in which nothing goes wrong": lambda s: None,
    "the newest point is the one before a live turn": lambda s: vars(s.fork).update(newest=True, began=12, ended=13),
    "a live turn refuses a rewind": lambda s: s.call("sessions::rewind", 22, error="session_busy"),
    "a delete is repeated after its answer was lost": lambda s: (
        s.call("sessions::delete", 99, error="timeout"),
        s.delete.reply.update(deleted=False),
    ),
    "a wipe takes a blob": lambda s: (s.kept.whole.clear(), s.history.wiped.add("packs/a")),
    "a wipe takes an archive": lambda s: (s.lose_archive(), s.fault("nats_wiped", "nats", 67)),
    "a wipe takes a parent's packs from its fork": lambda s: (
        s.fault("nats_wiped", "nats", 35),
        s.call("workspace::diff", 111, session="s1", error="workspace_lost"),
    ),
}


def run_again_after_a_crash(s):
    s.fault("handler_killed", "h1", 2)
    s.history.commands.append(Command(step=f"{A}.0", time=2.5))


def join_another_session(s):
    s.history.turns.append(s.turn[A].model_copy(update={"id": F, "session": "s1"}))
    s.steer.reply = s.steer.reply | {"turn_id": F}


def start_again_with_message(s):
    s.ask_again(s.opening[B], time=12, handler="h2", prompts=[A, B, M], arrivals=[M])


NOT_FIRST = {"accepted": False, "decision": "allow"}

BROKEN_WITH_PEOPLE = [
    ("P11", "s0t8 is in a conversation 2 times", lambda s: s.closing[C].prompts.insert(2, M)),
    ("P11", "s0t9 reached the model in s0t3, and became a turn too", People.hear_early),
    ("P11", "became a turn too", lambda s: (s.hear_early(), s.fault("handler_killed", "h1", 23))),
    ("P11", "s0t8 reached the model 2 times", lambda s: s.ask_again(s.closing[B], time=13.5)),
    ("P11", "s0t8 neither reached the model", lambda s: s.drop_message(B)),
    ("P11", "is not in the conversation of s0t3", lambda s: s.drop_message(C)),
    ("P11", "no turn of its session", join_another_session),
    ("P11", "after that was seen to be over", lambda s: vars(s.steer).update(began=15, ended=16)),
    ("P11", "listed as a turn too", lambda s: setattr(s.listing("s0", 50, [A]).turns[0], "turn_id", M)),
    ("P11", "do not pair up", lambda s: setattr(s.resolved, "input", None)),
    ("P11", "do not pair up", lambda s: setattr(s.resolved.input, "input_id", "i2")),
    ("P11", "outside the frames of s0t1", lambda s: s.result[A].reply["frames"].update(next_seq=2)),
    ("P11", "does not say how it ended", lambda s: setattr(s.allow.answer, "input_id", "i2")),
    ("P11", "accepted 2 answers", lambda s: s.respond(1.6, "allow", "reason-2", reply=s.allow.reply)),
    ("P11", "was told deny", lambda s: s.respond(5, "deny", "reason-2", reply=NOT_FIRST | {"decision": "deny"})),
    ("P11", "reason-2 was told accepted", lambda s: setattr(s.allow.answer, "reason", "reason-2")),
    ("P11", "was told input_expired", lambda s: s.respond(5, "deny", "reason-2", error="input_expired")),
    ("P11", "by reason-1, which nothing accounts for", lambda s: s.allow.reply.update(accepted=False)),
    ("P11", "by timeout, which nothing accounts for", People.time_out),
    ("P11", "by turn, which nothing accounts for", lambda s: (s.time_out(), setattr(s.resolved.input, "by", "turn"))),
    ("P11", "ran 1 times, with 0 approvals", People.deny),
    ("P11", "ran 1 times, with 0 approvals", lambda s: s.history.calls.remove(s.allow)),
    ("P11", "ran 2 times", run_again_after_a_crash),
    ("P11", "ran before it was approved", lambda s: vars(s.allow).update(began=2.5, ended=2.6)),
    ("P11", "was approved, and never ran", People.skip_command),
    ("P11", "never reached the model", lambda s: (s.deny(), s.skip_command(), s.closing[A].reasons.clear())),
    ("P11", "about s0t1.0 more than once", People.ask_twice),
    ("P2", "s0t2 has two outcomes", lambda s: setattr(s.steer, "reply", s.steer.reply | {"result": "Another."})),
    ("P3", "s0t2 was started 2 times", start_again_with_message),
    ("P4", "s0t2 succeeded, but is not in the conversation of s0t9", lambda s: s.opening[N].answers.remove(B)),
    ("P5", "h1 went on with s0t1", lambda s: s.ask_again(s.closing[A], time=2.5, handler="h2")),
    ("causes", "unknown_input", lambda s: s.respond(5, "deny", "reason-2", error="unknown_input")),
    ("causes", "the gate was unreachable", lambda s: s.closing[B].unreachable.append(f"{B}.0")),
]


def answer_the_message(s):
    for call in (s.run[B], s.result[B], s.steer):
        call.outcome["result"] = f"Heard {M}."
    for request in s.history.requests[4:]:
        request.answers = [M if turn == B else turn for turn in request.answers]


ALLOWED_WITH_PEOPLE = {
    "people with whom nothing goes wrong": lambda s: None,
    "the model answers a message in place of its turn": answer_the_message,
    "an answer is dropped for a message": lambda s: (
        s.ask_again(s.opening[B], time=11.7, prompts=[A, B, M], arrivals=[M]),
        s.closing[B].arrivals.clear(),
    ),
    "a stop ends a message unheard": lambda s: (
        s.drop_message(B, C, N),
        s.opening[N].arrivals.append(N),
        s.call("stop", 12, M, reply={"stopped": True}),
    ),
    "a message that was lost with its handler becomes a turn": lambda s: (
        s.hear_early(),
        s.end(C, error_code="handler_lost"),
        s.fault("handler_killed", "h2", 23),
    ),
    "a second answer is told of the first": lambda s: s.respond(5, "deny", "reason-2", reply=NOT_FIRST),
    "an answer is repeated after its reply was lost": lambda s: (
        s.respond(1.2, "allow", "reason-1", error="timeout"),
        s.allow.reply.update(accepted=False),
    ),
    "an approved call is taken up on another handler": lambda s: setattr(s.opening[A], "handler", "h2"),
    "a denied command does not run": lambda s: (s.deny(), s.skip_command()),
    "an input times out": lambda s: (s.time_out(), setattr(s.turn[A], "timeout", 1)),
    "a person is asked again after a crash": lambda s: (s.ask_twice(), s.fault("handler_killed", "h1", 2)),
}

_STORIES = [
    (Story, BROKEN, ALLOWED),
    (Family, BROKEN_IN_A_FAMILY, ALLOWED_IN_A_FAMILY),
    (People, BROKEN_WITH_PEOPLE, ALLOWED_WITH_PEOPLE),
]
_BROKEN = [(tell, *row) for tell, broken, _ in _STORIES for row in broken]
_ALLOWED = {name: (tell, change) for tell, _, allowed in _STORIES for name, change in allowed.items()}


@pytest.mark.parametrize(("tell", "promise", "words", "change"), _BROKEN, ids=[" ".join(row[1:3]) for row in _BROKEN])
def test_a_broken_promise_is_found(tell, promise, words, change):
    story = tell()
    change(story)
    violations = check(story.history)
    assert any(found.promise == promise and words in found.text for found in violations), violations


def test_every_check_is_shown_to_fail():
    assert {promise for _, promise, _, _ in _BROKEN} == set(CHECKS)


@pytest.mark.parametrize(("tell", "change"), _ALLOWED.values(), ids=_ALLOWED)
def test_what_the_promises_allow_is_no_violation(tell, change):
    story = tell()
    change(story)
    assert check(story.history) == []


def test_a_message_that_is_left_unanswered_began_its_turn_before_the_next_message_did():
    story, later = People(), "s0t10"
    story.history.turns.append(story.turn[N].model_copy(update={"id": later}))
    story.ask_again(story.opening[N], time=60, prompts=[*story.opening[N].prompts, later], arrivals=[N, later])
    requests = folded(story.history, joined_turns(story.history)).requests
    assert [request.turn for request in requests if request.latest == "prompt"][-2:] == [N, later]


def test_a_saved_history_is_checked_again_with_a_true_exit_code(tmp_path):
    story, file = People(), tmp_path / "history.json"
    file.write_text(story.history.model_dump_json())
    assert CliRunner().invoke(main, ["--check", str(file)]).exit_code == 0
    story.history.received.pop(4)
    file.write_text(story.history.model_dump_json())
    result = CliRunner().invoke(main, ["--check", str(file)])
    assert result.exit_code == 1
    assert "P6: the consumer never got events 4 to 4" in result.output


def test_a_run_in_which_nobody_steered_or_approved_does_not_pass(tmp_path):
    (file := tmp_path / "history.json").write_text(Family().history.model_dump_json())
    result = CliRunner().invoke(main, ["--check", str(file)])
    assert result.exit_code == 3
    assert "no joined message for claude and no approved call for claude" in result.output


def test_a_seed_fixes_the_plan_and_every_fault_comes_before_any_comes_again():
    plan = draw(7, 100, len(KINDS), KINDS, 8, AGENTS)
    assert plan == draw(7, 100, len(KINDS), KINDS, 8, AGENTS) != draw(8, 100, len(KINDS), KINDS, 8, AGENTS)
    assert sorted(strike.kind for strike in plan.strikes) == sorted(KINDS)
    assert plan.size >= 100
