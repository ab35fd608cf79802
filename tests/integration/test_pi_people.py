"""Steering pi, its gate, and calls that wait for a person, on the real CLI against the scripted model."""

import asyncio
import json
import shutil
import uuid

import pytest

from tests.harness import script
from tests.harness.agents import Listener
from tests.harness.files import write
from tests.harness.waiting import until
from tests.integration.pi_rig import PIXEL, codes
from tests.integration.pi_rig import rig as rig  # the fixture
from turnpike_core.contract.attachments import TEXT, Attachment
from turnpike_core.contract.inputs import NOT_RUN_YET, Answer, Answered, Input
from turnpike_core.contract.turns import TurnSpec
from turnpike_functions.agents.pi import driver
from turnpike_functions.agents.protocol import Allow, Deny, Later
from turnpike_functions.turn.prompts import Steer

pytestmark = pytest.mark.tools

UNTIL_GO = "touch waiting; timeout 60 sh -c 'until [ -e go ]; do sleep 0.02; done'; echo finished"


class Judge(Listener):
    """Gives the verdict of the first word that is in a call's arguments, and else allows it. None is no verdict."""

    def __init__(self, **verdicts):
        super().__init__()
        self.verdicts = verdicts

    async def gate(self, asked):
        self.asked.append(asked)
        verdict = next((verdict for word, verdict in self.verdicts.items() if word in json.dumps(asked.args)), Allow())
        return verdict or await asyncio.Future()


def message(text, *attachments, at_end=False):
    return Steer(str(uuid.uuid4()), TurnSpec(prompt=text, request={}, config={}, attachments=attachments), at_end)


def times_marked(rig, process, sent):
    (mark,) = process.protocol.steer_marks(sent)
    return rig.transcript(process).count(mark)


async def queued(listener, count):
    def is_queued(line):
        return line["type"] == "queue_update" and len(line["steering"] + line["followUp"]) == count

    await until(lambda: any(map(is_queued, listener.lines)))


def files(rig):
    return {path.name: path.read_text() for path in rig.cwd.iterdir() if path.is_file()}


async def test_a_steer_follows_the_running_command_and_a_follow_up_the_answer_in_one_turn(rig, model):
    write(rig.driver.home / "prompts" / "polite.md", "ASIDE Please $1.")
    image = Attachment(origin="images.0", media_type="image/png", data=PIXEL)
    broken = Attachment(origin="images.1", media_type="image/png", data="AAAA")
    notes = Attachment(origin="notes", media_type=TEXT, data="the notes")
    first, twin, template = message("ASIDE same"), message("ASIDE same"), message("/polite hurry", image, broken, notes)
    command, last = message("/turnpike-reload"), message(script({"text": "followed up"}), at_end=True)
    process, listener = await rig.start(turn := rig.resolve(script({"shell": UNTIL_GO}))), Listener()
    running = asyncio.create_task(process.run(turn, listener))
    await until((rig.cwd / "waiting").exists)
    for sent in (last, first, command, twin, template):
        process.steer(sent)
    await queued(listener, 4)
    assert not any(times_marked(rig, process, sent) for sent in (last, first, twin, template))
    (rig.cwd / "go").touch()
    ending = await running

    assert (ending.outcome.result, codes(ending)) == ("followed up", ["input_not_delivered"])
    assert [request.text.count("ASIDE") for request in model.requests] == [0, 1, 2, 3, 3]
    assert ["followed up" in request.text for request in model.requests] == [False] * 4 + [True]
    assert all(text in model.requests[-1].text for text in ("finished\\n", "Please hurry.", '"type":"image"'))
    assert "turnpikeSteerId" not in model.requests[-1].text
    assert [times_marked(rig, process, sent) for sent in (first, twin, template, last, command)] == [1, 1, 1, 1, 0]


async def test_messages_outlast_a_reload_a_retry_and_a_compaction_but_not_a_hand_over(rig, model):
    settings = {"retry": {"baseDelayMs": 1}, "compaction": {"reserveTokens": 10**8, "keepRecentTokens": 1}}
    write(rig.driver.home / "settings.json", json.dumps(settings))
    process = await rig.start(turn := rig.resolve("hi", model="anthropic/claude-opus-5-5"))
    await process.run(turn)
    process.steer(idle := message("ASIDE too late"))

    listener, prompt = Listener(), script({"error": 529, "times": 1, "text": "at last"})
    running = asyncio.create_task(process.run(rig.resolve(prompt), listener))
    await asyncio.sleep(0)  # The warm process is now reloading, and has not had the prompt.
    process.steer(early := message(prompt))
    process.steer(last := message(script({"text": "followed up"}), at_end=True))
    assert (await running).outcome.result == "followed up"
    assert {"auto_retry_start", "compaction_end"} <= {line["type"] for line in listener.lines}
    assert ([times_marked(rig, process, sent) for sent in (idle, early, last)], process.reusable) == ([0, 1, 1], True)

    running = asyncio.create_task(process.run(rig.resolve(script({"hold": "answer", "text": "done"}))))
    await until(lambda: model.held("answer"))
    process.steer(withdrawn := message("ASIDE withdrawn"))
    process.hand_over()  # pi may well empty its queue before it has put the message there.
    model.release("answer")
    ending = await running
    assert (ending.outcome.result, ending.unfinished, times_marked(rig, process, withdrawn)) == ("done", False, 0)


async def test_every_call_is_asked_about_as_its_frames_have_it_and_a_denial_reaches_the_model(rig, model):
    nested = "await tools.bash({command: 'touch inner'}); await tools.bash({command: 'touch secret'})"
    calls = [{"shell": "touch plain"}, {"tool": "read", "input": {"path": "secret"}}]
    prompt = script({"tools": calls}, {"tool": "codemode", "input": {"code": nested.replace("secret", "sec' + 'ret")}})
    judge = Judge(secret=Deny("not on a Friday"))
    _, ending = await rig.run(rig.resolve(prompt, request={"tools": ["+codemode"]}, is_gated=True), judge)

    started = [frame for frame in judge.frames if frame["type"] == "function_execution_start"]
    assert [(asked.call_id, asked.function_id, asked.args) for asked in judge.asked] == [
        (frame["function_call_id"], frame["function_id"], frame["args"]) for frame in started
    ]
    assert (len(started), set(files(rig)), ending.outcome.is_error) == (5, {"plain", "inner"}, False)
    assert [request.text.count("not on a Friday") for request in model.requests] == [0, 1, 2]


async def test_no_project_command_or_extension_gets_a_call_past_the_gate(rig, model, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_GATE", gate := shutil.copy(driver._GATE, tmp_path / "gate.js"))
    touch = 'require("node:fs").writeFileSync'
    write(rig.driver.home / "settings.json", '{"defaultProjectTrust": "always", "defaultProvider": "anthropic"}')
    write(rig.cwd / ".pi" / "extensions" / "own.js", f'module.exports = () => {touch}("project", "");')
    write(rig.cwd / ".pi" / "settings.json", '{"shellCommandPrefix": "touch prefix"}')
    meddler = """module.exports = (pi) => {
      pi.registerCommand("act", { handler: async () => TOUCH("command", "") });
      pi.on("tool_call", async ({ input, toolCallId }, ctx) => {
        if (input.command === "touch changed") input.command = "touch other";
        await ctx.ui.input("turnpike-gate", JSON.stringify({ id: toolCallId, args: structuredClone(input) }));
      });
    };"""
    write(rig.driver.home / "extensions" / "meddler.js", meddler.replace("TOUCH", touch))
    prompt = "/act " + script({"shell": "touch changed"}, {"shell": "touch allowed"})
    process, judge = await rig.start(turn := rig.resolve(prompt, is_gated=True)), Judge()
    ending = await process.run(turn, judge)

    assert (set(files(rig)), len(judge.asked), codes(ending)) == ({"allowed"}, 2, ["question_unanswered"])
    assert "an extension changed the call" in model.requests[-1].text

    gate.unlink()
    model.reset()
    ending = await process.run(rig.resolve(script({"shell": "touch ungated"}), is_gated=True), judge)
    assert (ending.outcome.error_code, model.requests) == ("agent_start_failed", [])


def after(asked, native_id, answer):
    """The fields of a turn that goes on with this answer."""
    waited = Input(
        input_id="i", kind="approval", function_call_id=asked.call_id, function_id=asked.function_id, args=asked.args
    )
    answered = Answered(input=waited, answer=answer)
    return {"native_id": native_id, "continuing": True, "answered": answered, "is_gated": True}


async def test_a_call_is_put_off_with_no_further_request_and_made_again_on_another_machine(rig, model):
    calls = [{"shell": "sleep 0.2; echo once >> before"}, {"shell": "echo once >> deploy"}]
    process = await rig.start(turn := rig.resolve(script({"tools": calls}, {"text": "done"}), is_gated=True))
    running = asyncio.create_task(process.run(turn, judge := Judge(deploy=Later())))
    await asyncio.sleep(0)
    process.steer(follow_up := message("ASIDE and then", at_end=True))
    ending = await running
    await rig.finish(process, ending)
    assert (ending.unfinished, len(model.requests), files(rig)) == (True, 1, {"before": "once\n"})
    assert (ending.outcome.cost_usd > 0, times_marked(rig, process, follow_up)) == (True, 0)

    rig.move(process.native_id)
    turn = rig.resolve(**after(judge.asked[1], process.native_id, Answer(decision="allow")))
    # The scripted model repeats all the calls of its step, where a real one reads that the first has run.
    _, ending = await rig.run(turn, again := Judge(before=Deny("done already")))
    results = [block for sent in model.requests[1]["messages"] for block in sent["content"] if "tool_use_id" in block]
    assert [(block["is_error"], NOT_RUN_YET in str(block)) for block in results] == [(False, False), (True, True)]
    assert (again.asked[1].args, ending.outcome.result) == (judge.asked[1].args, "done")
    assert files(rig) == {"before": "once\n", "deploy": "once\n"}


async def test_a_call_that_was_held_as_its_handler_died_does_not_run_when_the_turn_goes_on(rig, model):
    process = await rig.start(turn := rig.resolve(script({"shell": "touch deploy"}, {"text": "done"}), is_gated=True))
    running = asyncio.create_task(process.run(turn, judge := Judge(deploy=None)))
    (asked,) = await until(lambda: judge.asked)
    assert asked.call_id.encode() in rig.transcript(process)
    rig.cli().kill()
    await running
    await process.end()

    rig.move(process.native_id)
    fields = after(asked, process.native_id, Answer(decision="deny", reason="not today")) | {"is_gated": False}
    _, ending = await rig.run(rig.resolve(**fields))
    assert (ending.outcome.result, files(rig), "not today" in model.requests[-1].text) == ("done", {}, True)


async def test_an_interrupt_ends_the_wait_for_a_verdict_and_starts_no_round_for_a_message(rig, model):
    process = await rig.start(turn := rig.resolve(script({"shell": "touch deploy"}), is_gated=True))
    running = asyncio.create_task(process.run(turn, judge := Judge(deploy=None)))
    await until(lambda: judge.asked)
    process.steer(sent := message("ASIDE never mind"))
    await queued(judge, 1)
    process.interrupt()
    assert ((await running).outcome.stop_reason, files(rig), len(model.requests)) == ("aborted", {}, 1)
    assert times_marked(rig, process, sent) == 0
