"""What is particular to pi, on the real CLI against the scripted model."""

import asyncio
import base64
import json
import os

import pytest

from tests.harness import script
from tests.harness.tools import PI
from tests.integration.pi_rig import PIXEL, codes
from tests.integration.pi_rig import rig as rig  # the fixture
from turnpike_core.errors import ModelNotFound, ModelNotPriced, TranscriptLost
from turnpike_dev.environment import SYSTEM_PATH

pytestmark = pytest.mark.tools

REQUEST_USD = 0.0006  # pi's price for one answer of the scripted model


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return str(path)


async def test_the_fields_and_the_context_reach_the_model_and_change_no_setting(rig, model):
    (rig.driver.home / "APPEND_SYSTEM.md").write_text("The operator's own words.")
    settings = (rig.driver.home / "settings.json").read_text()
    prompt = '--help @file "quoted" $HOME\u2028next line'
    request, config = {"tools": ["read", "ls", "nope"], "thinking_level": "high"}, {"defaults": {"tools": ["bash"]}}
    turn = rig.resolve(prompt, request=request, config=config, iii_context="Use the bus.", model="anthropic/new-model")
    _, ending = await rig.run(turn)

    (asked,) = model.requests
    tools = [tool["name"] for tool in asked["tools"] if not tool.get("defer_loading")]
    assert (asked["model"], tools) == ("new-model", ["read", "ls"])
    assert asked["messages"][0]["content"][0]["text"] == prompt
    assert '"effort":"high"' in asked.text
    assert all(text in json.dumps(asked["system"]) for text in ("Use the bus.", "The operator's own words."))
    assert codes(ending) == ["agent_warning", "tool_missing"]
    assert (rig.driver.home / "settings.json").read_text() == settings


async def test_a_missing_or_foreign_session_file_is_no_fresh_start(rig):
    with pytest.raises(TranscriptLost):
        await rig.start(rig.resolve(native_id="abc"))
    (folder := rig.driver.home / "sessions" / "any").mkdir(parents=True)
    for text in ("", "junk\n", '{"type": "session", "id": "other"}\n'):
        (folder / "2026_abc.jsonl").write_text(text)
        with pytest.raises(TranscriptLost, match="new_conversation"):
            await rig.start(rig.resolve(native_id="abc"))


async def test_a_warm_process_reads_the_context_files_again_and_keeps_the_cost_cap(rig, model):
    process = await rig.start(rig.resolve())
    await process.run(rig.resolve(script({"shell": "echo Speak French. > AGENTS.md"})))
    assert "AGENTS.md" not in json.dumps(model.requests[-1]["system"])
    turn = rig.resolve(
        script(*({"shell": f"touch {name}"} for name in "abc")), native_id=process.native_id, budget_usd=0.001
    )
    models = (file := rig.driver.home / "models.json").read_text()
    file.write_text(models.replace("/v1", "/v2"))
    assert not await rig.keeps(process, turn)
    file.write_text(models)
    assert await rig.keeps(process, turn)
    model.reset()
    ending = await process.run(turn)

    assert model.requests[0].text.count("Speak French.") == 3  # the first prompt, its call, and now the file
    assert (ending.outcome.error_code, len(model.requests)) == ("max_session_cost_exceeded", 2)
    assert sorted(path.name for path in rig.cwd.iterdir()) == ["AGENTS.md", "a", "b"]
    assert ending.outcome.cost_usd == pytest.approx(2 * REQUEST_USD)


async def test_a_process_sits_out_retries_and_heeds_an_interrupt_that_comes_before_its_next_run(rig):
    (rig.driver.home / "settings.json").write_text('{"retry": {"maxRetries": 2, "baseDelayMs": 1}}')
    process = await rig.start(rig.resolve(model="anthropic/claude-opus-5-5"))
    retried = await process.run(rig.resolve(script({"error": 529, "times": 2, "text": "at last"})))
    assert retried.outcome.result == "at last"
    running = asyncio.create_task(process.run(rig.resolve(script({"hold": "never"}), native_id=process.native_id)))
    await asyncio.sleep(0)  # The warm process is now reloading, and has not had the prompt.
    process.interrupt()
    assert (await running).outcome.stop_reason == "aborted"
    assert process.prompt_mark in rig.transcript(process)


async def test_an_image_that_the_api_refuses_does_not_spoil_the_session(rig, model):
    (rig.cwd / "dot.png").write_bytes(base64.b64decode(PIXEL))
    model.refuse(lambda request: '"type":"image"' in request.text, 400, message="Could not process image")
    first, refused = await rig.run(rig.resolve(script({"tool": "read", "input": {"path": "dot.png"}})))
    assert (refused.outcome.error_code, codes(refused)) == ("request_refused", ["input_withdrawn"])

    _, ending = await rig.run(rig.resolve("Go on.", native_id=first.native_id))
    assert (ending.outcome.is_error, codes(ending)) == (False, ["input_withdrawn"])
    assert all(text in model.requests[-1].text for text in ("SCRIPT", "taken out of the conversation"))


async def test_a_model_that_cannot_run_here_is_an_error_and_not_the_default(rig, model):
    with pytest.raises(ModelNotFound, match="no/such"):
        await rig.start(rig.resolve(model="no/such"))
    _, ending = await rig.run(rig.resolve(model="google/gemini-2.5-pro"))
    assert (ending.outcome.error_code, "no login" in ending.outcome.result) == ("model_not_found", True)
    assert not model.requests


async def test_no_login_for_the_configured_model_is_the_handlers_fault_and_not_the_callers(rig):
    name = "google/gemini-2.5-pro"
    _, ending = await rig.run(rig.resolve(model=name, config={"defaults": {"model": name}}))
    assert ending.outcome.error_code == "auth_failed"


async def test_the_configured_directory_has_the_login_models_and_extensions_but_no_session(rig, model, tmp_path):
    del os.environ["ANTHROPIC_API_KEY"], os.environ["OPENAI_API_KEY"]
    assert "pi has no login" in await rig.problem()
    config = {"defaults": {"agent_dir": str(own := tmp_path / "own")}}
    assert "is not a directory" in await rig.problem(**config)

    (own / "extensions").mkdir(parents=True)
    provider = {"baseUrl": model.url, "apiKey": "own-key", "api": "anthropic-messages", "models": [{"id": "free"}]}
    (own / "models.json").write_text(json.dumps({"providers": {"local": provider}}))
    (own / "extensions" / "careful.js").write_text("""module.exports = (pi) => {
      pi.on("tool_call", async (_, ctx) => ({ block: !(await ctx.ui.confirm("Run it?", "")) }));
      pi.registerCommand("noop", { handler: async () => {} });
      pi.registerCommand("ask", { handler: async (text) => pi.sendUserMessage(text) });
      pi.on("input", () => new Promise((resolve) => setTimeout(resolve, 150)));
    };""")
    assert await rig.problem(**config) is None
    with pytest.raises(ModelNotPriced, match="local/free"):
        await rig.start(rig.resolve(config=config, budget_usd=1))

    process = await rig.start(turn := rig.resolve(script({"shell": "touch ran"}), config=config))
    assert codes(await process.run(turn)) == ["question_unanswered"]
    assert (model.requests[0].headers["x-api-key"], (rig.cwd / "ran").exists()) == ("own-key", False)
    assert (bool(rig.transcript(process)), list(own.rglob("*.jsonl"))) == (True, [])
    assert (await process.run(rig.resolve("/noop", config=config))).outcome.stop_reason == "end"
    assert (await process.run(rig.resolve("/ask " + script({"text": "late"}), config=config))).outcome.result == "late"


async def test_a_missing_cli_an_old_node_and_an_old_pi_are_each_named(rig, tmp_path):
    os.environ["PATH"] = str(tmp_path / "empty")
    assert "no pi CLI on PATH; with Node.js 22.19 or later, run `npm install" in await rig.problem()

    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "pi").symlink_to(PI)
    rig.configure(pi_executable=str(tmp_path / "bin" / "pi"))
    assert "needs Node.js 22.19 or later, and there is none" in await rig.problem()
    node = program(tmp_path / "old" / "node", "#!/bin/sh\necho v22.9.0\n")
    os.environ["PATH"] = os.pathsep.join((str(tmp_path / "old"), *SYSTEM_PATH))
    assert f'needs Node.js 22.19 or later, and "{node}" is 22.9.0' in await rig.problem()
    (tmp_path / "bin" / "node").symlink_to(PI.with_name("node"))
    assert await rig.problem() is None

    rig.configure(pi_executable=program(tmp_path / "old" / "pi", "#!/bin/sh\necho 0.74.2\n"))
    assert "pi 0.74.2 is older than 1.10.0" in await rig.problem()


async def test_a_cli_that_does_not_say_its_version_is_a_problem(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("turnpike_functions.agents.driver._VERSION_SECONDS", 0.1)
    rig.configure(pi_executable=program(tmp_path / "mute", "#!/bin/sh\nsleep 60\n"))
    assert "still running after 0.1 s" in await rig.problem()
