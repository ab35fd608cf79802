"""CI takes no figures, but the deployment that `make bench` measures has to keep working."""

import asyncio

from bench.rig import rig
from tests.harness.waiting import scaled


async def test_the_no_op_handler_runs_a_turn_and_its_workspaces_setup():
    async with rig() as ours:
        ours.add_noop_handler("handler")
        await ours.ready()
        async with asyncio.timeout(scaled(20)):
            await ours.turn("session", '{"sleep": 0.01}', workspace={"setup": "touch made"})
            diff = await ours.call("claude::workspace::diff", session_id="session")
    assert [file["path"] for file in diff["files"]] == ["made"]
