"""What Codex's driver makes of a refusal by the model's API, and of the turns after it."""

import base64
import socket

import pytest

from tests.harness.media import PNG
from tests.integration.codex_rig import move_to_another_home
from tests.integration.codex_rig import rig as rig  # the fixture
from turnpike_core.errors import ModelNotPriced
from turnpike_dev.model import script
from turnpike_functions.agents.codex import refusals

IMAGE = f"data:image/png;base64,{PNG}"
BAD_IMAGE = "The image data you provided does not represent a valid image."
PRICE = {"input": 1e4, "output": 1e5}


def holding(words):
    return lambda request: words in request.text


async def test_each_refusal_has_its_code(rig, model):
    for status, error, code in [
        (403, {}, "auth_failed"),
        (429, {"type": "usage_limit_reached"}, "rate_limited"),
        (429, {"type": "insufficient_quota", "code": "insufficient_quota"}, "quota_exceeded"),
        (429, {"type": "usage_not_included"}, "quota_exceeded"),
        (404, {"code": "model_not_found"}, "model_not_found"),
        (400, {"code": "context_length_exceeded"}, "context_too_long"),
        (400, {}, "request_refused"),
        (400, {"code": "invalid_prompt"}, "request_refused"),
        (400, {"code": "cyber_policy"}, "request_refused"),
        (413, {}, "request_refused"),
        (500, {}, "model_unavailable"),
        (503, {"code": "server_is_overloaded"}, "model_unavailable"),
    ]:
        model.reset()
        model.refuse(holding("hi"), status, **error)
        assert (await rig.turn("hi")).outcome.error_code == code, (status, error)


async def test_an_api_that_cannot_be_reached_ends_the_turn(rig):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config = {"model_providers.scripted.base_url": f"http://127.0.0.1:{closed.getsockname()[1]}/v1"}
        assert (await rig.turn("hi", codex_config=config)).outcome.error_code == "model_unavailable"


VIEW = script({"shell": "echo KEPT-$((1+1))"}, {"tool": "view_image", "input": {"path": "a.png"}})


@pytest.mark.parametrize(
    ("prompt", "fields", "refused", "status", "error", "kept"),
    [
        pytest.param("KEPT", {"images": [IMAGE]}, '"input_image"', 400, {"message": BAD_IMAGE}, "KEPT", id="image"),
        pytest.param(VIEW, {}, '"input_image"', 400, {"message": BAD_IMAGE}, "KEPT-2", id="viewed image"),
        pytest.param("hi", {"images": [IMAGE]}, '"input_image"', 413, {}, "PLUM", id="no reason given"),
        pytest.param("BAD", {}, "BAD", 400, {"code": "invalid_prompt"}, "PLUM", id="prompt"),
        pytest.param("hi", {"context": "BAD"}, "BAD", 400, {}, "PLUM", id="instructions"),
        pytest.param(
            script({"shell": "echo BAD-$((1+1))"}),
            *({}, "BAD-2", 400, {"code": "context_length_exceeded"}, "echo BAD"),
            id="a tool's result",
        ),
        pytest.param(
            script({"tool": "tool_search", "input": {"query": "spawn"}}),
            *({}, "fork_context", 400, {"param": "input[9].tools[0]"}, "tool_search_call"),
            id="a tool that was found",
        ),
        pytest.param(
            script({"tool": "not a name"}),
            *({}, '"name":"not a name"', 400, {"param": "input[9].name"}, "not_a_name"),
            id="the model's own call",
        ),
    ],
)
async def test_refused_input_does_not_spoil_the_next_turn(
    rig, model, monkeypatch, prompt, fields, refused, status, error, kept
):
    (rig.cwd / "a.png").write_bytes(base64.b64decode(PNG))
    model.refuse(holding(refused), status, **error)
    thread = (await rig.turn("PLUM")).thread
    outcome = (await rig.turn(prompt, thread, **fields)).outcome
    assert outcome.error_code in ("request_refused", "context_too_long")
    assert [warning.code for warning in outcome.warnings] == ["input_withdrawn"]
    monkeypatch.setattr(refusals, "leave_out_refused_input", lambda path: False)  # as on a released handler
    outcome = (await rig.turn("and now?", thread)).outcome
    assert (outcome.is_error, outcome.warnings) == (False, [])
    assert all(words in model.requests[-1].text for words in ("PLUM", "reply 1", kept))


async def test_a_thread_that_was_spoiled_long_ago_recovers_and_keeps_accepted_images(rig, model, monkeypatch):
    thread = (await rig.turn("PLUM", images=[IMAGE])).thread
    model.refuse(lambda request: request.text.count('"input_image"') > 1, 400, message=BAD_IMAGE)
    with monkeypatch.context() as as_released:
        as_released.setattr(refusals, "leave_out_refused_input", lambda path: False)
        assert (await rig.turn("look", thread, images=[IMAGE])).outcome.is_error
        assert (await rig.turn("plain", thread)).outcome.is_error
    move_to_another_home(rig, thread)
    outcome = (await rig.turn(script({"error": 500}), thread)).outcome
    assert (outcome.error_code, outcome.warnings[0].code) == ("model_unavailable", "input_withdrawn")
    assert (await rig.turn("again", thread)).outcome.result == "reply 2"
    assert model.requests[-1].text.count('"input_image"') == 1


@pytest.mark.parametrize(
    ("refused", "message"),
    [('"input_image"', "This model takes no image input."), ("PONDER", "The encrypted content could not be verified.")],
)
async def test_what_another_model_or_account_accepted_is_left_out_once_it_is_refused(rig, model, refused, message):
    thought = script({"thinking": "PONDER", "text": "PLUM"}).replace("PONDER", "\\u0050ONDER")
    thread = (await rig.turn(thought, images=[IMAGE])).thread
    model.refuse(holding(refused), 400, message=message)
    assert (await rig.turn("QUINCE", thread)).outcome.error_code == "request_refused"
    assert not (await rig.turn("again", thread)).outcome.is_error
    assert "QUINCE" in model.requests[-1].text
    assert {item["type"] for item in model.requests[-1]["input"]} <= {"message", "reasoning"}


@pytest.mark.parametrize(("status", "error"), [(400, {"param": "tools", "message": "No image tool here."}), (429, {})])
async def test_input_that_was_not_at_fault_stays(rig, model, status, error):
    model.refuse(holding("PLUM"), status, **error)
    thread = (await rig.turn("PLUM", images=[IMAGE])).thread
    model.reset()
    await rig.turn("again", thread)
    assert all(words in model.requests[-1].text for words in ("PLUM", '"input_image"'))


async def test_a_refusal_straight_after_a_compaction_leaves_the_earlier_prompts(rig, model):
    thread = (await rig.turn("PLUM")).thread
    model.refuse(holding("BAD"), 400, code="invalid_prompt")
    assert (await rig.turn("BAD", thread, codex_config={"model_auto_compact_token_limit": 50})).outcome.is_error
    assert b'"type":"compacted"' in rig.rollout(thread).read_bytes()
    assert not (await rig.turn("again", thread)).outcome.is_error
    assert "PLUM" in model.requests[-1].text


@pytest.mark.parametrize(("status", "when"), [(401, "first turn"), (403, "later turn"), (401, "after a command")])
async def test_a_turn_whose_key_was_refused_is_carried_on_elsewhere(rig, model, status, when):
    thread = (await rig.turn("before")).thread if when == "later turn" else None
    prompt = "PLUM " + script({"shell": "echo RAN-$((1+1)) | tee -a ran"}, {"text": "done"})
    model.refuse(holding("RAN-2" if when == "after a command" else "PLUM"), status)
    refused = await rig.turn(prompt, thread, images=[IMAGE])
    assert refused.outcome.error_code == "auth_failed"
    assert refused.process.prompt_mark in rig.rollout(refused.thread).read_bytes()

    model.reset()
    move_to_another_home(rig, refused.thread)
    carried = await rig.turn(prompt, refused.thread, images=[IMAGE], continuing=True)
    assert (carried.outcome.result, (rig.cwd / "ran").read_text()) == ("done", "RAN-2\n")
    seen = model.requests[-1].text
    assert (seen.count("PLUM"), seen.count('"input_image"'), seen.count("<turn_aborted>")) == (1, 1, 0)


async def test_under_a_cap_a_model_without_a_price_is_refused_wherever_it_is_named(rig, model):
    async def refusal(**fields):
        with pytest.raises(ModelNotPriced) as raised:
            await rig.turn("hi", live={"codex_prices": {"priced": PRICE}}, max_session_cost_usd=5, **fields)
        return str(raised.value)

    assert '"of-the-session"' in await refusal(model="of-the-session", codex_config={"model": "priced"})
    assert '"of-the-request"' in await refusal(codex_config={"model": "of-the-request"})
    assert '"gpt-5.5"' in await refusal()
    (rig.cwd / ".codex").mkdir()
    (rig.cwd / ".codex/config.toml").write_text('model = "of-the-project"')
    assert '"of-the-project"' in await refusal()
    assert model.requests == []


async def test_under_a_cap_codexs_own_default_model_needs_a_price_too(rig, model):
    config = rig.driver.home / "config.toml"
    config.write_text(config.read_text().replace('model = "gpt-5.5"', ""))
    assert not (await rig.turn("hi", live={"codex_prices": {"other": PRICE}})).outcome.is_error
    default = model.requests[0]["model"]
    with pytest.raises(ModelNotPriced, match=default):
        await rig.turn("hi", live={"codex_prices": {"other": PRICE}, "max_session_cost_usd": 5})
    turn = await rig.turn("hi", live={"codex_prices": {default: PRICE}, "max_session_cost_usd": 5})
    assert (turn.outcome.cost_usd, turn.outcome.warnings) == (pytest.approx(2), [])
