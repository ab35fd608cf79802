"""OpenCode through the official SDK and the commands, on a fleet that serves nothing else."""

import json
import subprocess
from functools import partial

import pytest

from tests.e2e.callers.test_manual import named, schemas, section
from tests.e2e.replacement.stock import StockMachine
from tests.e2e.workspaces.test_hand_over import hurry
from tests.harness import Fleet, eventually, scaled, script
from tests.harness.disks import paths_in
from tests.harness.faults import Gate, home_of
from tests.harness.sessions import ENDED, Session, ending, failed, refused
from tests.harness.tools import AGENT_VARIABLES, OPENCODE, prepare_opencode

pytestmark = [pytest.mark.tools, pytest.mark.xdist_group("opencode")]

REQUEST_USD = 0.00045


@pytest.fixture(scope="module")
def running_site(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("opencode")) as fleet:
        fleet.settings["agents"] = ["opencode"]
        fleet.add_services()
        yield fleet


@pytest.fixture
def site(request, running_site):
    with running_site.lent_to(request) as fleet:
        yield fleet


def test_a_turn_moves_to_another_handler_as_one_turn_and_its_deletion_leaves_nothing(site):
    session, gate = Session(site.caller(), "opencode", pool="moving"), Gate(site.shared)
    # The check of the login, which the site's own handler makes, costs a start of OpenCode.
    add_handler = partial(site.add_handler, pool="moving", require_login=False)
    leaving = add_handler("leaving")
    events, raw = session.bind(), session.bind("raw")
    steps = {"text": "First.", "shell": f"echo PLUM > note; {gate.command}"}, {"shell": "cat note"}, {"text": "done"}
    running = session.run_later(f"ONCE {script(*steps)}")
    gate.wait_entered()
    assert events.wait_for("function_execution_start")["function_id"] == "opencode::bash"
    hurry(leaving)
    assert leaving.wait() == 0
    successor = add_handler("successor", isolation=site.preferred_isolation, allow_engine=True)

    reply = running.result()
    assert (ending(reply), reply["result"], reply["handler"], reply["num_turns"]) == (ENDED, "done", "successor", 1)
    assert (reply["usage"]["input_tokens"], reply["total_cost_usd"]) == (300, pytest.approx(3 * REQUEST_USD))
    assert (session.last_output(), gate.entries, site.model.requests[-1].text.count("ONCE")) == ("PLUM", 1, 1)
    assert "iii trigger" in json.dumps(site.model.requests[-1]["system"])
    (message,) = events.wait_for("agent_end")["messages"]
    assert ([block["text"] for block in message["content"]], message["usage"]) == (["First.", "done"], reply["usage"])
    assert raw.wait_for("text")["sessionID"] == reply["opencode_session_id"] == session.record["opencode_session_id"]
    assert {line["type"] for line in session.events("raw")} == {"step_start", "text", "tool_use", "step_finish"}

    capped = session.run(script(*[{"shell": "true"}] * 5), max_session_cost_usd=3.5 * REQUEST_USD)
    assert (ending(capped), capped["usage"]["input_tokens"]) == (failed("max_session_cost_exceeded"), 100)
    unprompted = session.run(cwd=str(site.shared / "absent"))
    assert (ending(unprompted), unprompted["usage"], unprompted["num_turns"]) == (failed("cwd_not_found"), None, 2)
    assert session.events()[-1]["messages"][0]["usage"] is None

    kept = home_of(successor, session) / ".local/share/opencode"
    assert list(kept.rglob("*.jsonl"))
    session.call("sessions::delete")
    eventually(lambda: {path.name for path in paths_in(kept)} <= {"turnpike"})


def test_what_cannot_run_is_refused_by_name_and_the_manual_has_every_field(site):
    session = Session(caller := site.caller(), "opencode")
    with refused("invocation_failed", "prompt", "blank"):
        session.run(" \n")
    with refused("invocation_failed", "model", "provider/model"):
        session.run(model="sonnet")
    with refused("invocation_failed", "sandbox_mode", "cannot honour"):
        session.run(sandbox_mode="read-only")
    assert not any(map(caller.has_function, ("run::start_and_wait", "opencode::task")))

    fields, reply = schemas(caller, "opencode::run")
    common, own = section("functions.md", "`<agent>::run`"), section("opencode.md", "Request fields")
    assert fields == named(common, "Field") | named(own, "Field")
    assert reply == named(common, "Reply") | named(section("opencode.md", "Replies"), "Reply")


def test_a_conversation_is_imported_continued_and_exported(site, tmp_path):
    session = Session(caller := site.caller(), "opencode")
    stock = StockMachine(tmp_path / "stock", site, caller)
    stock.environment |= AGENT_VARIABLES | prepare_opencode(stock.home)

    def run_stock(prompt, *flags):
        options = {"cwd": stock.cwd, "env": stock.environment, "timeout": scaled(60)}
        command = [OPENCODE, "run", "--format=json", "--title=stock", *flags]
        return json.loads(subprocess.check_output(command, input=prompt, text=True, **options).splitlines()[0])

    native_id = run_stock("Remember PLUM")["sessionID"]
    record = {"session_id": session.id, "opencode_session_id": native_id, "cwd": "", "status": "done", "turns": 1}
    caller.call("state::set", {"scope": "opencode_sessions", "key": session.id, "value": record})
    assert stock.move("import", session) == ["copied"]
    assert session.record["cwd"] == str(stock.cwd)

    reply = session.run("Remember FIG")
    assert (reply["opencode_session_id"], reply["result"]) == (native_id, "reply 2")
    eventually(lambda: stock.record(session) == session.record)

    assert [stock.move(verb, session) for verb in ("import", "export", "export")] == [["kept"], ["copied"], ["same"]]
    run_stock("And now?", "--session", native_id)
    assert all(word in site.model.requests[-1].text for word in ("PLUM", "FIG"))
    assert [stock.move(verb, session) for verb in ("export", "import")] == [["kept"], ["copied"]]
