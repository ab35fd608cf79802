"""A Codex session between two handlers that share no disk. Each handler is a pool, so a turn can name it."""

import psutil
import pytest

from tests.harness import sandbox, script
from tests.harness.faults import site_fixtures
from tests.harness.git_server import CREDENTIALS_ENV, GIT_ENV, git_server
from tests.harness.media import PNG
from tests.harness.sessions import ENDED, Session, ending, failed

pytestmark = pytest.mark.xdist_group("codex-sessions")

GIT = {name: value for name, value in GIT_ENV.items() if name != "PATH"} | CREDENTIALS_ENV


def prepare(fleet):
    fleet.settings |= {"repo_transports": "http"}
    fleet.add_relay(wait=False)
    fleet.add_handler("a", pool="a", agents="codex", env=GIT, wait=False)
    fleet.add_handler("b", pool="b", agents="codex", env=GIT, wait=False, isolation=fleet.preferred_isolation)
    fleet.wait_ready()


module_fleet, site = site_fixtures(prepare)


def test_after_a_refused_image_the_next_turn_works_on_any_handler_with_history_and_goal(site):
    session, model = Session(site.caller, "codex"), site.fleet.model
    goal = {"tool": "create_goal", "input": {"objective": "PLUM"}}
    assert ending(session.run(script(goal, {"tool": "update_goal", "input": {"status": "blocked"}}), pool="a")) == ENDED
    model.refuse(lambda request: '"input_image"' in request.text, 400, message="Invalid image.")
    assert ending(session.run("look", images=[f"data:image/png;base64,{PNG}"], pool="a")) == failed("request_refused")
    blocks = [{"type": "text", "text": "look"}, {"type": "image"}]
    [warning] = session.call("run", messages=[{"role": "user", "content": blocks}], pool="a")["warnings"]
    assert (warning["code"], "messages.0.content.1" in warning["message"]) == ("input_not_delivered", True)
    for pool in "ba":
        reply = session.run(script({"tool": "get_goal"}), pool=pool)
        assert (ending(reply), reply.get("warnings")) == (ENDED, None)
        assert "create_goal" in str(model.requests[-1]["input"])
        assert "PLUM" in model.requests[-1]["input"][-1]["output"]


def test_a_warm_process_serves_until_the_agent_changes_its_instructions_or_it_dies(site):
    session = Session(site.caller, "codex", pool="b", sandbox_mode="danger-full-access")

    def cli_after(command):
        reply = session.run(script({"shell": f"{command}; {sandbox.OWN_PID}"}))
        assert (ending(reply), reply.get("warnings"), reply.get("ended_commands")) == (ENDED, None, None)
        return psutil.Process(sandbox.outer_pid(session.last_output()))

    first = cli_after("true")
    assert cli_after("echo QUI''NCE > AGENTS.md") == first
    second = cli_after("true")
    assert (second != first, "QUINCE" in site.fleet.model.requests[-1].text) == (True, True)
    assert cli_after("true") == second
    second.kill()
    assert session.run()["usage"]["input_tokens"] == 900


def test_a_commit_in_a_cloned_workspace_needs_the_remedy_that_its_warning_names(site, tmp_path):
    session, commit = Session(site.caller, "codex"), script({"shell": "git commit -q --allow-empty -m PLUM"})
    with git_server(tmp_path / "origin") as origin:
        [warning] = session.run(commit, workspace={"repo": origin.create("p", {"a": "a"})}, pool="a")["warnings"]
    assert (warning["code"], 'additional_directories: [".git"]' in warning["message"]) == ("tool_denied", True)
    assert "warnings" not in session.run(commit, additional_directories=[".git"], pool="b")
    session.run(script({"shell": "git log -1 --format=%s"}), pool="a")
    assert session.last_output() == "PLUM"
