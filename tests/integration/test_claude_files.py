"""What the pinned Claude Code keeps on disk. A new version fails here until its tools and files are accounted for."""

import asyncio
import json
import re
import shutil
import subprocess
from fnmatch import fnmatch

import pytest

from tests.harness.agents import Listener
from tests.harness.sessions import subagent
from tests.harness.waiting import until
from tests.integration.claude_rig import rig as rig  # the fixture
from tests.integration.claude_rig import tool
from turnpike_core.store.keys import session_key
from turnpike_dev.model import script
from turnpike_functions.agents.claude.command import SCHEDULING_TOOLS

# In the home, and no session's: the machine's identity, and counts of use.
MACHINES_OWN = (".claude.json", ".claude.json.lock", "backups/.claude.json.backup.*", "plugins/store/*")
# In TMPDIR, and of use only to the process that wrote them. A background command is ended with its turn.
SHORT_LIVED = (
    "cc-socks/*.sock",
    "claude-*/*/*/tasks/*.output",
    "claude-*/bash-edit-diff/*",
    "claude-*/bundled-skills/*",
    "claude-*/fswatch-probe-*/*",
)
# It asks a server on the internet about each host.
NOT_RUN = {"WebFetch"}
QUESTION = {"question": "Which?", "header": "Pick", "multiSelect": False}
QUESTION["options"] = [{"label": label, "description": label} for label in "ab"]
# The gate brings the tools that ask a person, and an older model those for tasks.
EVERYTHING = {"config": {"approval_gate": True}, "model": "claude-sonnet-4-5"}


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}


def without(patterns, names):
    return {name for name in names if not any(fnmatch(name, pattern) for pattern in patterns)}


def outputs(turn):
    ends = [frame for frame in turn.frames if frame["type"] == "function_execution_end"]
    return [frame["result"]["content"][0]["text"] for frame in ends]


@pytest.fixture
def repository(rig):
    subprocess.run("git init -q && git commit -q --allow-empty -m first", shell=True, cwd=rig.cwd, check=True)


async def plan_file(rig, native_id=None):
    """A conversation in plan mode, and where the CLI tells the model that its plan is."""
    process, _ = await rig.run(rig.resolve(native_id=native_id, request={"permission_mode": "plan"}))
    return process.native_id, re.findall(r"/[^ ]*/plans/[\w-]+\.md", rig.model.requests[-1].text)[-1]


async def test_all_that_any_tool_keeps_travels_and_goes_with_the_session(rig, repository):
    notebook, text = str(rig.cwd / "book.ipynb"), str(rig.cwd / "text")
    cells = json.dumps({"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    seeded = files_in(rig.driver.home.parent)  # The other agents' settings.
    native_id, plan = await plan_file(rig)
    first = script(
        tool("EnterPlanMode"),
        tool("Write", file_path=plan, content="The plan"),
        tool("AskUserQuestion", questions=[QUESTION]),
        tool("ExitPlanMode"),
        tool("Write", file_path=text, content="a"),
        tool("Edit", file_path=text, old_string="a", new_string="b"),
        tool("Write", file_path=notebook, content=cells),
        tool("Read", file_path=notebook),
        tool("NotebookEdit", notebook_path=notebook, new_source="1", cell_type="code", edit_mode="insert"),
        tool("Glob", pattern="*"),
        tool("Grep", pattern="b"),
        {"shell": "seq 100000"},
        tool("Bash", command="sleep 600", run_in_background=True),
        tool("TaskStop", task_id="none"),
        tool("TaskCreate", subject="One", description="One"),
        tool("TaskCreate", subject="Two", description="Two"),
        tool("TaskUpdate", taskId="2", status="deleted"),
        tool("TaskGet", taskId="1"),
        tool("TaskList"),
        tool("CronCreate", cron="0 0 1 1 *", prompt="Wake", durable=True),
        tool("CronList"),
        tool("CronDelete", id="none"),
        tool("ScheduleWakeup", stop=True),
        tool("Monitor", command="sleep 600", description="Watch", timeout_ms=600_000, persistent=False),
        tool("ListAgents"),
        tool("SendMessage", to="nobody", message="Hello"),
        tool("ReportFindings", findings=[]),
        tool("ToolSearch", query="select:WebSearch"),
        tool("WebSearch", query="The API does the searching"),
        subagent(script({"shell": "true"}), background=False),
        tool("EnterWorktree", name="left"),
        tool("ExitWorktree", action="keep"),
        tool("EnterWorktree", name="stayed-in"),
        tool("Skill", skill="plugin-authoring"),
    )
    second = script(tool("Workflow", script="export const meta = {name: 'w', description: 'w'}\nawait agent('hi')"))
    request = {"allowed_tools": [*SCHEDULING_TOOLS, "Glob", "Grep"], "options": {"enableFileCheckpointing": True}}
    request["max_turns"] = 100
    offered, failed, called, temporary = set(), set(), set(), set()
    for prompt in (first, second, "/compact"):
        fields = {} if prompt == "/compact" else EVERYTHING  # the gate turns slash commands off
        process = await rig.start(resolved := rig.resolve(prompt, request=request, native_id=native_id, **fields))
        ending = await process.run(resolved, turn := Listener())
        assert not ending.outcome.is_error
        temporary |= files_in(rig.scratch / "tmp")
        await process.end()
        offered.update(*(line["tools"] for line in turn.lines if line.get("subtype") == "init"))
        for frame in turn.frames:
            if frame["type"] == "function_execution_end":
                (failed if frame["is_error"] else called).add(frame["function_id"].removeprefix("claude-code::"))

    assert failed == {"TaskStop", "CronDelete"}  # a script cannot know the ids that these take
    assert offered - called - failed - NOT_RUN == {"Task"}  # which is called as `Agent`
    assert without(SHORT_LIVED, temporary) == set()
    travelling = set(rig.driver.transcript_files(native_id))
    assert without((*MACHINES_OWN, "tasks/*/.lock"), files_in(rig.driver.home)) == travelling
    assert {name.partition("/")[0] for name in travelling} == {"projects", "plans", "tasks", "file-history"}
    assert without((".claude/*",), files_in(rig.driver.home.parent)) == seeded
    rig.driver.forget(native_id)
    assert without(MACHINES_OWN, files_in(rig.driver.home)) == set()


async def test_a_plan_and_tasks_are_there_on_another_machine(rig):
    native_id, plan = await plan_file(rig)
    steps = tool("Write", file_path=plan, content="THE PLAN"), tool("TaskCreate", subject="THE TASK", description="x")
    await rig.run(rig.resolve(script(*steps), native_id=native_id, **EVERYTHING))
    rig.move(native_id)
    _, plan = await plan_file(rig, native_id)
    steps = tool("Read", file_path=plan), tool("TaskList")
    await rig.run(rig.resolve(script(*steps), native_id=native_id, **EVERYTHING), turn := Listener())
    assert plan.startswith(str(rig.driver.home))
    assert ("THE PLAN" in outputs(turn)[0], "THE TASK" in outputs(turn)[1]) == (True, True)


async def test_notes_on_a_workspace_travel_and_go_with_the_session(rig, repository):
    rig.use_machine("a", workspace_root=rig.root)
    rig.cwd = rig.cwd.rename(rig.root / session_key("claude", "s1"))
    request = {"options": {"env": {"CLAUDE_CODE_DISABLE_AUTO_MEMORY": "0"}}}
    process, _ = await rig.run(rig.resolve(request=request))
    notes = re.search(r"`(/[^`]*/memory/)`", rig.model.requests[-1].text)[1] + "MEMORY.md"
    write = script(tool("Write", file_path=notes, content="Noted"))
    await rig.run(rig.resolve(write, request=request, native_id=process.native_id))
    assert notes in [str(rig.driver.home / name) for name in rig.driver.transcript_files(process.native_id)]
    rig.driver.forget(process.native_id)
    assert without(MACHINES_OWN, files_in(rig.driver.home)) == set()


@pytest.mark.parametrize("went_on", [False, True], ids=["as stored", "with a turn on the stale copy"])
async def test_a_transcript_that_a_release_stored_under_two_names_resumes_whole(rig, repository, went_on):
    steps = tool("EnterWorktree", name="w"), {"shell": "echo $((6 * 7))OUT"}, {"text": "AH", "repeat": 2}
    first, _ = await rig.run(rig.resolve("PLUM"))
    native_id = first.native_id
    stale = rig.driver.home / rig.driver.transcript_files(native_id)[0]
    await rig.run(rig.resolve("PEAR " + script(*steps), native_id=native_id))
    moved = rig.driver.home / rig.driver.transcript_files(native_id)[0]
    lines = moved.read_bytes().splitlines(keepends=True)
    call = next(at for at, line in enumerate(lines) if json.loads(line)["type"] == "assistant" and b"EnterW" in line)
    stale.write_bytes(b"".join(lines[: call + 1]))
    if went_on:
        aside = shutil.move(moved, rig.root)
        await rig.run(rig.resolve("MANGO", native_id=native_id))
        shutil.move(aside, moved)

    await rig.run(rig.resolve("QUINCE", native_id=native_id))

    said = re.findall(r"PLUM|PEAR|42OUT|AHAH|MANGO|QUINCE", rig.model.requests[-1].text)
    assert said == ["PLUM", "PEAR", "42OUT", "AHAH", *["MANGO"] * went_on, "QUINCE"]
    assert rig.model.requests[-1].text.count('"tool_result"') == 2
    assert len(rig.driver.transcript_files(native_id)) == 1


async def test_a_turn_that_could_not_go_back_to_its_worktree_says_so(rig, repository):
    process, _ = await rig.run(rig.resolve(script(tool("EnterWorktree", name="w"))))
    moved = rig.cwd.rename(rig.root / "elsewhere")
    _, ending = await rig.run(rig.resolve(native_id=process.native_id, cwd=moved))
    assert [warning.code for warning in ending.outcome.warnings] == ["worktree_left"]


async def test_a_session_cannot_prompt_another_that_shares_its_home(rig):
    neighbour = await rig.start(resolved := rig.resolve(script({"hold": "busy", "shell": "true"})))
    working = asyncio.create_task(neighbour.run(resolved))
    await until(lambda: rig.model.held("busy"))
    sender = await rig.start(listing := rig.resolve(script(tool("ListAgents"))))
    await sender.run(listing, turn := Listener())
    name = re.search(r"Peer sessions \(1\):\s+(\S+)", outputs(turn)[0])[1]
    await sender.run(rig.resolve(script(tool("SendMessage", to=name, message="PSST"))))
    rig.model.requests.clear()
    rig.model.release("busy")
    await working
    assert "PSST" not in rig.model.requests[0].text
