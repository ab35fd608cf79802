"""Tasks, child sessions and the records in the engine's state, which the console reads."""

import pytest

from tests.harness import eventually, script
from tests.harness.sessions import CLAUDE_REQUEST_USD, ENDED, Session, ending, refused

TOOL_TURN = script({"shell": "echo files"}, {"text": "done"})


def state(caller, scope, key):
    return caller.call("state::get", {"scope": scope, "key": key})


def serve_sessions(caller, answer=lambda: None):
    """Stands in for the session worker. Returns the calls that it gets, as (verb, payload)."""
    calls = []
    for verb in ("ensure", "set-status", "append", "delete"):
        caller.serve(f"session::{verb}", lambda data, verb=verb: calls.append((verb, data)) or answer())
    return calls


def test_a_task_is_a_child_session_with_feeds_and_an_outcome(caller, claude):
    calls = serve_sessions(caller)
    frames, raw = claude.bind(), claude.bind("raw")
    task = f"Tidy   up\nthe tests {TOOL_TURN}"
    reply = claude.call("task", task=task, parent_session_id="parent-1")
    assert (reply["session_id"], reply["started"]) == (claude.id, True)

    outcome = eventually(lambda: state(caller, "agent_tasks", claude.id))
    about = {"session_id": claude.id, "parent_session_id": "parent-1", "agent": "claude-code", "task": task}
    assert outcome == about | {"status": "done", "result": "done", "updated_at_ms": claude.record["updated_at_ms"]}
    eventually(lambda: calls[-1][1].get("status") == "done")
    assert [(verb, data.get("status") or data.get("message", {}).get("role")) for verb, data in calls] == [
        ("ensure", None),
        ("set-status", "working"),
        *[("append", role) for role in ("user", "assistant", "function_result", "assistant")],
        ("set-status", "done"),
    ]
    assert {data["session_id"] for _, data in calls} == {claude.id}
    assert calls[0][1]["title"] == f"Tidy up the tests {TOOL_TURN}"[:60]
    assert calls[0][1]["metadata"] == {"agent": "claude-code", "parent_session_id": "parent-1"}

    frames.wait_for("agent_end")
    raw.wait_for("result")
    assert [payload["seq"] for payload in frames.payloads] == list(range(6))
    assert raw.events == claude.events("raw")
    children = caller.call("claude::sessions::list", {"parent_session_id": "parent-1"})["sessions"]
    assert [child["session_id"] for child in children] == [claude.id]

    claude.call("sessions::delete")
    assert [state(caller, scope, claude.id) for scope in ("agent_tasks", "claude_sessions", "claude_turns")] == [
        None
    ] * 3
    assert calls[-1][0] == "delete"


def test_a_failed_task_has_its_errors_even_if_the_session_worker_fails(caller, claude):
    for fields in ({}, {"task": ""}, {"prompt": "not a task"}):
        with refused("invocation_failed", "task"):
            claude.call("task", **fields)
    calls = serve_sessions(caller, lambda: 1 / 0)
    claude.call("task", task=TOOL_TURN, max_turns=1, parent_session_id="parent-2")
    outcome = eventually(lambda: state(caller, "agent_tasks", claude.id))
    (result,) = (line for line in claude.events("raw") if line["type"] == "result")
    assert (outcome["status"], outcome["error"], "result" in outcome) == ("error", "; ".join(result["errors"]), False)
    eventually(lambda: calls[-1][1].get("status") == "error")


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_the_state_mirror_follows_a_record_from_working_to_done(deployed, caller, agent):
    session, scope = Session(caller, agent), f"{agent}_sessions"
    turn = session.start(script({"hold": "go"}))
    assert eventually(lambda: state(caller, scope, session.id))["status"] == "working"
    deployed.model.release("go")
    assert ending(session.outcome(turn)) == ENDED
    eventually(lambda: state(caller, scope, session.id) == session.record)
    assert session.record in caller.call("state::list", {"scope": scope})
    if agent == "claude":
        assert session.record["total_cost_usd"] == pytest.approx(CLAUDE_REQUEST_USD)
        last = eventually(lambda: state(caller, "claude_turns", session.id))
        assert (last["turn_id"], last["status"], last["result"]) == (turn, "completed", "reply 1")
