"""CI takes no figures, but the deployment that `make bench` measures has to keep working."""

import asyncio

from bench import waiting
from bench.rig import rig
from tests.harness.waiting import scaled


async def test_the_no_op_handler_runs_a_workspaces_setup_and_parks_turns():
    async with rig() as ours:
        ours.add_noop_handler("handler", hold_seconds=0)
        await ours.ready()
        async with asyncio.timeout(scaled(20)):
            await ours.turn("session", '{"sleep": 0.01}', workspace={"setup": "touch made"})
            diff = await ours.call("claude::workspace::diff", session_id="session")
            await waiting.park(ours, 3)
            runs = await waiting.allow_all(ours)
    assert [file["path"] for file in diff["files"]] == ["made"]
    assert runs == {0: 1, 1: 1, 2: 1}
