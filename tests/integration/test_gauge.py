"""What counts towards a turn's memory and processes, and which processes are ended for it."""

import asyncio
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from tests.harness.waiting import until
from tests.integration.test_guard import guard, read_processes, states, watched  # noqa: F401 (a fixture)
from turnpike_core.values.units import MiB
from turnpike_functions.agents.claude.sdk import BUNDLED_CLI
from turnpike_functions.guard import table
from turnpike_functions.guard.pace import Pace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells shared memory apart")

# This holds 40 MiB and a mapped file, and shares them with as many children as it is told to have.
HOLD = """
import mmap, os, sys, time
held, file = b"x" * (40 << 20), open(sys.argv[2], "rb")
(mapped := mmap.mmap(file.fileno(), 40 << 20, prot=mmap.PROT_READ))[::4096]
if all(os.fork() for _ in range(int(sys.argv[1]))):
    print(os.getpid(), flush=True)
time.sleep(60)
"""
# A helper, a small command, and a command with an orphan and with a child in a session of its own.
AGENT = """
sleep 61 & echo $!
setsid sleep 62 & echo $!
setsid sh -c '(sleep 63 & echo $!); echo $$; setsid "$@" & wait' sh "$@" &
wait
"""


@pytest.fixture
def hold():
    """The file is a large one from the disk. One in a temporary directory may lie on a tmpfs, which is memory."""
    return lambda children=0: (sys.executable, "-IS", "-c", HOLD, str(children), BUNDLED_CLI)


@pytest.fixture
async def tree(guard):  # noqa: F811
    return guard.new_tree()


@asynccontextmanager
async def agent_running(tree, *command):
    """The processes that are no part of the command, and those that are."""
    async with watched(tree, "sh", "-c", AGENT, "sh", *command) as process:
        processes = await read_processes(process.stdout, 5)
        await until(lambda: all(sleeper.name() == "sleep" for sleeper in processes[:3]))
        yield [processes[0].parent(), *processes[:2]], processes[2:]


async def test_the_whole_of_the_largest_command_is_ended_and_nothing_else(tree, hold):
    async with agent_running(tree, *hold()) as (others, command):
        gauge = tree.gauge(30 * MiB, None)
        overstep = gauge.look()
        assert (overstep.resource, overstep.is_own) == ("memory", False)
        assert overstep.largest.startswith(f"{sys.executable} -IS")
        gauge.end(overstep)
        assert (states(others), states(command), gauge.look()) == ({"running"}, {"gone"}, None)


async def test_shared_pages_count_once_and_files_not_at_all_and_are_not_measured_at_every_look(tree, hold, monkeypatch):
    async with agent_running(tree, *hold(children=3)):
        gauge = tree.gauge(70 * MiB, None)
        monkeypatch.setattr("turnpike_functions.guard.gauge._CONFIRMING_REST", 10**9)
        assert gauge.look() is None
        assert gauge.used["memory"] > 40 * MiB
        monkeypatch.delattr(table, "proportional_bytes")
        assert gauge.look() is None


async def test_no_command_is_blamed_for_an_agent_whose_helper_is_too_large(tree, hold):
    async with watched(tree, "sh", "-c", 'setsid sleep 61 & "$@"; wait', "sh", *hold()) as process:
        await process.stdout.readline()
        assert tree.gauge(30 * MiB, None).look().is_own


async def test_processes_that_start_after_a_look_count_and_as_many_commands_end_as_it_takes(tree, tmp_path):
    later = "until [ -e go ]; do sleep 0.01; done; for n in 1 2 3 4 5 6 7 8; do setsid sleep 61 & echo $!; done; wait"
    async with watched(tree, "sh", "-c", later, cwd=tmp_path) as process:
        gauge = tree.gauge(None, 4)
        assert gauge.look() is None
        await asyncio.to_thread(Path.touch, tmp_path / "go")
        daemons = await read_processes(process.stdout, 8)
        await until(lambda: all(daemon.name() == "sleep" for daemon in daemons))
        overstep = gauge.look()
        assert (overstep.resource, overstep.used, overstep.largest) == ("processes", 9, "sleep 61")
        gauge.end(overstep)
        assert sum(states([daemon]) == {"running"} for daemon in daemons) == 3


def test_a_tree_is_measured_only_when_the_machines_total_has_moved_or_the_last_look_is_old():
    assert table.machine_bytes() > 10 * MiB
    assert table.machine_threads() >= len(table.pids())
    pace = Pace(100, total=1000, now=0)
    assert [pace.is_due(total, 1) for total in (1030, 1000, 1030, 970)] == [False, False, False, True]
    pace.looked(80, 1000, now=2)
    assert (pace.is_rising, pace.is_due(1000, 3)) == (True, True)
    pace.looked(80, 1000, now=3)
    assert [pace.is_due(1000, 4), pace.is_due(1000, 60), pace.is_due(1011, 4)] == [False, True, True]
    assert [pace.is_due(99, 60), pace.is_due(None, 4)] == [False, True]
