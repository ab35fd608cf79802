"""The reference names exactly what the relay publishes, and the recipes run as they are printed."""

import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.harness import eventually, scaled, script
from tests.harness.git_server import git
from tests.harness.sessions import AGENTS
from turnpike_core.agents import AGENTS as ENTRIES

DOCS = Path(__file__).parents[3] / "docs"
VERBS = "run start result stop status sessions::list events::list workspace::list workspace::diff sessions::delete"


def section(page, title):
    return (DOCS / page).read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]


def named(text, heading):
    """The names in the first column of the tables that have this heading."""
    tables = re.findall(rf"^\| {re.escape(heading)} \|.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    return {name for row in "".join(tables).splitlines() for name in re.findall(r"`(.+?)`", row.split("|")[1])}


def schemas(caller, function_id):
    info = caller.call("engine::functions::info", {"function_id": function_id})
    return [set((info.get(name) or {}).get("properties", ())) for name in ("request_schema", "response_schema")]


def test_the_reference_has_every_function_field_and_reply(caller):
    published = {
        found["function_id"]
        for found in caller.call("engine::functions::list")["functions"]
        if not found.get("private")
    }
    ours = {name for name in published if name.startswith((*AGENTS, "turnpike")) and "on-config" not in name}
    titles = named((DOCS / "functions.md").read_text(), "Function")
    assert {title.replace("<agent>", agent) for title in titles for agent in AGENTS} == ours

    common = named(section("functions.md", "`<agent>::run`"), "Field")
    for title in titles:
        text, verb = section("functions.md", f"`{title}`"), title.partition("::")[2]
        replies, of_agents = set(), set()
        for agent in AGENTS if "<agent>" in title else ["claude"]:
            fields, reply = schemas(caller, title.replace("<agent>", agent))
            documented = named(text, "Field")
            if verb in ("run", "start", "task"):
                documented |= common | named(section(f"{agent}.md", "Request fields"), "Field")
            if verb == "run":
                of_agents |= named(section(f"{agent}.md", "Replies"), "Reply")
            assert documented - ({"prompt", "messages"} if verb == "task" else set()) == fields, title
            replies |= reply
        shared = named(section("functions.md", "`<agent>::start`") if verb == "task" else text, "Reply")
        assert shared <= replies <= shared | of_agents, title


def test_real_replies_and_events_have_only_what_is_published(session):
    reply = session.run(parent_session_id="parent")
    about = {"session_id": session.id, "turn_id": reply["turn_id"], "prompt": "hi", "parent_session_id": "parent"}
    record, (payload, *_) = session.record, session.replay()
    for verb in VERBS.split():
        function_id = f"{session.agent}::{verb}"
        assert set(session.caller.call(function_id, about | session.fields)) <= schemas(session.caller, function_id)[1]
    native_id = ENTRIES[session.agent].contract.native_id_field
    assert native_id in named(section(f"{session.agent}.md", "Replies"), "Reply")
    assert set(record) - {native_id} <= named(section("functions.md", "`<agent>::status`"), "Record")
    assert set(payload) == named(section("events.md", "Payloads"), "Payload")


@contextmanager
def recipe(fleet, directory, *command):
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", (DOCS / "recipes.md").read_text(), re.DOTALL):
        (directory / name).write_text(code)
    environment = {"HOME": str(directory), "III_URL": fleet.engine.url, "OTEL_ENABLED": "false"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *command], cwd=directory, env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def printed(process):
    output, _ = process.communicate(timeout=scaled(60))
    assert process.returncode == 0
    return output.splitlines()


def test_the_long_turn_recipe_outlasts_its_relay(fleet, tmp_path):
    with recipe(fleet, tmp_path, "long_turn.py", script({"hold": "go", "text": "ported"})) as process:
        relay = fleet.add_relay(wait=False, agents="claude", lease_seconds=scaled(1.5))
        fleet.add_handler("a", agents="claude")
        eventually(lambda: fleet.model.held("go"))
        relay.kill()
        fleet.model.release("go")
        relay.start()
        assert printed(process) == ["ported"]
    assert len(fleet.model.requests) == 1


def test_the_batch_recipe_gives_a_patch_for_each_repository(pooled, repos, tmp_path):
    api, web = (repos.create(name, {"name": name}) for name in ("api", "web"))
    prompt = script({"shell": "cp name SECURITY.md"})
    with recipe(pooled, tmp_path, "batch.py", prompt, api, f"{repos.address}/missing", web) as process:
        first, missing, *_, last = printed(process)
    assert (first, last) == (f"{api}: 1.patch", f"{web}: 3.patch")
    assert "/missing: workspace_failed: " in missing
    for repo, patch in ((api, "1.patch"), (web, "3.patch")):
        git(repo, "apply", tmp_path / patch)
        assert Path(repo, "SECURITY.md").read_text() == Path(repo).name
