"""Handlers that come and go: under an autoscaler, and one-shot."""

import math
import time
from collections import Counter

from tests.e2e.deploy.support import Metrics, load
from tests.harness import eventually, scaled, script
from tests.harness.examples import examples
from tests.harness.sessions import AGENTS, ENDED, MAY_RUN_COMMANDS, Session, ending

SLOTS, MOST, TURNS_EACH = 2, examples(8, least=4), examples(8, least=3)


class Autoscaler:
    """Keeps a handler for every SLOTS of load, as the chart has KEDA do. It always stops the busiest."""

    def __init__(self, fleet, relay):
        self._fleet, self._relay = fleet, relay
        self.handlers, self.stopped, self.stopped_busy = [], [], []

    def step(self):
        wanted = min(math.ceil(load(self._relay, "/load?pool=default")["load"] / SLOTS), MOST)
        while len(self.handlers) < wanted:
            name = f"h{len(self._fleet.handlers)}"
            self.handlers.append(self._fleet.add_handler(name, wait=False, slots=SLOTS, drain_seconds=scaled(24)))
        while len(self.handlers) > wanted:
            running = {handler: Metrics(handler)("handler_running") for handler in self.handlers}
            busiest = max(running, key=running.get)
            busiest.terminate()
            self.handlers.remove(busiest)
            self.stopped.append(busiest)
            self.stopped_busy += [busiest] if running[busiest] else []

    def until(self, condition, what):
        def reached():
            self.step()
            time.sleep(0.2)  # its polling interval
            return condition()

        eventually(reached, what, timeout=120)


def test_an_autoscaler_goes_from_zero_to_its_limit_and_back_and_each_turn_runs_once(fleet, tmp_path):
    relay, caller, model, ledger = fleet.add_relay(), fleet.caller(), fleet.model, tmp_path / "ledger"
    scaler = Autoscaler(fleet, relay)
    scaler.step()
    assert not scaler.handlers

    # Four turns that outlast the burst, and for each other slot a session with several turns.
    fields = MAY_RUN_COMMANDS | {"on_busy": "enqueue"}
    long = [Session(caller, agent, **fields) for agent in AGENTS * 2]
    short = [Session(caller, agent, **fields) for agent in ["claude"] * (SLOTS * MOST - len(long) - 1) + ["codex"]]
    turns = {s: [s.start(script({"shell": f"echo {s.id} >> {ledger}"}, {"hold": "long"}))] for s in long}
    prompts = [script({"hold": "burst"}), *(f"turn {n + 1}" for n in range(1, TURNS_EACH))]
    turns |= {s: [s.start(prompt) for prompt in prompts] for s in short}
    total = len(long) + len(short) * TURNS_EACH
    assert load(relay) == {"queued": SLOTS * MOST, "running": 0, "load": SLOTS * MOST}

    scaler.until(lambda: (model.held("long"), model.held("burst")) == (4, len(short)), "every slot to be in use")
    assert len(scaler.handlers) == MOST
    first_handlers = {s: s.result(turns[s][0])["handler"] for s in long}

    model.release("burst")
    scaler.until(lambda: len(scaler.handlers) == 2 and not any(h.running for h in scaler.stopped), "most to exit")
    scaler.until(lambda: model.held("long") == 4, "the long turns to be on the two that are left")
    assert scaler.stopped_busy
    assert first_handlers != {s: s.result(turns[s][0])["handler"] for s in long}, "no turn was handed over"

    model.release("long")
    scaler.until(lambda: not scaler.handlers, "zero handlers")
    assert [handler.wait() for handler in scaler.stopped] == [0] * MOST
    assert not [handler for handler in scaler.stopped if "drain time is up" in handler.log]

    outcomes = {session: [session.outcome(turn) for turn in ids] for session, ids in turns.items()}
    assert Counter(ending(outcome) for found in outcomes.values() for outcome in found) == {ENDED: total}
    # The model numbers its replies by the history that it is sent, so a repeated or a forgotten turn would show.
    for session in short:
        assert [outcome["result"] for outcome in outcomes[session]] == [f"reply {n + 1}" for n in range(TURNS_EACH)]
    assert sorted(ledger.read_text().split()) == sorted(session.id for session in long)
    metrics = Metrics(relay)
    assert (metrics("turns_total"), metrics("leases_lost_total"), metrics("handlers")) == (total, 0, 0)


def one_shot(fleet, name, *flags):
    handler = fleet.add_handler(name, wait=False)
    handler.kill()
    handler.command += flags
    handler.start(wait=False)
    return handler


def test_a_handler_exits_after_its_turns_and_claims_no_more(fleet):
    relay, session = fleet.add_relay(), Session(fleet.caller(), on_busy="enqueue")
    first, second = session.start(), session.start()
    assert one_shot(fleet, "first", "--exit-after-turns=1").wait() == 0
    assert (ending(session.outcome(first)), session.result(second)["state"]) == (ENDED, "queued")

    for _ in range(2):
        Session(session.caller).start()
    assert one_shot(fleet, "second", "--exit-after-turns=2").wait() == 0
    assert load(relay) == {"queued": 1, "running": 0, "load": 1}, "its four slots let it take a third"
    assert Metrics(relay)("turns_total", outcome="success") == 3
    assert session.caller.call("turnpike::fleet")["handlers"] == []


def test_a_handler_that_is_slow_to_start_is_not_yet_idle(fleet):
    fleet.add_relay()
    session = Session(fleet.caller())
    turn = session.start()
    fleet.redis_server.stop()
    handler = one_shot(fleet, "late", f"--exit-when-idle={scaled(3)}")
    eventually(lambda: "waiting for" in handler.log)
    time.sleep(scaled(3))  # the outage is to outlast the limit
    fleet.redis_server.start()
    assert handler.wait() == 0
    assert session.result(turn)["state"] == "settled"
