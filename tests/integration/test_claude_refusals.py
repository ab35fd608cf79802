"""The real Claude Code CLI, when the model's API refuses a request."""

import base64
import json
from dataclasses import replace

import pytest

from tests.integration.claude_rig import rig as rig  # the fixture
from tests.integration.claude_rig import tool
from turnpike_dev.model import ScriptedModel, anthropic, script
from turnpike_functions.agents.claude.home import Home

MODEL = "claude-sonnet-4-5"  # with none named, the CLI tries others before it gives up
FILES = {
    "a.pdf": b"%PDF-1.4\n1 0 obj<</Type/Catalog>>endobj\n%%EOF\n",
    "a.png": base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
    ),
    "a.txt": b"POISON",
}


def holds_poison(request):
    return any(word in request.text for word in ('"type":"image"', '"type":"document"', "POISON"))


def read(rig, name):
    (rig.cwd / name).write_bytes(FILES[name])
    return tool("Read", file_path=str(rig.cwd / name))


def codes(ending):
    return [warning.code for warning in ending.outcome.warnings]


async def test_each_refusal_has_its_code(rig):
    refusals = [
        (400, "Unexpected value", "request_refused"),
        (400, "Output blocked by content filtering policy", "request_refused"),
        (413, "Request exceeds the maximum size", "request_refused"),
        (400, "prompt is too long: 300000 tokens > 200000 maximum", "context_too_long"),
        (400, "Your credit balance is too low to access the Anthropic API.", "quota_exceeded"),
        (400, "You have reached your specified API usage limits.", "quota_exceeded"),
        (402, "Payment required", "quota_exceeded"),
        (400, "This organization has been disabled.", "auth_failed"),
        (403, "Forbidden", "auth_failed"),
        (404, "model: claude-sonnet-4-5", "model_not_found"),
        (429, "You have hit your usage limit", "rate_limited"),
        (500, "Internal error", "model_unavailable"),
        (529, "Overloaded", "model_unavailable"),
    ]
    process, found = await rig.start(resolved := rig.resolve(model=MODEL)), []
    for status, message, _ in refusals:
        rig.model.reset()
        rig.model.refuse(bool, status, message=message)
        outcome = (await process.run(resolved)).outcome
        assert (outcome.stop_reason, outcome.is_error) == ("error", True)
        found.append((status, message, outcome.error_code))
    assert found == refusals


@pytest.mark.parametrize(
    ("stop_reason", "code"),
    [
        ("refusal", "request_refused"),
        ("model_context_window_exceeded", "context_too_long"),
        ("max_tokens", "output_too_large"),
    ],
)
async def test_an_answer_that_the_model_would_not_finish_has_a_code(rig, stop_reason, code, monkeypatch):
    answer = anthropic.answer
    monkeypatch.setattr(anthropic, "answer", lambda *args: answer(*args) | {"stop_reason": stop_reason})
    _, ending = await rig.run(rig.resolve(model=MODEL))
    assert (ending.outcome.error_code, codes(ending)) == (code, [])


async def test_an_api_that_cannot_be_reached_has_a_code(rig):
    with ScriptedModel() as gone:
        request = {"options": {"env": {"ANTHROPIC_BASE_URL": gone.url}}}
    assert (await rig.run(rig.resolve(request=request)))[1].outcome.error_code == "model_unavailable"


@pytest.mark.parametrize("what", ["a.png", "a.txt", "prompt", "mention", "too long"])
async def test_refused_input_does_not_spoil_the_next_turn(rig, what):
    (rig.cwd / "a.png").write_bytes(FILES["a.png"])
    prompts = {"prompt": "POISON", "mention": "Look at @a.png", "too long": "POISON " * 20_000}
    prompt = prompts.get(what) or script({"shell": "echo $((6 * 7))OUT"}, read(rig, what))
    message = "prompt is too long: 300000 tokens > 200000 maximum" if what == "too long" else "Unheard of"
    rig.model.refuse(holds_poison, 400, message=message)
    first, _ = await rig.run(rig.resolve(script({"text": "PLUM"}), model=MODEL))
    resolved = rig.resolve(prompt, model=MODEL, native_id=first.native_id)
    _, refused = await rig.run(resolved)
    assert (refused.outcome.is_error, codes(refused)) == (True, ["input_withdrawn"])
    rig.move(first.native_id)

    _, ending = await rig.run(rig.resolve("Go on", model=MODEL, native_id=first.native_id))

    # With no warning, the stored transcript needed no mending, so a handler of any release can resume it.
    assert (ending.outcome.is_error, codes(ending)) == (False, [])
    asked = rig.model.requests[-1].text
    assert "PLUM" in asked or (what == "too long" and "continued from a previous conversation" in asked)
    assert ("42OUT" in asked) == (what in FILES)
    assert "Primary working directory" in asked


async def test_a_session_that_a_release_left_spoilt_is_mended_as_it_resumes(rig, monkeypatch):
    rig.model.refuse(holds_poison, 400)
    with monkeypatch.context() as release:
        release.setattr(Home, "mend", lambda *args: False)
        first, _ = await rig.run(rig.resolve("PLUM " + script(read(rig, "a.pdf")), model=MODEL))
        resolved = rig.resolve("Go on", model=MODEL, native_id=first.native_id)
        assert (await rig.run(resolved))[1].outcome.error_code == "request_refused"
    size = len(rig.transcript(first))
    process = await rig.start(resolved)
    assert len(rig.transcript(first)) >= size  # or the mirror would look for this turn's marks beyond them
    ending = await process.run(resolved)
    assert (ending.outcome.is_error, codes(ending)) == (False, ["input_withdrawn"])
    assert "PLUM" in rig.model.requests[-1].text


async def test_an_earlier_image_that_is_refused_later_does_not_spoil_the_session(rig):
    first, _ = await rig.run(rig.resolve("PLUM " + script(read(rig, "a.png")), model=MODEL))
    rig.model.refuse(holds_poison, 400, message="This deployment takes no media")
    resolved = rig.resolve("Go on", model=MODEL, native_id=first.native_id)
    assert (await rig.run(resolved))[1].outcome.error_code == "request_refused"
    assert not (await rig.run(resolved))[1].outcome.is_error
    assert "PLUM" in rig.model.requests[-1].text


@pytest.mark.parametrize(
    ("message", "prompt_stays"),
    [
        ("Unexpected value(s) `x` for the `anthropic-beta` header. Please consult our documentation.", True),
        ("Unheard of. Consult our documentation immediately.", False),
    ],
)
async def test_input_that_was_not_at_fault_stays(rig, message, prompt_stays):
    process = await rig.start(resolved := rig.resolve(script(read(rig, "a.png")), model=MODEL))
    await process.run(resolved)
    rig.model.refuse(bool, 400, message=message)
    refused = await process.run(rig.resolve("QUINCE", model=MODEL))
    assert (refused.outcome.error_code, codes(refused) == []) == ("request_refused", prompt_stays)
    await process.end()
    rig.model.reset()
    await rig.run(rig.resolve("Go on", model=MODEL, native_id=process.native_id))
    asked = rig.model.requests[-1].text
    assert ("QUINCE" in asked, '"type":"image"' in asked) == (prompt_stays, True)


async def test_a_document_that_the_cli_takes_out_by_itself_is_a_warning(rig):
    rig.model.refuse(holds_poison, 400, message="messages.2.content.0.pdf: The PDF specified was not valid.")
    _, ending = await rig.run(rig.resolve(script(read(rig, "a.pdf")), model=MODEL))
    assert (ending.outcome.is_error, codes(ending)) == (False, ["input_withdrawn"])


@pytest.mark.parametrize(("status", "moment"), [(401, "first turn"), (403, "later turn"), (401, "after a tool")])
async def test_a_turn_whose_login_was_refused_is_carried_on_elsewhere(rig, status, moment):
    native_id = (await rig.run(rig.resolve("PLUM")))[0].native_id if moment == "later turn" else None
    resolved = rig.resolve("ONCE " + script({"shell": "echo ran >> log"}, {"text": "done"}), native_id=native_id)
    rig.model.refuse(lambda request: moment != "after a tool" or "tool_result" in request.text, status, message="NOPE")
    for _ in range(2):  # the second machine's login is no better
        process, ending = await rig.run(resolved)
        assert ending.outcome.error_code == "auth_failed"
        assert process.prompt_mark in rig.transcript(process)
        rig.move(process.native_id)
        resolved = replace(resolved, native_id=process.native_id, continuing=True)
    wanted = rig.model.requests[0]["model"]
    rig.model.reset()

    _, ending = await rig.run(resolved)

    assert (ending.outcome.result, codes(ending), (rig.cwd / "log").read_text()) == ("done", [], "ran\n")
    asked = rig.model.requests[-1]
    said = json.dumps(asked["messages"])
    assert (said.count("ONCE"), "NOPE" in said, "API Error" in said, asked["model"]) == (1, False, False, wanted)
    assert ("PLUM" in said) == (moment == "later turn")
