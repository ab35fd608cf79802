"""Sharing an engine with a stock worker in another namespace."""

import pytest

from tests.e2e.replacement.stock import StockMachine
from tests.harness import eventually, script
from tests.harness.sessions import Session
from tests.harness.stock_worker import stock_worker

pytestmark = pytest.mark.filterwarnings("ignore:register_trigger_type is deprecated")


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
