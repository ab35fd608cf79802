"""The real Claude Code CLI, when a live turn gets further messages."""

import asyncio
import base64
import uuid
from dataclasses import replace

import pytest

from tests.harness.agents import Listener
from tests.harness.waiting import until
from tests.integration.claude_rig import rig as rig  # the fixture
from tests.integration.claude_rig import subagent
from tests.integration.test_claude_refusals import FILES
from turnpike_core.contract.attachments import TEXT, Attachment
from turnpike_core.contract.turns import TurnSpec
from turnpike_dev.model import script
from turnpike_functions.turn.prompts import Steer

HELD, DONE = {"shell": "echo ran >> log", "hold": "first"}, {"text": "done"}
IMAGE, PDF = Attachment.of_bytes(FILES["a.png"], "a", "image"), Attachment.of_bytes(FILES["a.pdf"], "b", "document")


def message(words, *attachments):
    return Steer(str(uuid.uuid4()), TurnSpec(prompt=words, request={}, config={}, attachments=list(attachments)))


async def steered(rig, turn, *messages):
    """Run a turn whose first answer is held until it has the messages."""
    process = await rig.start(turn)
    running = asyncio.create_task(process.run(turn))
    await until(lambda: rig.model.held("first"))
    for each in messages:
        process.steer(each)
    rig.model.release("first")
    ending = await running
    await until(lambda: ending.last_mark in rig.transcript(process))
    return process, ending


def lines_marking(rig, process, sent):
    marks = process.protocol.steer_marks(sent)
    return [line for line in rig.transcript(process).splitlines() if any(mark in line for mark in marks)]


@pytest.mark.parametrize("model_name", ["", "claude-sonnet-4-5"])
async def test_messages_are_folded_in_as_written_with_their_images_and_texts(rig, model_name):
    (rig.cwd / "private").write_text("MENTIONED")
    text = Attachment(origin="c", media_type=TEXT, data="ATTACHED")
    messages = message("/clear ASIDE @private", IMAGE, text), message(script({"text": "steered"}))
    turn = rig.resolve(script(HELD, DONE), model=model_name)
    process, ending = await steered(rig, turn, *messages, messages[0])

    asked = rig.model.requests[-1].text
    assert (ending.outcome.result, len(rig.model.requests), process.reusable) == ("steered", 2, True)
    assert [asked.count(words) for words in ("/clear ASIDE", '"type":"image"', "ATTACHED", "MENTIONED")] == [1, 1, 1, 0]
    assert [len(lines_marking(rig, process, sent)) for sent in messages] == [1, 1]


async def test_a_checkpoint_that_ends_with_a_messages_mark_brings_the_message_to_the_model(rig):
    process, _ = await steered(rig, turn := rig.resolve(script(HELD, DONE)), sent := message("ASIDE PLUM"))
    await process.end()
    (line,), transcript = lines_marking(rig, process, sent), rig.transcript(process)
    path = rig.driver.home / rig.driver.transcript_files(process.native_id)[0]
    path.write_bytes(transcript.partition(line)[0] + line + b"\n")
    await rig.run(replace(turn, native_id=process.native_id, continuing=True))
    assert rig.model.requests[-1].text.count("ASIDE PLUM") == 1


async def test_messages_during_the_last_answer_get_rounds_of_the_same_turn(rig):
    messages = message("/clear"), message(script({"text": "last"}))
    process, ending = await steered(rig, rig.resolve(script(DONE | {"hold": "first"})), *messages)
    assert (ending.outcome.result, ending.outcome.num_turns, process.reusable) == ("last", 3, True)
    assert [len(lines_marking(rig, process, sent)) for sent in messages] == [1, 1]


async def test_a_pdf_reaches_the_model_after_the_present_step(rig):
    _, ending = await steered(rig, rig.resolve(script(HELD, DONE)), message("ASIDE read this", PDF))
    assert (ending.outcome.result, ending.unfinished, len(rig.model.requests)) == ("done", False, 2)
    assert base64.b64encode(FILES["a.pdf"]).decode() in rig.model.requests[-1].text


async def test_a_message_starts_no_round_after_max_turns(rig):
    turn = rig.resolve(script({"shell": "true"}, HELD, DONE), request={"max_turns": 2})
    process, ending = await steered(rig, turn, sent := message("ASIDE too late"))
    assert (ending.outcome.stop_reason, len(rig.model.requests)) == ("error_max_turns", 2)
    assert lines_marking(rig, process, sent) == []


async def test_a_message_does_not_wait_for_a_background_subagent(rig):
    turn = rig.resolve(script(subagent({"hold": "sub", "text": "x"}, background=True), {"text": "waiting"}))
    process, heard = await rig.start(turn), Listener()
    running = asyncio.create_task(process.run(turn, heard))
    await until(lambda: any(line["type"] == "result" for line in heard.lines))
    process.steer(message(script({"text": "at once"}, {"text": "after the report"})))
    await until(lambda: any(line.get("result") == "at once" for line in heard.lines))
    rig.model.release("sub")
    assert (await running).outcome.result == "after the report"
