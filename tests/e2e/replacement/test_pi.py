"""pi through the official SDK and the commands, on a fleet that serves nothing else."""

import json
import subprocess

import pytest

from tests.e2e.callers.test_manual import named, schemas, section
from tests.e2e.replacement.stock import StockMachine
from tests.harness import Fleet, eventually, scaled, script
from tests.harness.sessions import ABORTED, ENDED, Session, ending, failed, refused, unique
from tests.harness.tools import AGENT_PATH, PI
from tests.integration.codex_rig import MCP_SERVER

pytestmark = [pytest.mark.tools, pytest.mark.xdist_group("pi")]

REQUEST_USD = 0.0006


@pytest.fixture(scope="module")
def running_site(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("pi")) as fleet:
        fleet.settings["agents"] = ["pi"]
        fleet.add_services(config={"pi": {"defaults": {"tools": ["bash"]}, "terminal": {"args": ["-a"]}}})
        yield fleet


@pytest.fixture
def site(request, running_site):
    with running_site.lent_to(request) as fleet:
        yield fleet


def test_a_session_runs_fails_stops_and_meets_its_cap_with_true_totals(site):
    session = Session(caller := site.caller(), "pi")
    events, raw = session.bind(), session.bind("raw")
    prompt = script({"shell": "echo hi > note; cat note"}, {"text": "done"})
    reply = session.call("run", messages=[{"role": "user", "content": [{"type": "text", "text": prompt}]}])

    assert (ending(reply), reply["result"], reply["usage"]["input_tokens"]) == (ENDED, "done", 200)
    assert session.record.items() >= {"pi_session_id": reply["pi_session_id"], "session_file": None}.items()
    events.wait_for("agent_end")
    raw.wait_for("agent_settled")
    *_, turn_end, agent_end = session.events()
    assert [message["role"] for message in agent_end["messages"]] == ["assistant", "function_result", "assistant"]
    assert (turn_end["function_results"][0]["function_id"], session.last_output()) == ("pi::bash", "hi")
    assert [file["path"] for file in session.call("workspace::diff")["files"]] == ["note"]
    assert "iii trigger" in json.dumps(site.model.requests[0]["system"])
    assert "read" not in [tool["name"] for tool in site.model.requests[0]["tools"]]

    turn_id = session.start(script({"hold": "never"}))
    eventually(lambda: site.model.held("never"))
    assert session.call("stop")["stopped"]
    assert ending(session.outcome(turn_id)) == ABORTED

    capped = session.run(script(*[{"shell": "true"}] * 5), max_session_cost_usd=3.5 * REQUEST_USD)
    assert (ending(capped), capped["num_turns"]) == (failed("max_session_cost_exceeded"), 3)
    assert capped["total_cost_usd"] == pytest.approx(4 * REQUEST_USD)

    assert session.call("task", task=script({"error": 429}), parent_session_id="parent")["started"]
    task = eventually(lambda: caller.call("state::get", {"scope": "agent_tasks", "key": session.id}))
    assert (task["agent"], task["status"], "429" in task["error"]) == ("pi", "error", True)
    with refused("invocation_failed", "pi::run requires `prompt`"):
        session.call("run")
    assert not any(map(caller.has_function, ("run::start_and_wait", "claude::run")))


def test_steer_and_follow_up_have_the_stock_workers_replies_and_timing(site):
    session, idle = Session(site.caller(), "pi"), {"reason": "no live run"}
    assert session.call("steer", prompt="early") == {"session_id": session.id, "steered": False} | idle
    turn_id = session.start(script({"hold": "call", "shell": "true"}, {"text": "done"}))
    eventually(lambda: site.model.held("call"))
    assert session.call("follow_up", prompt=script({"text": "and more"})) == {"session_id": session.id, "queued": True}
    assert session.call("steer", prompt="ASIDE not that file") == {"session_id": session.id, "steered": True}
    eventually(lambda: any(line.get("steering") and line.get("followUp") for line in session.events("raw")))
    site.model.release("call")

    assert (session.outcome(turn_id)["result"], session.record["turns"]) == ("and more", 1)
    heard = [(request.text.count("not that file"), request.text.count("and more")) for request in site.model.requests]
    assert heard == [(0, 0), (1, 0), (1, 1)]
    assert session.call("follow_up", prompt="late") == {"session_id": session.id, "queued": False} | idle


def test_an_mcp_server_is_no_command_and_one_that_fails_is_a_warning(site, request):
    servers = {"good": MCP_SERVER, "bad": {"command": "false"}}
    file = site.handlers["a"].home / ".pi" / "agent" / "mcp.json"
    file.write_text(json.dumps({"mcpServers": {name: it | {"exposure": "direct"} for name, it in servers.items()}}))
    request.addfinalizer(file.unlink)
    reply = Session(site.caller(), "pi").run(script({"shell": "sleep 30 >/dev/null 2>&1 &"}), tools=[])

    assert "mcp__good__ping" in [tool["name"] for tool in site.model.requests[-1]["tools"]]
    assert reply["ended_commands"] == ["sleep 30"]
    assert [warning["code"] for warning in reply["warnings"]] == ["mcp_server_failed"]


def test_the_manual_has_every_published_field(site):
    fields, reply = schemas(site.caller(), "pi::run")
    common, own = section("functions.md", "`<agent>::run`"), section("pi.md", "Request fields")
    assert fields == named(common, "Field") | named(own, "Field")
    assert reply == named(common, "Reply") | named(section("pi.md", "Replies"), "Reply")


def test_a_conversation_is_imported_changes_its_directory_and_is_exported(site, tmp_path):
    session = Session(caller := site.caller(), "pi")
    stock, key = StockMachine(tmp_path / "stock", site, caller), {"scope": "pi_sessions", "key": session.id}

    def run_stock(prompt, *flags):
        options = {"cwd": stock.cwd, "env": stock.environment | {"PATH": AGENT_PATH}, "timeout": scaled(60)}
        return subprocess.check_output([PI, "--print", *flags], input=prompt, text=True, **options).strip()

    assert run_stock("Remember PLUM") == "reply 1"
    (file,) = stock.home.glob(".pi/agent/sessions/*/*.jsonl")
    record = {"session_id": session.id, "pi_session_id": file.stem.partition("_")[2], "session_file": str(file)}
    record |= {"cwd": "", "model": "claude-opus-5-5", "status": "done", "turns": 1, "updated_at_ms": 1}
    caller.call("state::set", key | {"value": record})
    assert stock.move("import", session) == ["copied"]
    assert session.record["cwd"] == str(stock.cwd)

    (elsewhere := tmp_path / unique("elsewhere")).mkdir()
    reply = session.run("Remember FIG " + script({"shell": "pwd"}), cwd=str(elsewhere))
    assert (reply["pi_session_id"], reply["usage"]["input_tokens"]) == (record["pi_session_id"], 300)
    assert session.last_output() == str(elsewhere)
    eventually(lambda: stock.record(session) == session.record)

    assert stock.move("export", session) == ["copied"]
    caller.call("state::set", key | {"value": session.record})  # The mirror leaves this where the files are equal too.
    assert stock.move("export", session) == ["same"]
    run_stock("And now?", "--session", stock.record(session)["session_file"])
    assert all(word in site.model.requests[-1].text for word in ("PLUM", "FIG"))
    assert stock.move("export", session) == ["kept"]
