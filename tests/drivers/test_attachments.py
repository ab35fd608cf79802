"""Images and documents reach the model through every agent's real CLI, or the caller is told."""

from dataclasses import replace

import pytest

from tests.harness.media import DAMAGED_PNG, PDF, PNG, block, saying
from turnpike_core.contract import attachments
from turnpike_functions.turn.prompts import CARRY_ON


def with_blocks(rig, prompt, *blocks, **fields):
    attached, _ = rig.contract.attachments(rig.contract.request_model.parse({"messages": saying(prompt, *blocks)}))
    turn = rig.resolve(prompt, **fields)
    return replace(turn, spec=turn.spec.model_copy(update={"attachments": attached}))


async def test_attachments_need_no_words_and_are_not_repeated_when_a_turn_is_continued(rig):
    blocks = block("image", PNG), block("document", "QUINCE", "text", title="notes"), block("document", PDF)
    process, ending = await rig.run(turn := with_blocks(rig, "", *blocks))
    assert (ending.outcome.is_error, ending.outcome.warnings) == (False, [])
    assert process.prompt_mark in rig.transcript(process)
    continued = replace(turn, continuing=True)
    assert (continued.attachments, continued.prompt_with_texts) == ([], CARRY_ON)
    asked, takes_pdf = rig.model.requests[-1].text, attachments.PDF in rig.contract.attachment_types
    assert [asked.count(data) for data in (PNG, "QUINCE", PDF)] == [1, 1, takes_pdf]


async def test_an_image_that_the_cli_cannot_read_is_never_dropped_in_silence(rig):
    _, ending = await rig.run(with_blocks(rig, "look", block("image", PNG), block("image", DAMAGED_PNG)))
    outcome = ending.outcome
    if rig.name == "opencode":
        assert (outcome.error_code, "cannot read an image" in outcome.result) == ("request_refused", True)
    else:
        assert [warning.code for warning in outcome.warnings] == ["input_not_delivered"]
        assert PNG in rig.model.requests[-1].text


@pytest.mark.tools
@pytest.mark.parametrize("rig", ["opencode"], indirect=True)  # Claude Code's is in test_claude_refusals.py.
async def test_a_document_that_the_api_refuses_does_not_fail_the_next_turn(rig):
    rig.model.refuse(lambda request: PDF in request.text, 400, message="Bad document.")
    process, refused = await rig.run(with_blocks(rig, "read", block("document", PDF)))
    _, ending = await rig.run(rig.resolve("next", native_id=process.native_id))
    assert (refused.outcome.error_code, ending.outcome.is_error) == ("request_refused", False)
