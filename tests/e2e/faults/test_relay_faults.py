"""Relays that are killed, frozen or drained, and an engine that restarts, all in the middle of a turn."""

import time

import pytest

from tests.harness import InvocationError, eventually, scaled, script
from tests.harness.faults import LEASE, why_not_ready
from tests.harness.sessions import AGENTS
from tests.harness.watched import WatchedSession, succeeded

STEPS = ({"shell": "echo one"}, {"hold": "fault", "shell": "echo two"}, {"hold": "end", "text": "done"})


@pytest.fixture
def fleet(fleet):
    fleet.settings.update(agents="claude")
    return fleet


def is_serving(relay):
    return "turnpike_relay_serving 1" in relay.get("/metrics")[1]


def two_relays(fleet, **settings):
    """The active relay and the one that stands by, beside a handler."""
    *relays, _ = fleet.add_services(relays=2, **settings)
    active = eventually(lambda: next(filter(is_serving, relays), None))
    return active, next(relay for relay in relays if relay is not active)


def assert_nothing_is_missing(session, turns):
    session.assert_whole_feed(turns)
    stored = [item["event"] for item in session.replay()]
    eventually(lambda: len(session.caller.stream("agent::events", session.id)) >= len(stored))
    assert session.caller.stream("agent::events", session.id) == stored


def test_a_standby_takes_over_from_a_frozen_relay_and_then_from_a_killed_one(fleet):
    active, standby = two_relays(fleet, lease_seconds=LEASE)
    session = WatchedSession(fleet.caller())
    for turns, fault in enumerate(("freeze", "kill"), 1):
        held = session.play_later(*STEPS)
        eventually(lambda: fleet.model.held("fault"))
        getattr(active, fault)()
        failed_at = time.monotonic()
        fleet.model.release("fault")  # its events come while no relay delivers
        eventually(lambda standby=standby: is_serving(standby))
        assert time.monotonic() - failed_at <= LEASE + scaled(2)
        assert held.exception(scaled(10)).code == "invocation_stopped"
        retry = session.run_later(f"Go. {script(*STEPS)}", turn_id=session.turn_id)

        if fault == "freeze":
            standing_by = active.log.count("standing by")
            active.thaw()
            eventually(lambda woken=active, before=standing_by: woken.log.count("standing by") > before)
            eventually(lambda woken=active: not is_serving(woken))
        fleet.model.release("end")
        assert succeeded(retry.result())["result"] == "done"
        assert_nothing_is_missing(session, turns)
        assert len(fleet.model.requests) == len(STEPS)
        fleet.model.reset()
        active, standby = standby, active


def test_a_draining_relay_hands_over_under_one_worker_name_and_answers_the_calls_that_it_holds(fleet):
    old, new = two_relays(fleet, worker_name="agents", lease_seconds=600)  # so no lease runs out to help
    session, other = WatchedSession(fleet.caller()), WatchedSession(fleet.caller())
    held = session.play_later(*STEPS)
    eventually(lambda: fleet.model.held("fault"))
    old.terminate()
    fleet.model.release("fault")
    eventually(lambda: is_serving(new))
    other.succeed()
    assert (why_not_ready(old), held.done()) == ("draining\n", False)
    fleet.model.release("end")
    assert succeeded(held.result())["result"] == "done"
    assert old.wait() == 0
    assert_nothing_is_missing(session, turns=1)

    held = session.play_later({"hold": "long", "text": "outlived the relay"})
    eventually(lambda: fleet.model.held("long"))
    new.terminate()
    eventually(lambda: "draining" in new.log)
    new.terminate()
    with pytest.raises(InvocationError, match=session.turn_id) as refusal:
        held.result()
    assert (refusal.value.code, new.wait(scaled(10))) == ("relay_draining", 0)
    fleet.model.release("long")
    old.start()
    eventually(lambda: is_serving(old))
    assert succeeded(session.ended())["result"] == "outlived the relay"
    assert_nothing_is_missing(session, turns=2)


def test_a_relay_that_runs_out_of_drain_time_tells_its_callers_how_to_get_their_outcome(fleet):
    relay = fleet.add_relay(drain_seconds=scaled(3))
    session = WatchedSession(fleet.caller())
    held = session.play_later()
    eventually(lambda: session.status()["live"])
    relay.terminate()
    with pytest.raises(InvocationError, match=f"{session.turn_id}.*ask `result`"):
        held.result(scaled(3))
    assert relay.wait(scaled(3)) == 0


def test_an_engine_restart_in_the_middle_of_a_turn_leaves_no_gap(fleet):
    relay, _ = fleet.add_services()
    session = WatchedSession(fleet.caller())
    session.begin(*STEPS)
    session.collected.wait_for("function_execution_end")
    fleet.engine.kill()
    eventually(lambda: "waiting for the engine" in why_not_ready(relay))
    fleet.model.release("fault")
    eventually(lambda: fleet.model.held("end"))
    fleet.engine.start()
    relay.wait_ready()
    session.collected.wait_for("function_execution_end", count=2, timeout=60)
    fleet.model.release("end")
    assert succeeded(session.ended())["result"] == "done"
    session.assert_whole_feed(turns=1)
    eventually(lambda: session.caller.stream("agent::events", session.id)[-1]["type"] == "agent_end")


def test_a_caller_retries_across_a_relay_kill_and_the_model_sees_the_prompt_once(fleet):
    fleet.settings.update(agents=AGENTS)
    first = fleet.add_relay(lease_seconds=scaled(1.5))
    fleet.add_relay(wait=False, lease_seconds=scaled(1.5))
    fleet.add_handler("a", wait=False)
    fleet.wait_ready()
    caller, request = fleet.caller(), {"prompt": script({"hold": "go"}), "turn_id": "once"}
    calls = [caller.call_later(f"{agent}::run", request) for agent in AGENTS]
    eventually(lambda: fleet.model.held("go") == 2)

    first.kill()
    for call in calls:
        with pytest.raises(InvocationError):
            call.result()
    for agent in AGENTS:
        caller.wait_for_function(f"{agent}::run")
        caller.wait_for_function(f"{agent}::result")
    retries = [caller.call_later(f"{agent}::run", request) for agent in AGENTS]
    assert [caller.call(f"{agent}::result", request)["state"] for agent in AGENTS] == ["running"] * 2
    fleet.model.release("go")

    for agent, retry in zip(AGENTS, retries, strict=True):
        assert retry.result()["result"] == "reply 1"
        (record,) = caller.call(f"{agent}::sessions::list")["sessions"]
        assert record["session_id"] == retry.result()["session_id"]
    assert len(fleet.model.requests) == 2
