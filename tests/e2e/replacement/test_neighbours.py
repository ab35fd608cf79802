"""Sharing an engine: with a stock worker, with other agent workers, and with other namespaces."""

from unittest import mock

import pytest
from iii.triggers import TriggerHandler

from tests.e2e.replacement.stock import StockMachine
from tests.harness import BusOptions, eventually, script
from tests.harness.sessions import ENDED, Session, ending, refused

pytestmark = pytest.mark.filterwarnings("ignore:register_trigger_type is deprecated")
BEFORE_0_23 = pytest.mark.fleet(bus=BusOptions(last_wins=True))


def stock_worker(fleet):
    """A worker with some of the stock Claude worker's ids. `bindings.register_trigger` notes what it is offered."""
    worker = fleet.caller()
    for function_id in ("claude::run", "claude::status", "run::start_and_wait"):
        worker.serve(function_id, lambda data: "stock")
    worker.bindings = mock.create_autospec(TriggerHandler, instance=True)
    worker.sdk.register_trigger_type({"id": "claude::agent-event", "description": "stock"}, worker.bindings)
    worker.has_function("claude::run")  # a round trip, behind the trigger type
    return worker


@pytest.mark.parametrize("engine", ["first wins", pytest.param("last wins", marks=BEFORE_0_23)])
def test_a_stock_worker_keeps_its_ids_and_trigger_types_until_it_stops(fleet, engine):
    stock, caller = stock_worker(fleet), fleet.caller()
    relay, _ = fleet.add_services()
    eventually(lambda: f"waiting for claude::run, claude::status: owned by {stock.name}; stop it" in relay.log)
    assert Session(caller, "codex").record is None
    assert (caller.call("claude::run"), caller.has_function("claude::start")) == ("stock", False)
    with refused("NOT_FOUND"):
        caller.call("configuration::get", {"id": "claude-code"})
    session = Session(caller)
    frames = session.bind()
    eventually(lambda: stock.bindings.register_trigger.called)

    stock.close()
    eventually(lambda: "serving claude::*" in relay.log)  # until then, the alias may still be the stock worker's
    caller.wait_for_function("run::start_and_wait")
    assert ending(session.run()) == ENDED
    frames.wait_for("agent_end")


def test_take_over_cannot_move_an_owner_from_0_23_on_and_says_so(fleet):
    stock, caller = stock_worker(fleet), fleet.caller()
    relay = fleet.add_relay(wait=False, agents="claude", take_over=True)
    eventually(lambda: "waiting for claude::run, claude::status: owned by" in relay.log)
    status, page = relay.get("/readyz")
    assert (status, "claude::run" in page, "--take-over" in page) == (503, True, False)
    Session(caller).bind()
    eventually(lambda: stock.bindings.register_trigger.called)
    assert caller.call("claude::run") == "stock"


@BEFORE_0_23
def test_take_over_moves_an_owner_before_0_23(fleet):
    stock_worker(fleet)
    fleet.add_relay(take_over=True)
    session = Session(fleet.caller())
    frames = session.bind()
    session.call("stop", turn_id=session.start())
    frames.wait_for("agent_end")
    assert session.record["status"] == "done"


def test_another_worker_may_keep_the_shared_alias(fleet):
    other, caller = fleet.caller(), fleet.caller()
    other.serve("run::start_and_wait", lambda data: "other")
    relay = fleet.add_relay()
    assert (caller.call("run::start_and_wait"), Session(caller).record) == ("other", None)
    assert f"waiting for run::start_and_wait: owned by {other.name}" in relay.log


def test_the_alias_and_the_mirror_can_be_switched_off(fleet):
    fleet.add_relay(start_and_wait=False, state_mirror=False)
    caller = fleet.caller()
    assert (caller.has_function("claude::run"), caller.has_function("run::start_and_wait")) == (True, False)

    session, stocks = Session(caller), {"scope": "claude_sessions", "value": "the stock worker's"}
    caller.call("state::set", stocks | {"key": session.id})
    session.call("task", task="hi")
    session.call("stop")
    eventually(lambda: caller.call("state::list", {"scope": "agent_tasks"}))
    session.call("sessions::delete")
    assert caller.call("state::list", {"scope": "claude_sessions"}) == [stocks["value"]]


def test_a_deployment_stays_in_its_namespace(fleet, tmp_path):
    stock = stock_worker(fleet)
    stock.serve("policy::check_permissions", lambda question: {"decision": "allow"})
    fleet.settings |= {"namespace": "team", "agents": "claude"}
    fleet.add_services()
    inside, outside = fleet.caller("team"), fleet.caller()
    assert (outside.call("claude::run"), outside.has_function("claude::start")) == ("stock", False)

    inside.serve("policy::check_permissions", lambda question: {"decision": "the team's answer"})
    outside.call("configuration::set", {"id": "claude-code", "value": {"approval_gate": True}})
    eventually(lambda: "claude-code has changed" in fleet.relays[0].log, timeout=5)
    session = Session(inside)
    frames = session.bind()
    session.run(script({"shell": "echo hi"}))
    assert "the team's answer" in frames.wait_for("function_execution_end")["result"]["content"][0]["text"]
    assert "-n team" in fleet.model.requests[-1].text
    assert not stock.bindings.register_trigger.called

    machine = StockMachine(tmp_path, fleet, outside)  # the state worker is in the default namespace
    eventually(lambda: machine.record(session) == session.record)
    assert machine.move("export", session) == ["copied"]
