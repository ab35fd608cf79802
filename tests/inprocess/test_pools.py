"""Pools, routes and caps: how operators and callers bound what runs, where, and for how long."""

import pytest

from tests.harness import eventually, script
from tests.harness.sessions import AGENTS, ENDED, Session, ending, failed, refused


def test_a_pool_sticks_to_its_session_and_an_unknown_one_is_named(session):
    with refused("unknown_pool", '"bacth"', "batch, default"):
        session.run(pool="bacth")
    assert session.record is None
    nowhere = {"cwd": "/no/such/directory"}
    handlers = [session.run(**nowhere, pool=pool)["handler"] for pool in (None, "batch", None, "default", None)]
    assert handlers == ["a", "b", "b", "a", "a"]


def test_a_paused_pool_keeps_its_turns_up_to_its_own_limit(pooled, session, live):
    live(pools={"batch": {"max_running": 0, "max_queued": 2, "queue_seconds": 0.1}})
    rival = Session(session.caller, next(agent for agent in AGENTS if agent != session.agent))
    turn_id, _ = session.start(pool="batch"), rival.start(pool="batch")
    late = Session(session.caller, session.agent)
    with refused("queue_full", '"batch"', "max_queued"):
        late.start(pool="batch")
    assert late.record is None
    assert late.run(cwd="/no/such/directory")["handler"] == "a"
    rival.call("stop")

    assert session.result(turn_id, wait_ms=1500)["state"] == "queued"
    live(pools={"batch": {"max_running": 1}})
    assert ending(session.outcome(turn_id)) == ENDED


def test_routes_let_an_editor_send_the_path_on_its_own_machine(session, live, repos, tmp_path):
    workspace = {"repo": repos.create("app", {"src/main.py": "from the repository"})}
    routes = [
        {"cwd_prefix": str(tmp_path), "pool": "batch"},
        {"cwd_prefix": "/Users/ada", "pool": "batch"},
        {"cwd_prefix": "/Users/ada/app", "workspace": workspace},
        {"cwd_prefix": "C:\\code\\app", "workspace": workspace, "pool": "batch"},
    ]
    live(routes=routes)
    assert session.run(script({"shell": "cat main.py; touch new"}), cwd="/Users/ada/app/src")["handler"] == "a"
    assert session.last_output() == "from the repository"
    assert session.run(script({"shell": "ls src"}), cwd="C:\\code\\app")["handler"] == "b"
    assert session.last_output().split() == ["main.py", "new"]
    missing = session.run(cwd="/Users/ada/app/docs")
    assert (ending(missing), '"docs"' in missing["result"]) == (failed("cwd_not_found"), True)

    mounted = Session(session.caller, session.agent, **session.fields)
    assert mounted.run(script({"shell": "pwd"}), cwd=str(tmp_path))["handler"] == "b"
    assert mounted.last_output() == str(tmp_path)
    for cwd, pool, handler in (("/Users/adam", None, "a"), ("/Users/ada/other", "default", "a")):
        reply = Session(session.caller, session.agent).run(cwd=cwd, pool=pool)
        assert (ending(reply), reply["handler"]) == (failed("cwd_not_found"), handler)


def test_a_turn_ends_at_the_lower_of_its_own_and_the_configured_duration(pooled, session, live):
    for configured, asked in ((300, 10**9), (10**9, 300)):
        live(max_duration_ms=configured)
        reply = session.run(script({"hold": "never"}), max_duration_ms=asked)
        assert (ending(reply), "300 ms" in reply["result"]) == (failed("max_duration_exceeded"), True)
        phases = session.result(reply["turn_id"])["phases_ms"]
        assert phases["starting"] + phases["running"] >= 300
    eventually(lambda: not pooled.model.held("never"))
    assert session.run(script({"text": "in time"}))["result"] == "in time"


def test_the_operator_is_told_of_a_cost_cap_that_cannot_hold_for_codex(pooled, live):
    since = len(pooled.relays[0].log)
    live(max_session_cost_usd=25)
    eventually(lambda: "max_session_cost_usd does not limit Codex" in pooled.relays[0].log[since:])


@pytest.mark.usefixtures("steady_relay")
def test_without_handlers_a_turn_waits_and_then_ends_as_no_handler(session, live):
    live(pools={"hasty": {"queue_seconds": 0.2, "max_running": 9}})
    frames = session.bind()
    reply = session.run(pool="hasty")
    assert ending(reply) == failed("no_handler")
    assert "pool hasty" in reply["result"]
    assert session.result(reply["turn_id"])["phases_ms"]["queued"] >= 200
    assert frames.wait_for("turn_end")["message"]["error_message"] == reply["result"]
    assert (session.status()["live"], session.record["status"]) == (False, "error")
