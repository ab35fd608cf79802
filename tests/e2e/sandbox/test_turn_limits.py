"""A turn's memory and processes, with a real CLI in a sandbox. `tests/integration/test_meter.py` has the rules."""

import sys

import pytest

from tests.harness import eventually, sandbox, script
from tests.harness.fleet import Fleet
from tests.harness.sessions import ENDED, MAY_RUN_COMMANDS, Session, ending, failed

pytestmark = pytest.mark.tools

LIMITS = {"max_turn_memory_bytes": "400MiB", "max_turn_processes": 256}
HOLD = f"{sys.executable} -ISc 'import time; held = b\"x\" * (400 << 20); time.sleep(60)'"
THREADS = (
    f"{sys.executable} -ISc 'import _thread, time\n"
    "for _ in range(300): _thread.start_new_thread(time.sleep, (60,))\ntime.sleep(60)'"
)


def test_the_command_that_oversteps_is_killed_and_its_turn_and_its_neighbour_go_on():
    with sandbox.open_directory() as directory, Fleet(directory) as fleet:
        fleet.add_relay(wait=False)
        handler = fleet.add_handler("a", isolation="sandbox", agents="claude", **LIMITS)
        fleet.wait_ready()
        greedy, neighbour, set_up = (Session(fleet.caller(), **MAY_RUN_COMMANDS) for _ in range(3))
        waiting = neighbour.start(workspace={"setup": "touch here; until [ -e go ]; do sleep 0.1; done; exit 7"})
        (here,) = eventually(lambda: list(handler.data_dir.glob("workspaces/*/here")))

        commands = (f"{HOLD}; touch survived", f"{THREADS}; touch survived", "ls; ulimit -u")
        check = f"test -e {here} || echo apart; {THREADS}"
        reply = greedy.run(script(*({"shell": command} for command in commands)), check=check)
        assert reply["check"] == {"exit_code": 137, "output": "apart\n"}
        assert (ending(reply), greedy.last_output()) == (ENDED, "512")
        memory, processes = (found["message"] for found in reply["warnings"] if found["code"] == "command_over_limit")
        assert all(words in memory for words in ("400 << 20", "max_turn_memory_bytes is 419430400"))
        assert all(words in processes for words in ("start_new_thread", "max_turn_processes is 256"))

        assert ending(set_up.run(workspace={"setup": THREADS})) == failed("max_turn_processes_exceeded")
        here.with_name("go").touch()
        assert "exited with status 7" in neighbour.outcome(waiting)["result"]
