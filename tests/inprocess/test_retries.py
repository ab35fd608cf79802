"""A `turn_id` makes a call safe to repeat, and `result` tells what became of it."""

import time

from tests.harness import eventually, script
from tests.harness.sessions import ABORTED, ENDED, Session, ending, refused, unique


def test_a_repeated_call_joins_the_turn_and_then_returns_its_outcome(pooled, session):
    turn_id, prompt = unique(), script({"hold": "go"})
    calls = [session.run_later(prompt, turn_id=turn_id) for _ in range(4)]
    eventually(lambda: pooled.model.held("go"))
    assert session.start(prompt, turn_id=turn_id) == turn_id
    pooled.model.release("go")
    first, *others = [call.result() for call in calls]
    assert (ending(first), first["turn_id"], others) == (ENDED, turn_id, [first] * 3)

    assert session.run()["num_turns"] == 2
    assert session.run(prompt, turn_id=turn_id) == first
    assert len(pooled.model.requests) == 2


def test_a_retry_without_a_session_id_finds_the_session_that_the_first_call_made(pooled, session):
    def call(verb, **fields):
        message = {"role": "user", "content": "hi", "timestamp": time.time()}
        return session.caller.call(f"{session.agent}::{verb}", {"messages": [message], "turn_id": turn_id, **fields})

    turn_id = unique()
    started, reply = call("start", timeout_ms=1), call("run", timeout_ms=2)
    assert (reply["session_id"], reply["result"]) == (started["session_id"], "reply 1")
    assert call("start") == started
    assert len(pooled.model.requests) == 1


def test_a_turn_id_with_a_different_request_is_refused(session, unserved):
    turn_id = session.start("one", pool=unserved, turn_id=unique())
    other = Session(session.caller, session.agent, **session.fields)
    for sender, fields in ((session, {"prompt": "two"}), (session, {"model": "other"}), (other, {})):
        with refused("turn_conflict", turn_id):
            sender.run(**{"prompt": "one", "pool": unserved, "turn_id": turn_id} | fields)
    assert (other.record, session.record["model"], session.status()["waiting"]) == (None, "", 0)


def test_a_busy_or_refused_call_does_not_use_up_its_turn_id(session, unserved):
    session.start(pool=unserved)
    turn_id = unique()
    assert session.run(turn_id=turn_id)["busy"]
    with refused("unknown_pool"):
        session.run(turn_id=turn_id, pool="nowhere")
    with refused("unknown_turn", turn_id):
        session.result(turn_id)
    session.call("stop")
    assert session.start("something else", turn_id=turn_id) == turn_id


def test_a_retry_gets_its_outcome_under_a_configuration_that_would_refuse_the_request(caller, live):
    prices = {"*": {"input": 1, "output": 1}}
    live(codex_prices=prices, pools={"retired": {}})
    session = Session(caller, "codex", turn_id=unique(), pool="retired", max_session_cost_usd=1)
    session.start()
    session.call("stop")
    live()
    assert ending(session.run()) == ABORTED
    with refused("invocation_failed", "codex_prices"):
        session.run(turn_id=unique())


def test_result_follows_a_turn_through_its_phases(pooled, session, live):
    live(pools={"batch": {"max_running": 0}})
    ahead = session.start(pool="batch")
    turn_id = session.start(script({"hold": "go"}), on_busy="enqueue")

    def spend_time(state, phase):
        eventually(lambda: session.result(turn_id)["phases_ms"][phase] > 0)
        result = session.result(turn_id, wait_ms=100)
        assert (result["state"], result["outcome"], result["frames"]) == (state, None, None)
        assert result["phases_ms"][phase] >= 100
        return result

    assert spend_time("waiting", "waiting")["handler"] is None
    session.call("stop", turn_id=ahead)
    spend_time("queued", "queued")
    live()
    running = spend_time("running", "running")
    assert (running["handler"], running["pool"], running["session_id"]) == ("b", "batch", session.id)

    pooled.model.release("go")
    reply = session.outcome(turn_id)
    settled = session.result(turn_id)
    assert (settled["outcome"], settled["handler"], reply["result"]) == (reply, "b", "reply 1")
    assert settled["admitted_at_ms"] + sum(settled["phases_ms"].values()) == session.record["updated_at_ms"]
