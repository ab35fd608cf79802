"""Small histories that keep every promise, for the checker's tests to break."""

from tests.chaos.history import (
    Answer,
    Call,
    Command,
    Event,
    Exit,
    Fault,
    History,
    InputFrame,
    Listed,
    Listing,
    Logged,
    Request,
    Restore,
    Stock,
)
from tests.chaos.plan import Reply, Turn

A, B, C, D, F = "s0t1", "s0t2", "s0t3", "s0t4", "s1t1"
M, N = "s0t8", "s0t9"


class Story:
    """Three turns of one session, ten seconds apart, each with one command. The last runs on another handler."""

    def __init__(self):
        self.history = History(lease=1, slack=0.5)
        self.turn, self.run, self.result, self.opening, self.closing = {}, {}, {}, {}, {}
        for number, (turn, handler) in enumerate([(A, "h1"), (B, "h1"), (C, "h2")]):
            self._add(turn, handler, [A, B, C][:number], at=10 * number, seq=3 * number)
        self.diff = self.call("workspace::diff", 30, reply={"patch": f"+line:{A}.0\n+line:{B}.0\n+line:{C}.0\n"})

    def _add(self, turn, handler, earlier, at, seq, **fields):
        history, session = self.history, turn[:2]
        self.turn[turn] = Turn(id=turn, agent="claude", session=session, writes=1, **fields)
        history.prompts[turn] = f"the digest of {turn}"
        history.turns.append(self.turn[turn])
        outcome = {"turn_id": turn, "result": self.turn[turn].answer, "stop_reason": "end", "is_error": False}
        outcome["handler"] = handler
        frames = {"from_seq": seq, "next_seq": seq + 3}
        self.run[turn] = self.call("run", at, turn, ended=at + 4, reply=outcome)
        self.call("status", at + 5, session=session, reply={"live": False})
        self.result[turn] = self.call(
            "result",
            max(40, at + 6),
            turn,
            reply={"outcome": dict(outcome), "frames": frames, "phases_ms": {"waiting": 0}},
        )

        steps = [f"{t}.0" for t in (*earlier, turn)]
        common = {"handler": handler, "prompts": [*earlier, turn], "answers": earlier}
        self.opening[turn] = Request(time=at + 1, latest="prompt", steps=steps[:-1], **common)
        self.closing[turn] = Request(time=at + 3, latest="work", steps=steps, file=steps, **common)
        history.requests += [self.opening[turn], self.closing[turn]]
        history.commands.append(Command(step=steps[-1], time=at + 2))
        for n, kind in enumerate(["message_complete", "turn_end", "agent_end"], seq):
            where = {"session": session, "feed": "agent", "epoch": "e", "seq": n, "event_id": f"{session}-e-{n}"}
            stop_reason = "end" if kind == "turn_end" else None
            history.stored.append(Event(**where, type=kind, digest=str(n), turns=[turn], stop_reason=stop_reason))
            history.received.append(history.stored[-1].model_copy(update={"time": at + 4}))

    def call(self, verb, began, turn=None, *, session=None, ended=None, **answer):
        session = session or (turn or A)[:2]
        call = Call(verb=verb, session=session, turn=turn, began=began, ended=ended or began + 0.1, **answer)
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

    def listing(self, session, at, turns, rewound=()):
        listing = Listing(session=session, time=at)
        for turn in turns:
            row = {"prompt": self.history.prompts[turn], "outcome": self.result[turn].reply["outcome"]}
            listing.turns.append(Listed(turn_id=turn, restorable=True, rewound=turn in rewound, **row))
        self.history.listings.append(listing)
        return listing

    def ledger(self, calls):
        self.history.ledger = {"claude": {"input_tokens": 100 * calls, "output_tokens": 10 * calls}}

    def change_epoch(self):
        for event in self.history.received[:3]:
            event.epoch, event.event_id = "old", f"s0-old-{event.seq}"


class Family(Story):
    """The story goes on. s1 is forked from A and runs F. s0 is rewound to B, runs D, and is deleted."""

    def __init__(self):
        super().__init__()
        history = self.history
        history.replayed = [event.model_copy() for event in history.stored]
        self.before = self.listing("s0", 45, [A, B, C])
        self.read = self.call("workspace::read", 46, A, reply={"text": f"line:{A}.0\n"})
        self.fork = Restore(session="s1", source="s0", point=A, began=50, ended=51)
        self.inherited = self.listing("s1", 52, [A])
        self._add(F, "h1", [A], at=60, seq=0)
        self.rewind = Restore(session="s0", source="s0", point=B, began=70, ended=71)
        self._add(D, "h2", [A, B], at=80, seq=9)
        history.restores += [self.fork, self.rewind]
        self.after = self.listing("s0", 90, [A, B, C, D], rewound=[C])
        self.delete = self.call("sessions::delete", 100, reply={"deleted": True})
        self.gone = self.call("status", 101, reply={"record": None})
        self.forks_diff = self.call(
            "workspace::diff", 110, session="s1", reply={"patch": f"+line:{A}.0\n+line:{F}.0\n"}
        )
        self.kept = Stock(emptied=False, used={"packs/a"}, whole={"packs/a"}, stored={"packs/a"})
        self.emptied = Stock(emptied=True)
        history.stocks += [self.kept, self.emptied]

    def forget(self, turn, *parts, of):
        """The turn's requests lack these parts of an earlier turn."""
        for request in (self.opening[turn], self.closing[turn]):
            for part in parts:
                items = getattr(request, part)
                setattr(request, part, items and [item for item in items if not item.startswith(of)])

    def lose_archive(self):
        """The fork's archive is lost before F's result or its events have been read."""
        history = self.history
        history.calls.remove(self.result[F])
        history.stored = [event for event in history.stored if event.session != "s1"]
        history.cut_short.append("s1")
        self.call("result", 69, F, error="archive_lost")


class People(Story):
    """A person allows the command of A. The message M joins B. The message N is too late for C, and becomes a turn."""

    def __init__(self):
        super().__init__()
        history = self.history
        history.turns.append(Turn(id=M, agent="claude", session="s0", on_busy="steer"))
        self.steer = self.call("run", 11.5, M, ended=14.5, reply=self.run[B].reply)
        self._add(N, "h2", [A, B, C], at=32, seq=9, on_busy="steer")
        self.run[N].began = 23.5
        history.calls.remove(self.diff)
        self.opening[N].latest, self.opening[N].arrivals, self.closing[B].arrivals = "work", [N], [M]
        for request in history.requests[3:]:
            request.prompts.insert(2, M)

        self.turn[A].replies = [Reply()]
        self.requested = self._insert_frame(1, "input_requested", step=f"{A}.0")
        self.resolved = self._insert_frame(2, "input_resolved", decision="allow", by="person", reason="reason-1")
        self.allow = self.respond(1.5, "allow", "reason-1", reply={"accepted": True, "decision": "allow"})

    def _insert_frame(self, seq, kind, **fields):
        """Among the frames of A."""
        for events in (self.history.stored, self.history.received):
            frame = InputFrame(input_id="i1", **fields)
            events.insert(seq, events[0].model_copy(update={"type": kind, "input": frame}))
            for number, event in enumerate(events):
                event.seq, event.event_id = number, f"s0-e-{number}"
        for turn, result in self.result.items():
            result.reply["frames"]["from_seq"] += turn != A
            result.reply["frames"]["next_seq"] += 1
        return self.history.stored[seq]

    def respond(self, at, decision, reason, **ending):
        answer = Answer(input_id="i1", step=f"{A}.0", decision=decision, reason=reason)
        return self.call("respond", at, A, answer=answer, **ending)

    def skip_command(self):
        """The command of A never runs."""
        self.history.commands.pop(0)
        for request in self.history.requests:
            request.steps = request.steps[1:]
            request.file = (request.file and request.file[1:]) or None

    def deny(self):
        self.allow.answer.decision = self.allow.reply["decision"] = self.resolved.input.decision = "deny"
        self.closing[A].reasons = ["reason-1"]

    def time_out(self):
        self.skip_command()
        self.allow.reply, self.allow.error = None, "input_expired"
        self.resolved.input = InputFrame(input_id="i1", decision="deny", by="timeout")

    def ask_twice(self):
        for seq, frame in enumerate((self.requested, self.resolved), 3):
            self._insert_frame(seq, frame.type).input = frame.input.model_copy(update={"input_id": "i2"})
        answer = self.allow.answer.model_copy(update={"input_id": "i2"})
        self.history.calls.append(self.allow.model_copy(update={"answer": answer}))

    def drop_message(self, *turns):
        for request in (requests[turn] for turn in turns for requests in (self.opening, self.closing)):
            request.prompts, request.arrivals = [t for t in request.prompts if t != M], []

    def hear_early(self):
        """N reaches the model in C too."""
        self.closing[C].prompts.append(N)
        self.closing[C].arrivals.append(N)
