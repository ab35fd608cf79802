"""No line of a CLI is lost to the timing of the handler's own loop."""

import asyncio
import time
from pathlib import Path

from tests.harness.agents import Listener
from tests.integration.claude_rig import rig as rig  # the fixture

IDLE = 'say({"type": "system", "subtype": "session_state_changed", "state": "idle"})'


async def test_what_a_cli_prints_during_a_stall_of_the_handler_comes_before_a_timer(rig, monkeypatch):
    def stall():
        (rig.cwd / "stalled").touch()
        give_up = time.monotonic() + 30
        while not (rig.cwd / "printed").exists() and time.monotonic() < give_up:
            time.sleep(0.01)
        time.sleep(0.2)  # The timer is then overdue.

    def emit(line, frames):
        if line.get("result") == "first":
            asyncio.get_running_loop().call_soon(stall)

    monkeypatch.setattr("turnpike_functions.agents.claude.protocol._IDLE_GRACE_SECONDS", 0.1)
    config = rig.fake_cli(f"""
import os, time
say({{"type": "result", "subtype": "success", "result": "first", "total_cost_usd": 1}})
while not os.path.exists("stalled"): time.sleep(0.01)
say({{"type": "system", "subtype": "init"}})
say({{"type": "result", "subtype": "success", "result": "second", "total_cost_usd": 3}})
{IDLE}
open("printed", "w")
""")
    (listener := Listener()).emit = emit
    _, ending = await rig.run(rig.resolve(config=config), listener)
    assert (ending.outcome.result, ending.outcome.cost_usd) == ("second", 3)


async def test_lines_that_follow_the_handshake_at_once_all_reach_the_turn(rig):
    config = rig.fake_cli('say({"type": "result", "subtype": "success", "result": "done"})\n' + IDLE)
    burst = r"""print(json.dumps(line) + "".join('\n{"n": %d}' % n for n in range(1500 * ("response" in line))), """
    cli = Path(config["claude_executable"])
    cli.write_text(cli.read_text().replace("print(json.dumps(line), ", burst))
    await rig.run(rig.resolve(config=config), listener := Listener())
    assert [line["n"] for line in listener.lines if "n" in line] == list(range(1500))
