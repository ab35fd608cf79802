"""All that the pinned Codex keeps, seen by watching its home and its databases while each of its tools runs.

A new version with another tool, file or table fails here, until someone has decided whether that must travel.
"""

import base64
import os
import re
import sqlite3
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

import pytest

from tests.harness.agents import files_holding
from tests.harness.media import PNG
from tests.harness.waiting import until
from tests.integration.codex_rig import MCP_SERVER, move_to_another_home
from tests.integration.codex_rig import rig as rig  # the fixture
from turnpike_core.values import jsonio
from turnpike_dev.model import script
from turnpike_functions.agents.codex.state import CARRIED_TABLES

NOT_RUN = {"web_search"}  # The provider runs it, so it leaves nothing but an item in the rollout.
OF_THE_HOME = (
    *("config.toml", "installation_id", ".sandbox_migration", "skills/.system/*", "tmp/arg0*"),
    *("thread-writer-locks/.coordination.lock", "memories_v2*"),
)
OF_THE_PROCESS = ("turnpike-*.config.toml", "shell_snapshots/*", "thread-writer-locks/*", "thread_rows/*.tmp")
MADE_FROM_ROLLOUTS = {"threads", "thread_turns", "thread_items", "thread_history_projection_state"}
BOOKKEEPING = {
    *("_sqlx_migrations", "sqlite_sequence", "backfill_state", "thread_sections", "thread_read_receipts"),
    *("consolidation_progress", "jobs"),
}
PATCH = "*** Begin Patch\n*** Add File: patched\n+PLUM\n*** End Patch"
QUESTIONS = [{"id": "a", "header": "a", "question": "PLUM?", "options": [{"label": "a", "description": "a"}]}]


def call(name, /, **arguments):
    namespace, _, tool = name.rpartition(".")
    return {"tool": tool, "namespace": namespace or None, "input": arguments}


def results(rig, thread):
    """What each tool last answered."""
    items = [jsonio.loads(line)["payload"] for line in rig.rollout(thread).read_bytes().splitlines()]
    names = {item["call_id"]: item.get("name") for item in items if item.get("type", "").endswith("_call")}
    return {names[item["call_id"]]: str(item["output"]) for item in items if "call_id" in item and "output" in item}


class Watcher:
    def __init__(self, rig, model):
        self.rig, self.model = rig, model
        self.files, self.tables, self.called = set(), set(), set()
        self.home = Path(os.environ["HOME"])
        self.seeded = set(self.home.rglob("*")) - set(rig.driver.home.rglob("*"))  # The other agents' settings.
        model.refuse(self.look, 500)

    def look(self, request=None):
        """The model asks this at each request, that is after each tool, and is never told to refuse."""
        for folder, folders, names in os.walk(self.home):
            if Path(folder) == self.home:
                folders.remove("tmp")  # The scratch directories are here.
            paths = {Path(folder, name) for name in names} - self.seeded
            self.files |= {os.path.relpath(path, self.rig.driver.home) for path in paths}
        return False

    async def turn(self, steps, thread=None, **fields):
        async with self.rig.started(script(*steps), thread, **fields) as turn:
            turn.outcome = (await turn.run()).outcome
            self.look()
            for path in turn.scratch.rglob("*.sqlite"):
                with closing(sqlite3.connect(path)) as database:
                    tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
                    self.tables |= {name for (name,) in tables if database.execute(f"SELECT 1 FROM {name}").fetchone()}
        assert not turn.outcome.is_error, turn.outcome.result
        self.called |= {step["tool"] for step in steps}
        self.called |= {name for step in steps for name in re.findall(r"tools\.(\w+)", step["input"].get("text", ""))}
        return turn.process.native_id

    def offered(self):
        lists = [item.get("tools", []) for request in self.model.requests for item in (request, *request["input"])]
        tools = [inner for some in lists for tool in some for inner in tool.get("tools", [tool])]
        in_scripts = {name for tool in tools for name in re.findall(r"^### `(\w+)`", tool.get("description", ""), re.M)}
        return {tool.get("name", tool["type"]) for tool in tools} | in_scripts

    def check(self, thread):
        assert self.offered() - self.called - NOT_RUN == set()
        assert self.tables - MADE_FROM_ROLLOUTS - BOOKKEEPING - set(CARRIED_TABLES) == set()
        known = (*OF_THE_HOME, *OF_THE_PROCESS, *self.rig.driver.transcript_files(thread))
        assert {name for name in self.files if not any(fnmatch(name, pattern) for pattern in known)} == set()

        self.rig.driver.forget(thread)
        self.files.clear()
        self.look()
        assert {name for name in self.files if not any(fnmatch(name, pattern) for pattern in OF_THE_HOME)} == set()
        assert files_holding(self.home, b"PLUM") == []


def serve_images(model):
    class Exchange(model._server.RequestHandlerClass):
        def do_POST(self):
            if not self.path.endswith("/images/generations"):
                return super().do_POST()
            self.rfile.read(int(self.headers["content-length"]))
            return self._reply(200, {"created": 1, "data": [{"b64_json": PNG}]})

    model._server.RequestHandlerClass = Exchange


async def test_all_that_the_plain_tools_keep_travels_and_is_forgotten(rig, model):
    watcher = Watcher(rig, model)
    serve_images(model)
    (rig.cwd / "a.png").write_bytes(base64.b64decode(PNG))
    config = {
        "tools.update_plan.enabled": True,
        "mcp_servers.pinger": MCP_SERVER | {"required": True},
        # Codex offers to make images only to a provider that has this header.
        "model_providers.scripted.http_headers": {"x-openai-actor-authorization": "dummy"},
    }
    steps = [
        call("tool_search", query="agent spawn wait close resume send ping", limit=50),
        call("exec_command", cmd="echo PLUM", login=False),
        call("write_stdin", session_id=1),
        call("apply_patch", text=PATCH),
        call("view_image", path="a.png"),
        call("image_gen.imagegen", prompt="PLUM"),
        call("update_plan", plan=[{"step": "PLUM", "status": "pending"}]),
        call("request_user_input", questions=QUESTIONS),
        call("mcp__pinger.ping"),
        call("list_mcp_resources"),
        call("list_mcp_resource_templates"),
        call("read_mcp_resource", server="pinger", uri="a:b"),
        call("create_goal", objective="PLUM's goal"),
        call("multi_agent_v1.spawn_agent", message="PLUM's helper"),
    ]
    thread = await watcher.turn(steps, codex_config=config)
    assert not any("unsupported" in result for result in results(rig, thread).values())
    helper = jsonio.loads(results(rig, thread)["spawn_agent"])["agent_id"]

    move_to_another_home(rig, thread)
    [image] = rig.driver.home.glob("generated_images/*/*")
    assert image.read_bytes() == base64.b64decode(PNG)
    steps = [
        call("get_goal"),
        call("update_goal", status="complete"),
        call("multi_agent_v1.resume_agent", id=helper),
        call("multi_agent_v1.send_input", target=helper, message="more"),
        call("multi_agent_v1.wait_agent", targets=[helper]),
        call("multi_agent_v1.close_agent", target=helper),
    ]
    await watcher.turn(steps, thread, codex_config=config)
    assert "PLUM's goal" in results(rig, thread)["get_goal"]
    assert "reply" in results(rig, thread)["wait_agent"]

    await watcher.turn([], thread, codex_config={"model_auto_compact_token_limit": 50})
    assert b'"type":"compacted"' in rig.rollout(thread).read_bytes()
    watcher.check(thread)


async def test_all_that_the_default_models_tools_keep_travels_and_is_forgotten(rig, model):
    config = rig.driver.home / "config.toml"
    config.write_text(config.read_text().replace('model = "gpt-5.5"', ""))
    (rig.cwd / "a.png").write_bytes(base64.b64decode(PNG))
    watcher = Watcher(rig, model)
    program = f"""
        const cat = await tools.exec_command({{cmd: "head -1", login: false, tty: true, yield_time_ms: 250}});
        await tools.write_stdin({{session_id: cat.session_id, chars: "PLUM\\n"}});
        await tools.apply_patch({jsonio.dumps(PATCH).decode()});
        image(await tools.view_image({{path: "a.png"}}));
        await tools.create_goal({{objective: "PLUM"}});
        await tools.update_goal({{status: "complete"}});
        await Promise.allSettled([
            tools.list_mcp_resources({{}}), tools.list_mcp_resource_templates({{}}), tools.clock__curr_time({{}}),
            tools.read_mcp_resource({{server: "a", uri: "a:b"}}),
        ]);
        store("fruit", "PLUM");"""
    steps = [
        call("exec", text=program),
        call("wait", cell_id="1"),
        call("clock.sleep", duration_ms=1),
        call("request_user_input", questions=QUESTIONS),
        call("request_user_input_async", questions=[{"title": "PLUM?"}]),
        call("collaboration.spawn_agent", task_name="helper", message="PLUM", fork_turns="none"),
        call("collaboration.wait_agent", timeout_ms=1000),
    ]
    thread = await watcher.turn(steps, codex_config={"features.multi_agent_v2.min_wait_timeout_ms": 0})
    assert "Script completed" in results(rig, thread)["exec"]

    move_to_another_home(rig, thread)
    steps = [
        call("exec", text="text(await tools.get_goal({}))"),
        call("collaboration.send_message", target="helper", message="PLUM again"),
        call("collaboration.followup_task", target="helper", message="more"),
        call("collaboration.list_agents"),
        call("collaboration.interrupt_agent", target="helper"),
    ]
    await watcher.turn(steps, thread)
    assert "PLUM" in results(rig, thread)["exec"]
    assert "/root/helper" in results(rig, thread)["list_agents"]
    watcher.check(thread)


async def test_memories_stay_in_the_home_and_the_caller_is_told(rig):
    note = call("memories.add_ad_hoc_note", filename="2030-01-01T00-00-00-fruit.md", note="QUINCE")
    steps = script(note, call("memories.list"), call("memories.search", queries=["a"]), call("memories.read", path="a"))
    turn = await rig.turn(steps, codex_config={"features.memories": True, "memories.dedicated_tools": True})
    assert [warning.code for warning in turn.outcome.warnings if "memories" in warning.message] == ["settings_ignored"]
    rig.driver.forget(turn.thread)
    kept = [path.relative_to(rig.driver.home).parts[0] for path in files_holding(rig.driver.home, b"QUINCE")]
    assert set(kept) == {"memories_v2"}


async def test_a_goal_is_saved_while_its_turn_runs_and_waits_for_the_next_prompt(rig, model):
    async with rig.started(script(call("create_goal", objective="PLUM"), {"hold": "for ever"})) as turn:
        running = turn.run()
        await until(lambda: len(rig.driver.transcript_files(turn.process.native_id or "")) == 2)
        running.cancel()
    model.reset()
    assert not (await rig.turn("QUINCE", turn.process.native_id)).outcome.is_error
    assert "QUINCE" in model.requests[0].text
    assert 'source=\\"goal\\"' not in model.requests[0].text


@pytest.mark.parametrize("junk", [b"\xff", b'{"thread_goals": [7, {"status": {}}]}'])
async def test_junk_in_place_of_the_saved_rows_costs_only_them(rig, junk):
    thread = (await rig.turn(script(call("create_goal", objective="a"), call("update_goal", status="complete")))).thread
    (rig.driver.home / rig.driver.transcript_files(thread)[1]).write_bytes(junk)
    outcome = (await rig.turn("hi", thread)).outcome
    assert (outcome.is_error, [warning.code for warning in outcome.warnings]) == (False, ["thread_state_lost"])


async def test_a_cli_that_once_failed_to_make_its_databases_is_asked_again(rig):
    thread = (await rig.turn(script(call("create_goal", objective="a"), call("update_goal", status="complete")))).thread
    flaky, real = rig.cwd.with_name("flaky-codex"), rig.driver.locate("")
    flaky.write_text(f'#!/bin/sh\n[ "$1" = app-server ] || ! mkdir "$0.failed" || exit 1\nexec {real} "$@"\n')
    flaky.chmod(0o755)
    rig.configure(codex_executable=str(flaky))
    assert [warning.code for warning in (await rig.turn("hi", thread)).outcome.warnings] == ["thread_state_lost"]
    assert (await rig.turn("hi", thread)).outcome.warnings == []
