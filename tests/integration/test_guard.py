import asyncio
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import claude_agent_sdk
import psutil
import pytest

from tests.harness.faults import answers_of, descendants
from tests.harness.litter import AWKWARD_TREE
from tests.harness.waiting import until
from tests.integration.codex_rig import MCP_SERVER
from turnpike_core.errors import TurnpikeError
from turnpike_core.values import jsonio
from turnpike_dev.environment import agent_environment
from turnpike_dev.model import ScriptedModel, script
from turnpike_functions.guard import Guard, table

PATH = {"PATH": "/usr/bin:/bin"}
# An agent with a command that has no tag, a daemon that has no parent, and a helper that has neither.
AGENT = """
env -i setsid sleep 61 & echo $!
(setsid sleep 62 & echo $!)
(env -i sleep 63 & echo $!)
echo $$
exec sleep 64
"""
HANDLER = """
import asyncio, sys
from turnpike_functions.guard import Guard

async def main():
    async with Guard.start() as guard:
        watch = guard.new_tree()
        env = {"PATH": "/usr/bin:/bin"} | watch.environment()
        agent = await asyncio.create_subprocess_exec("sh", "-c", sys.argv[1], env=env, start_new_session=True)
        watch.adopt(agent.pid)
        print(guard._process.pid, flush=True)
        await asyncio.sleep(60)

asyncio.run(main())
"""
# A child that inherits the environment, its daemon, and a git with an environment of its own, as a snapshot's has.
HANDLER_WITH_UNWATCHED_CHILDREN = """
import asyncio, pathlib, sys
from turnpike_core.snapshots.git import run_git
from turnpike_functions.guard import Guard

async def main():
    async with Guard.start(remove=pathlib.Path(sys.argv[1])) as guard:
        guard.cover_children()
        child = await asyncio.create_subprocess_exec("sh", "-c", "(setsid sleep 61 & echo $!); echo $$; exec sleep 62")
        alias = "alias.wait=!echo $PPID; exec sleep 63"
        await run_git("-c", alias, "wait", cwd=pathlib.Path("/"), env={"PATH": "/usr/bin:/bin"}, stdout=sys.stdout)

asyncio.run(main())
"""


@pytest.fixture
async def guard():
    async with Guard.start() as guard:
        yield guard


def states(processes):
    def state(process):
        try:
            status = process.status()
        except psutil.NoSuchProcess:
            return "gone"
        return {psutil.STATUS_ZOMBIE: "gone", psutil.STATUS_STOPPED: "paused"}.get(status, "running")

    return set(map(state, processes))


async def read_processes(stream, count):
    return [psutil.Process(int(await stream.readline())) for _ in range(count)]


@asynccontextmanager
async def watched(tree, *command, env=PATH, cwd=None):
    process = await asyncio.create_subprocess_exec(
        *command,
        env=env | tree.environment(),
        cwd=cwd,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    tree.adopt(process.pid)
    try:
        yield process
    finally:
        await tree.end()
        await process.communicate()


@asynccontextmanager
async def agent(tree):
    async with watched(tree, "sh", "-c", AGENT) as process:
        members = await read_processes(process.stdout, 4)
        await until(lambda: all(member.cmdline()[:1] == ["sleep"] for member in members))
        yield members


async def kill_handler(program, argument, children):
    """Kill a handler once its children run, and see them gone."""
    handler = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, argument, env=PATH, stdout=asyncio.subprocess.PIPE
    )
    try:
        processes = await read_processes(handler.stdout, children)
        assert states(processes) == {"running"}
    finally:
        handler.kill()
    await until(lambda: states(processes) == {"gone"}, timeout=2)
    await handler.communicate()


async def test_killing_a_handler_ends_its_agents_commands_and_daemons():
    await kill_handler(HANDLER, AGENT, children=5)


async def test_a_killed_handler_leaves_no_child_of_any_kind_and_no_tree_of_temporary_files(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    await asyncio.to_thread(subprocess.run, ["sh", "-ec", AWKWARD_TREE], cwd=scratch, check=True)
    await kill_handler(HANDLER_WITH_UNWATCHED_CHILDREN, scratch, children=3)
    await until(lambda: not scratch.exists())


async def test_a_bad_order_does_not_end_the_guard(guard):
    tree = guard.new_tree()
    async with agent(tree) as members:
        guard._process.stdin.write(b'\xff not JSON\n[]\n["allow", "x", null]\n["adopt", "x", []]\n["park", {}, 1]\n')
        tree.park()
        await until(lambda: states(members) == {"paused"})
        tree.allow_until(time.monotonic() + 60)
        await until(lambda: states(members) == {"running"})


async def test_an_agent_pauses_at_its_deadline_and_resumes_on_renewal(guard):
    tree, other = guard.new_tree(), guard.new_tree()
    async with agent(tree) as members, agent(other) as neighbours:
        other.allow_until(float("inf"))
        tree.allow_until(deadline := time.monotonic() + 0.3)
        await until(lambda: states(members) == {"paused"})
        assert time.monotonic() >= deadline
        assert states(neighbours) == {"running"}
        tree.allow_until(time.monotonic() + 60)
        await until(lambda: states(members) == {"running"})


async def test_an_agent_that_starts_after_its_deadline_is_paused(guard):
    tree, witness = guard.new_tree(), guard.new_tree()
    async with agent(witness) as members:
        tree.allow_until(time.monotonic() - 1)
        witness.park()
        await until(lambda: states(members) == {"paused"})  # so the guard has seen the deadline pass
    async with watched(tree, "sleep", "60") as process:
        await until(lambda: states([psutil.Process(process.pid)]) == {"paused"})


async def test_a_parked_agent_resumes_and_a_paused_one_can_be_ended(guard):
    tree = guard.new_tree()
    async with agent(tree) as members:
        tree.park()
        await until(lambda: states(members) == {"paused"})
        tree.allow_until(time.monotonic() + 60)
        await until(lambda: states(members) == {"running"})
        tree.park()
        await tree.end()
        assert states(members) == {"gone"}


async def test_a_late_renewal_leaves_nothing_in_the_guard(guard, monkeypatch):
    from turnpike_functions.guard import members

    monkeypatch.setitem(sys.modules, "members", members)
    from turnpike_functions.guard.process import GuardedTrees

    trees, tree = GuardedTrees(), guard.new_tree()
    monkeypatch.setattr(guard, "tell", trees.obey)
    tree.environment()
    tree.allow_until(time.monotonic() + 60)
    assert trees.members
    await tree.end()
    tree.allow_until(time.monotonic() + 60)
    tree.park()
    assert not any(vars(trees).values())


async def test_commands_are_told_from_helpers_also_after_the_agent_has_exited(guard):
    tree = guard.new_tree()
    async with agent(tree) as members:
        assert await tree.commands() == ["sleep 61", "sleep 62"]
        members[-1].kill()
        await until(lambda: states(members[-1:]) == {"gone"})
        assert await tree.commands() == ["sleep 61", "sleep 62"]
    assert states(members) == {"gone"}


async def test_claudes_commands_are_told_from_its_mcp_servers(guard, tmp_path):
    claude, tree = Path(claude_agent_sdk.__file__).with_name("_bundled") / "claude", guard.new_tree()
    prompt = script({"shell": "nohup sleep 20 >/dev/null 2>&1 &"}, {"hold": "end", "text": "waiting"})
    servers = jsonio.dumps({"mcpServers": {"pinger": MCP_SERVER}}).decode()
    command = (claude, "-p", prompt, "--allowedTools=Bash", "--permission-mode=default", f"--mcp-config={servers}")

    async def only_sleep_runs():
        return await tree.commands() == ["sleep 20"]

    with ScriptedModel() as model:
        async with watched(tree, *command, env=agent_environment(tmp_path, model.url), cwd=tmp_path) as process:
            await until(lambda: model.held("end"))
            await until(only_sleep_runs)
            assert MCP_SERVER["args"] in [
                words[1:] for words in answers_of(descendants(process.pid), "cmdline").values()
            ]
            model.release("end")
            await process.wait()
            await until(only_sleep_runs)


if sys.platform == "linux":

    def test_the_portable_process_table_agrees_with_the_fast_one(monkeypatch):
        monkeypatch.setattr(table, "psutil", psutil, raising=False)
        pid = psutil.Process().pid
        assert table._from_psutil(pid)._replace(started=0) == table._from_proc(pid)._replace(started=0)

    async def test_the_kernel_picks_an_agent_before_its_handler(guard):
        async with watched(guard.new_tree(), "sleep", "60") as process:
            assert Path(f"/proc/{process.pid}/oom_score_adj").read_text() == "1000\n"


async def test_a_handler_learns_that_its_guard_died(guard):
    guard._process.kill()
    with pytest.raises(TurnpikeError, match="guard process exited"):
        await guard.died()
