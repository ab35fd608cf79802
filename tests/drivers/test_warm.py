"""A process that is kept for its session's next turn does what a new one would."""

import json
import re

import pytest

from tests.harness.agents import Listener
from tests.harness.waiting import until
from turnpike_dev.model import script

KEPT_WARM = ["claude", "codex", pytest.param("pi", marks=pytest.mark.tools)]
NEW_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@pytest.mark.parametrize("rig", KEPT_WARM, indirect=True)
async def test_a_warm_turn_asks_the_model_the_same_and_reports_the_same_as_a_resumed_one(rig):
    async def follow_up(process):
        ending = await process.run(turn, heard := Listener())
        await rig.finish(process, ending)
        assert process.prompt_mark in rig.transcript(process)[len(before) :]
        asked = json.loads(NEW_ID.sub("ID", rig.model.requests[-1].text))
        asked.pop("client_metadata", None)  # Codex tells its API how the thread was opened, and when.
        return asked, ending.outcome, process.meter.reading(), [frame["type"] for frame in heard.frames]

    process = await rig.start(turn := rig.resolve(script({"shell": "echo PLUM"}, {"text": "done"}), iii_context="BUS"))
    ending = await process.run(turn)
    await until(lambda: ending.last_mark in rig.transcript(process))
    before, stored = rig.transcript(process), rig.driver.home / rig.driver.transcript_files(process.native_id)[0]
    turn = rig.resolve("PEAR", iii_context="BUS", native_id=process.native_id, usage=ending.outcome.usage)

    assert await rig.keeps(process, turn)
    warm = await follow_up(process)
    assert "PLUM" in rig.model.requests[-1].text
    stored.write_bytes(before)
    cold = await follow_up(await rig.start(turn))
    assert warm == cold
