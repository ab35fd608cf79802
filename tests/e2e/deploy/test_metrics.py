"""The HTTP port and `turnpike::fleet`."""

import re

import pytest

from tests.e2e.deploy.support import ROOT, Metrics, load, page
from tests.harness import eventually, scaled, script
from tests.harness.sessions import CLAUDE_REQUEST_USD, Session, ending, failed, set_live

IDLE = {"queued": 0, "running": 0, "load": 0}


def test_load_metrics_and_fleet_follow_turns_through_their_life(fleet):
    relay = fleet.add_relay(lease_seconds=scaled(5))
    standby, caller = fleet.add_relay(lease_seconds=scaled(5)), fleet.caller()
    assert load(relay) == load(relay, "/load?pool=default") == IDLE
    status, body = relay.get("/load?pool=gpu")
    assert (status, "gpu" in body) == (404, True)
    for outcome in ("success", "error", "auth_failed", "blobs_unavailable"):  # An alert needs a first sample of 0.
        assert Metrics(relay)("turns_total", agent="codex", pool="default", outcome=outcome) == 0

    set_live(caller, pools={"paused": {"max_running": 0}}, accounts={"research": {"budget_usd": 5}})
    session = Session(caller, on_busy="enqueue")
    first, second = session.start(script({"hold": "go"})), session.start(script({"error": 400}))
    held = Session(caller, "codex", pool="paused")
    held.start()
    assert load(relay) == load(standby) == {"queued": 1, "running": 0, "load": 1}
    assert load(relay, "/load?pool=paused") == IDLE, "more handlers would not help a paused pool"
    metrics = Metrics(relay)
    assert (metrics("turns_queued", pool="default"), metrics("slots", pool="default")) == (1, 0)
    assert [metrics(name, pool="paused") for name in ("turns_queued", "turns_held", "pool_paused")] == [1, 1, 1]
    eventually(
        lambda: Metrics(relay)("queue_age_seconds", pool="default") > metrics("queue_age_seconds", pool="default")
    )

    handler = fleet.add_handler("a", slots=3, lease_seconds=scaled(5))
    eventually(lambda: fleet.model.held("go"))
    assert load(standby, "/load?pool=default") == {"queued": 0, "running": 1, "load": 1}
    metrics, own = Metrics(relay), Metrics(handler)
    gauges = ("turns_queued", "queue_age_seconds", "turns_running", "handlers", "handlers_broken", "slots")
    assert [metrics(name, pool="default") for name in gauges] == [0, 0, 1, 1, 0, 3]
    assert (own("handler_slots"), own("handler_running"), own("handler_agent_usable", agent="claude")) == (3, 1, 1)
    check_fleet(caller, session, first)

    fleet.model.release("go")
    usage = session.outcome(first)["usage"]
    assert session.outcome(second)["is_error"]
    held.call("stop")
    metrics = Metrics(relay)
    assert metrics("turns_total") == 3
    for outcome in ("success", "request_refused"):
        assert metrics("turns_total", agent="claude", outcome=outcome) == 1
    assert metrics("turns_total", agent="codex", pool="paused", outcome="aborted") == 1
    assert metrics("cost_usd_total", agent="claude") == pytest.approx(CLAUDE_REQUEST_USD)
    for kind in ("input_tokens", "output_tokens"):
        assert metrics("tokens_total", kind=kind) == usage[kind] > 0
    for phase, count in (("waiting", 1), ("queued", 2), ("starting", 2), ("running", 2)):
        spent = sum(session.result(turn)["phases_ms"].get(phase, 0) for turn in (first, second))
        assert metrics("phase_seconds_count", agent="claude", phase=phase) == count
        assert metrics("phase_seconds_sum", agent="claude", phase=phase) == pytest.approx(spent / 1000)
    assert metrics("leases_lost_total") == 0
    check_names(metrics, own)

    lost = session.start(script({"hold": "never"}))
    eventually(lambda: fleet.model.held("never"))
    handler.kill()
    assert ending(session.outcome(lost)) == failed("handler_lost")

    # The totals are the deployment's: one relay reports them, and its successor goes on from them.
    assert "turnpike_turns_total" not in Metrics(standby).names
    assert (Metrics(relay)("relay_active"), Metrics(standby)("relay_active")) == (1, 0)
    relay.stop()
    eventually(lambda: Metrics(standby)("relay_serving"))
    metrics = Metrics(standby)
    assert (metrics("leases_lost_total"), metrics("turns_total", outcome="handler_lost")) == (1, 1)
    assert metrics("turns_total") == 4


def check_fleet(caller, session, turn_id):
    eventually(lambda: caller.call("turnpike::fleet")["handlers"][0]["running"] == 1)
    found = caller.call("turnpike::fleet")
    (handler,), (turn,) = found["handlers"], found["turns"]
    pools = [(pool["name"], pool["queued"], pool["running"], pool["max_running"]) for pool in found["pools"]]
    assert (found["relay"], pools) == ("relay-1", [("default", 0, 1, None), ("paused", 1, 0, 0)])
    assert (handler["name"], handler["slots"], handler["agents"]) == ("a", 3, ["claude", "codex"])
    assert turn.pop("since_ms") <= found["now_ms"]
    about = {"turn_id": turn_id, "session_id": session.id, "agent": "claude"}
    assert turn == about | {"pool": "default", "handler": "a", "phase": "running"}


def check_names(*scrapes):
    """The manual lists what is served, and the alert rules name nothing else."""
    names = {name for scrape in scrapes for name in scrape.names if name.startswith("turnpike_")}
    served = {re.sub(r"_(bucket|count|sum)$", "", name) for name in names}
    assert served == set(re.findall(r"^\| `(turnpike_\w+)`", page("runbook.md", "Metrics"), re.MULTILINE))
    assert set(re.findall(r"turnpike_\w+", (ROOT / "infra" / "chart" / "alerts.yaml").read_text())) <= served


def test_probes_name_what_is_missing_and_services_stay_alive(fleet):
    relay, handler = fleet.add_services()

    def not_ready(service, words):
        eventually(lambda: (answer := service.get("/readyz"))[0] == 503 and words in answer[1])
        assert service.get("/healthz")[0] == 200

    for server, name in ((fleet.redis_server, "Redis"), (fleet.nats_server, "NATS")):
        server.kill()
        not_ready(relay, name)
        not_ready(handler, name)
        assert Metrics(relay)("relay_ready") == 0
        # An autoscaler must not take "unknown" for "no load".
        assert relay.get("/load")[0] == (503 if name == "Redis" else 200)
        server.start()
        fleet.wait_ready()
    assert Metrics(relay)("relay_ready") == 1

    session = Session(fleet.caller())
    session.start(script({"hold": "go"}))
    eventually(lambda: fleet.model.held("go"))
    fleet.close_callers()
    fleet.engine.kill()
    not_ready(relay, "engine")
    handler.terminate()
    not_ready(handler, "draining")

    fleet.model.release("go")
    assert handler.wait() == 0
    eventually(lambda: Metrics(relay)("delivery_lag_seconds") > 1)
    assert Metrics(relay)("relay_serving") == 0
    fleet.engine.start()
    eventually(lambda: Metrics(relay)("delivery_lag_seconds") == 0, timeout=60)


def test_a_handler_without_a_login_is_not_ready_and_counts_as_broken(fleet):
    relay = fleet.add_relay()
    handler = fleet.add_handler("a", wait=False, agents=["codex"], env={"OPENAI_API_KEY": ""})
    eventually(lambda: "not taking codex turns" in handler.log)
    status, body = handler.get("/readyz")
    assert (status, "OPENAI_API_KEY" in body) == (503, True)
    assert Metrics(handler)("handler_agent_usable", agent="codex") == 0
    eventually(lambda: (Metrics(relay)("handlers_broken"), Metrics(relay)("slots")) == (1, 0))
