"""A turn through Codex's app-server is the turn that `exec` would have run, and can also be steered."""

import base64
import os
import re
import uuid

import pytest

from tests.harness.agents import files_holding
from tests.harness.media import PNG
from tests.harness.waiting import until
from tests.integration.codex_rig import MCP_SERVER, patch, subagent, use_only_exec, use_wrapper
from tests.integration.codex_rig import rig as rig  # the fixture
from turnpike_core.contract.attachments import Attachment
from turnpike_core.errors import AgentStartFailed
from turnpike_core.values import jsonio
from turnpike_dev.model import script
from turnpike_functions.agents.codex import probes
from turnpike_functions.turn.prompts import Steer

IMAGE = f"data:image/png;base64,{PNG}"
# Ids differ from run to run, and so does how far a subagent has got when it is first reported.
RANDOM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|fc_\w+|pending_init|running")


def comparable(lines):
    return [RANDOM.sub("ID", jsonio.dumps(line).decode()) for line in lines]


def plan(status):
    return {"tool": "update_plan", "input": {"plan": [{"step": "work", "status": status}]}}


async def test_the_raw_feed_has_the_lines_of_exec_and_exec_resumes_the_thread(rig, model):
    steps = script(
        {"thinking": "hm", "text": "first", "shell": "rm -f new; echo a | tee old; exit 3"},
        plan("pending"),
        patch("*** Add File: new", "+a", "*** Update File: old", "@@", "-a", "+b"),
        {"tool": "ping", "namespace": "mcp__pinger", "input": {"a": 1}},
        subagent({"hold": "for ever"}),
        plan("completed"),
        {"shell": "sleep 20", "input": {"yield_time_ms": 250}},
        {"tool": "web_search", "input": {"type": "search", "query": "turnpikes"}, "text": "done"},
    )
    config = {"tools.update_plan.enabled": True, "mcp_servers.pinger": MCP_SERVER | {"required": True}, "modle": "a"}
    served = await rig.turn(steps, codex_config=config)
    failed = await rig.turn(script({"error": 500}))

    use_only_exec(rig)
    executed = await rig.turn(steps, codex_config=config)
    for line in (*served.lines[1:3], *executed.lines[1:3]):  # These also say by which way the settings came.
        assert "`modle`" in line["item"].pop("message")
    assert comparable(served.lines) == comparable(executed.lines)
    assert served.outcome == executed.outcome
    assert comparable(failed.lines) == comparable((await rig.turn(script({"error": 500}))).lines)

    assert not (await rig.turn("again", served.thread)).outcome.is_error
    assert "turnpikes" in model.requests[-1].text


async def test_a_request_means_to_the_server_what_it_means_to_exec(rig, model):
    async def settings_of_two_turns():
        config.write_text(original)
        thread = (await rig.turn("hi", reasoning_effort="high", sandbox_mode="read-only")).thread
        config.write_text(original.replace("gpt-5.5", "gpt-6-sol"))
        await rig.turn("again", thread, **request)
        entries = map(jsonio.loads, rig.rollout(thread).read_bytes().splitlines())
        contexts = [entry["payload"] for entry in entries if entry["type"] == "turn_context"]
        for context in contexts:
            del context["permission_profile"]  # It names the process's own temporary directory.
        return comparable(contexts), model.requests[-1].path, model.requests[-1]["text"]

    config, extra, root = rig.driver.home / "config.toml", rig.root / "extra", rig.driver.home / "root"
    original = config.read_text()
    extra.mkdir()
    root.mkdir()
    other = {"name": "other", "base_url": f"{model.url}/v1", "env_key": "OPENAI_API_KEY"}
    settings = {"sandbox_workspace_write.writable_roots": ["root"], "model_providers.other": other}
    request = {
        "codex_config": settings | {"model_provider": "other"},
        "additional_directories": [str(extra)],
        "approval_policy": "on-request",
        "output_schema": {"type": "object"},
    }
    served = await settings_of_two_turns()
    use_only_exec(rig)
    assert served == await settings_of_two_turns()


async def test_the_homes_file_need_be_valid_only_with_the_turns_settings(rig, model):
    config = rig.driver.home / "config.toml"
    config.write_text('approval_policy = "untrusted"\n' + config.read_text().replace('"scripted"', '"other"', 1))
    other = {"name": "other", "base_url": f"{model.url}/v1", "env_key": "OPENAI_API_KEY"}
    assert (await rig.turn("hi", codex_config={"model_providers.other": other})).outcome.result == "reply 1"


async def test_no_setting_runs_a_hook_that_is_not_trusted(rig):
    hooks = {"UserPromptSubmit": [{"hooks": [{"type": "command", "command": "touch ran"}]}]}
    [warning] = (await rig.turn("hi", codex_config={"hooks": hooks, "bypass_hook_trust": True})).outcome.warnings
    assert (warning.code, list(rig.cwd.iterdir())) == ("settings_ignored", [])


@pytest.mark.parametrize("source", ["CODEX_API_KEY", "OPENAI_API_KEY", "a wrapper"])
async def test_a_key_in_the_environment_logs_in_and_is_not_stored(rig, model, source):
    config = rig.driver.home / "config.toml"
    config.write_text(config.read_text().replace('env_key = "OPENAI_API_KEY"', "requires_openai_auth = true"))
    del os.environ["OPENAI_API_KEY"]
    if source == "a wrapper":
        use_wrapper(rig, f". {rig.root}/key")
        (rig.root / "key").write_text("export CODEX_API_KEY=dummy-QUINCE")
    else:
        os.environ[source] = "dummy-QUINCE"
    assert not (await rig.turn("hi")).outcome.is_error
    assert model.requests[-1].headers["authorization"] == "Bearer dummy-QUINCE"
    assert files_holding(rig.driver.home, b"QUINCE") == []


async def test_a_directory_outside_git_is_refused_on_request(rig, model):
    outcome = (await rig.turn("hi", skip_git_repo_check=False)).outcome
    assert (outcome.error_code, "skip_git_repo_check" in outcome.result) == ("agent_start_failed", True)
    assert model.requests == []


@pytest.mark.parametrize(
    "wrapper",
    [
        pytest.param("""echo '{"id":0,"result":{"userAgent":"turnpike/0.99.0"}}'; exit""", id="older"),
        pytest.param("cat >/dev/null", id="holds its input back"),
    ],
)
async def test_a_cli_without_a_usable_server_runs_turns_but_no_gated_one(rig, model, monkeypatch, wrapper):
    monkeypatch.setattr(probes, "_ANSWER_SECONDS", 0.5)
    use_wrapper(rig, f'if [ "$1" = app-server ]; then {wrapper}; fi')
    with pytest.raises(AgentStartFailed, match="may not run a gated turn"):
        await rig.run(rig.resolve(is_gated=True))
    _, ending = await rig.run(rig.resolve(request={"approval_policy": "on-request"}, waits_for_input=True))
    [warning] = ending.outcome.warnings
    assert (ending.outcome.result, "nobody could be asked" in warning.message) == ("reply 1", True)


async def test_what_a_wrapper_adds_for_exec_is_kept_or_the_turn_is_refused(rig, model):
    use_wrapper(rig, 'set -- --model=gpt-5.4 "$@"')
    with pytest.raises(AgentStartFailed, match="seems to add to `codex exec` alone"):
        await rig.run(rig.resolve(is_gated=True))
    _, ending = await rig.run(rig.resolve(request={"approval_policy": "on-request"}, waits_for_input=True))
    assert model.requests[-1]["model"] == "gpt-5.4"
    assert any("nobody could be asked" in warning.message for warning in ending.outcome.warnings)


async def test_a_wrapper_is_steered_with_images_and_each_mark_comes_in_the_line_of_its_message(rig, model):
    def message(prompt, images=(), attachments=()):
        spec = rig.resolve(prompt, request={"images": images}).spec
        return Steer(str(uuid.uuid4()), spec.model_copy(update={"attachments": list(attachments)}))

    use_wrapper(rig, "")
    (rig.cwd / "a.png").write_bytes(base64.b64decode(PNG))
    attached = [
        Attachment(origin="image", media_type="image/png", data=PNG),
        Attachment(origin="note", media_type="text/plain", data="NOTE"),
    ]
    messages = [message("ASIDE PLUM", [IMAGE, "a.png"], attached), message("ASIDE PLUM", ["absent.png"])]
    steps = script({"shell": "touch began; until [ -e go ]; do sleep 0.02; done; echo WHOLE-$((1+1))"}, {"text": "ok"})
    async with rig.started(steps) as turn:
        running = turn.run()
        await until((rig.cwd / "began").exists)
        for steer in messages:
            turn.process.steer(steer)
        await until(lambda: not turn.process.protocol._rpc._awaited)
        (rig.cwd / "go").touch()
        outcome = (await running).outcome
    seen = model.requests[-1].text
    assert (outcome.result, [seen.count(words) for words in ("PLUM", '"input_image"', "NOTE", "WHOLE-2")]) == (
        "ok",
        [2, 3, 1, 1],
    )
    assert [warning.code for warning in outcome.warnings] == ["input_not_delivered"]
    lines = rig.transcript(turn.process).splitlines()
    for steer in messages:
        [mark] = turn.process.protocol.steer_marks(steer)
        first = next(line for line in lines if mark in line)
        assert (jsonio.loads(first)["type"], b"PLUM" in first) == ("response_item", True)
