"""Each check passes a history that keeps its promise, and fails one that breaks it."""

import pytest
from click.testing import CliRunner

from tests.chaos.__main__ import main
from tests.chaos.checker import CHECKS, check
from tests.chaos.history import Call, Command, Event, Exit, Fault, History, Logged, Request
from tests.chaos.nemesis import KINDS
from tests.chaos.plan import Turn, draw
from turnpike_core.agents import AGENTS

A, B, C = "s0t1", "s0t2", "s0t3"


class Story:
    """Three turns of one session, ten seconds apart, each with one command. The last runs on another handler."""

    def __init__(self):
        self.history = History(lease=1, slack=0.5)
        self.turn, self.run, self.result, self.opening, self.closing = {}, {}, {}, {}, {}
        for number, (turn, handler) in enumerate([(A, "h1"), (B, "h1"), (C, "h2")]):
            self._add(turn, handler, [A, B, C][:number], at=10 * number, seq=3 * number)
        self.diff = self.call("workspace::diff", 30, reply={"patch": f"+line:{A}.0\n+line:{B}.0\n+line:{C}.0\n"})

    def _add(self, turn, handler, earlier, at, seq):
        history = self.history
        self.turn[turn] = Turn(id=turn, agent="claude", session="s0", writes=1)
        history.turns.append(self.turn[turn])
        outcome = {"result": self.turn[turn].answer, "stop_reason": "end", "is_error": False, "handler": handler}
        frames = {"from_seq": seq, "next_seq": seq + 3}
        self.run[turn] = self.call("run", at, turn, ended=at + 4, reply=outcome)
        self.call("status", at + 5, reply={"live": False})
        self.result[turn] = self.call("result", 40, turn, reply={"outcome": dict(outcome), "frames": frames})

        steps = [f"{t}.0" for t in (*earlier, turn)]
        common = {"handler": handler, "prompts": [*earlier, turn], "answers": earlier}
        self.opening[turn] = Request(time=at + 1, latest="prompt", steps=steps[:-1], **common)
        self.closing[turn] = Request(time=at + 3, latest="work", steps=steps, file=steps, **common)
        history.requests += [self.opening[turn], self.closing[turn]]
        history.commands.append(Command(step=steps[-1], time=at + 2))
        for n, kind in enumerate(["message_complete", "turn_end", "agent_end"], seq):
            where = {"session": "s0", "feed": "agent", "epoch": "e", "seq": n, "event_id": f"s0-e-{n}"}
            stop_reason = "end" if kind == "turn_end" else None
            history.stored.append(Event(**where, type=kind, digest=str(n), turns=[turn], stop_reason=stop_reason))
            history.received.append(history.stored[-1].model_copy(update={"time": at + 4}))

    def call(self, verb, began, turn=None, *, ended=None, **answer):
        call = Call(verb=verb, session="s0", turn=turn, began=began, ended=ended or began + 0.1, **answer)
        self.history.calls.append(call)
        return call

    def ask_again(self, request, **changes):
        self.history.requests.append(request.model_copy(update=changes))

    def end(self, turn, stop_reason="error", error_code=None):
        for outcome in (self.run[turn].reply, self.result[turn].reply["outcome"]):
            outcome.update(stop_reason=stop_reason, is_error=stop_reason == "error", error_code=error_code)
        self.history.stored[self.result[turn].reply["frames"]["next_seq"] - 2].stop_reason = stop_reason

    def fault(self, kind, target, at, **effects):
        self.history.faults.append(Fault(kind=kind, target=target, began=at, ended=at + 1, effects=effects))

    def exit(self, service, at, status):
        self.history.exits.append(Exit(service=service, time=at, status=status))

    def log_errors(self, at, count=1):
        self.history.errors += [Logged(service="h1", time=at, text="reading a message failed")] * count

    def intruder(self, at):
        self.history.turns.append(Turn(id="s0t4", agent="claude", session="s0"))
        self.call("run", at, "s0t4", reply={"busy": True})

    def write_twice(self, turn):
        self.closing[turn].file.append(f"{turn}.0")
        self.diff.reply["patch"] += f"+line:{turn}.0\n"

    def carry_on(self, turn):
        self.ask_again(self.opening[turn], time=self.opening[turn].time + 0.5, latest="carry on")

    def change_epoch(self):
        for event in self.history.received[:3]:
            event.epoch, event.event_id = "old", f"s0-old-{event.seq}"


def swap_frames(s):
    first, second = s.result[A].reply, s.result[B].reply
    first["frames"], second["frames"] = second["frames"], first["frames"]


def append_closing(s):
    s.history.stored += [event.model_copy(update={"seq": event.seq + 2}) for event in s.history.stored[-2:]]


def under(kind, change):
    return lambda s: (s.fault(kind, "h1", 11), change(s))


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


@pytest.mark.parametrize(("promise", "words", "change"), BROKEN, ids=[f"{row[0]} {row[1]}" for row in BROKEN])
def test_a_broken_promise_is_found(promise, words, change):
    story = Story()
    change(story)
    violations = check(story.history)
    assert any(found.promise == promise and words in found.text for found in violations), violations


def test_every_check_is_shown_to_fail():
    assert {promise for promise, _, _ in BROKEN} == set(CHECKS)


@pytest.mark.parametrize("change", ALLOWED.values(), ids=ALLOWED)
def test_what_the_promises_allow_is_no_violation(change):
    story = Story()
    change(story)
    assert check(story.history) == []


def test_a_saved_history_is_checked_again_with_a_true_exit_code(tmp_path):
    story, file = Story(), tmp_path / "history.json"
    file.write_text(story.history.model_dump_json())
    assert CliRunner().invoke(main, ["--check", str(file)]).exit_code == 0
    story.history.received.pop(4)
    file.write_text(story.history.model_dump_json())
    result = CliRunner().invoke(main, ["--check", str(file)])
    assert result.exit_code == 1
    assert "P6: the consumer never got events 4 to 4" in result.output


def test_a_seed_fixes_the_plan_and_every_fault_comes_before_any_comes_again():
    plan = draw(7, 100, len(KINDS), KINDS, 8, AGENTS)
    assert plan == draw(7, 100, len(KINDS), KINDS, 8, AGENTS) != draw(8, 100, len(KINDS), KINDS, 8, AGENTS)
    assert sorted(strike.kind for strike in plan.strikes) == sorted(KINDS)
    assert plan.size >= 100
