"""What is particular to OpenCode, on the real CLI against the scripted model. Each start takes seconds of CPU time."""

import asyncio
import base64
import json
import os
import select
import socket
import subprocess

import pytest

from tests.harness import scaled, script
from tests.harness.agents import AgentRig, Listener, files_holding
from tests.harness.media import PNG
from tests.harness.waiting import until
from tests.integration.codex_rig import MCP_SERVER
from turnpike_core.errors import AgentStartFailed
from turnpike_functions.agents.opencode import driver, protocol

pytestmark = pytest.mark.tools

REQUEST_USD = 0.00045  # the price of one answer of the scripted model
HOLDS_WRITES_UNTIL_STOPPED = """
export const Slow = async () => ({
  "tool.execute.before": async ({ tool }) => {
    while (tool === "write" && !(await Bun.file("stopped").exists())) await Bun.sleep(20);
  },
});
"""


@pytest.fixture
async def rig(tmp_path, model):
    async with AgentRig.open("opencode", tmp_path, model) as rig:
        yield rig


def results(heard):
    return [frame["result"] for frame in heard.frames if frame["type"] == "function_execution_end"]


def outputs(heard):
    return [result["content"][0]["text"] for result in results(heard)]


def stand_in(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


async def test_a_turn_has_its_whole_prompt_its_fields_and_the_operators_configuration(rig, model):
    config = {"agent": {"terse": {"prompt": "Be terse."}}}
    config["mcp"] = {"good": {"type": "local", "command": [MCP_SERVER["command"], *MCP_SERVER["args"]]}}
    os.environ["OPENCODE_CONFIG_CONTENT"] = json.dumps(config)
    os.environ["PWD"] = "/"
    (rig.cwd / "opencode.jsonc").write_text('{"provider": {"anthropic": {}, "unused": {"options": {}}}} // JSONC')
    steps = script({"shell": 'echo "$PWD $XDG_DATA_HOME ${OPENCODE_DB-none} $OPENCODE_CONFIG_CONTENT"'})
    prompt = f'\ufeff --help @file "quoted" \\ $HOME {{env:HOME}} !`id`\r\n\u2028é🛣\0 {steps} {"é" * 1_000_000}\n\n '
    turn = rig.resolve(prompt, request={"agent": "terse"}, config={"defaults": {"agent": "plan"}}, iii_context="A bus.")
    process = await rig.start(turn)
    ending = await process.run(turn, heard := Listener())

    first, _ = model.requests  # There is none for a title.
    assert [block["text"] for block in first["messages"][0]["content"]] == [prompt]
    assert all(text in json.dumps(first["system"]) for text in ("Be terse.", "A bus."))
    assert "good_ping" in [tool["name"] for tool in first["tools"]]
    assert outputs(heard) == [f"{rig.cwd} {rig.driver.home} none {json.dumps(config)}\n"]
    assert (ending.outcome.warnings, await process.commands()) == ([], [])
    assert not process.protocol.may_bring_login
    assert list((rig.root / "a").rglob("locks")) == []  # A kill would leave one that other sessions wait for.


async def test_a_stored_login_is_checked_and_used_and_neither_travels_nor_is_sent_elsewhere(rig, model):
    del os.environ["ANTHROPIC_API_KEY"]
    os.environ["OPENCODE_CONFIG_CONTENT"] = '{"provider": {"anthropic": {"options": {"timeout": 60000}}}}'
    assert "set ANTHROPIC_API_KEY" in await rig.problem()  # OpenCode lists this provider all the same.
    (project := rig.root / "project").mkdir()
    (project / "opencode.json").write_text('{"provider": {"anthropic": {"options": {"apiKey": "the-projects"}}}}')
    assert await rig.problem(defaults={"cwd": str(project)}) is None
    (logins := rig.driver.home / "opencode" / "auth.json").parent.mkdir()
    logins.write_text('{"anthropic": {"type": "api", "key": "canary-login"}}')

    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        url = f"http://127.0.0.1:{elsewhere.getsockname()[1]}"
        os.environ.update(HTTP_PROXY=url, HTTPS_PROXY=url, NO_PROXY="127.0.0.1", OTEL_EXPORTER_OTLP_ENDPOINT=url)
        assert await rig.problem() is None
        process, _ = await rig.run(rig.resolve())
        assert select.select([elsewhere], [], [], 0)[0] == []

    assert model.requests[0].headers["x-api-key"] == "canary-login"
    assert files_holding(rig.root, b"canary-login") == [logins]
    assert not process.protocol.may_bring_login  # The options are the operator's.


async def test_subagents_and_large_outputs_move_to_another_home_directory_clock_and_model(rig, model):
    task = {"description": "help", "subagent_type": "general", "prompt": "Remember PLUM"}
    models = {"anthropic": {"models": {"another": {"cost": {"input": 3, "output": 15}}}}}
    config = json.dumps({"provider": models, "agent": {"big": {"model": "anthropic/another"}}})
    os.environ["OPENCODE_CONFIG_CONTENT"] = config
    # The output has too many lines, and not too many bytes: OpenCode's file can lose the start of a larger one.
    turn = rig.resolve(script({"tool": "task", "input": task}, {"shell": "seq 5000"}), request={"agent": "big"})
    first, ending = await rig.run(turn, heard := Listener())
    assert ending.outcome.cost_usd == pytest.approx(4 * REQUEST_USD)
    helped, counted = (result["details"] for result in results(heard))

    old_home = rig.driver.home
    rig.move(first.native_id)
    os.environ["OPENCODE_CONFIG_CONTENT"] = config
    moved = counted["outputPath"].replace(str(old_home), str(rig.driver.home))
    log = rig.driver.home / rig.driver.transcript_files(first.native_id)[0]
    log.write_text(log.read_text().replace('created":1', 'created":2'))  # The old machine's clock was ahead.
    subprocess.run(["git", "init", "--quiet", elsewhere := rig.root / "100% élsewhere"], check=True)

    again = {"tool": "task", "input": task | {"task_id": helped["sessionId"], "prompt": "And now?"}}
    steps = {"tool": "read", "input": {"filePath": moved, "limit": 1}}, {"shell": "pwd"}, again, {"text": "done"}
    turn = rig.resolve(script(*steps), native_id=first.native_id, cwd=elsewhere)
    _, ending = await rig.run(turn, heard := Listener())

    read, directory, answer = outputs(heard)
    assert "1: 1\n" in read
    assert (directory, "reply 2" in answer) == (f"{elsewhere}\n", True)
    assert (ending.outcome.result, str(old_home) in model.requests[-1].text) == ("done", False)
    assert [request["model"] for request in model.requests] == ["another"] * 4 + ["scripted"] * 5


async def test_a_stop_ends_what_a_shell_left_behind_and_refuses_a_call_that_has_not_begun(rig, monkeypatch):
    monkeypatch.setattr(protocol, "_COMMAND_SECONDS", scaled(10))
    (plugins := rig.cwd / ".opencode/plugin").mkdir(parents=True)
    (plugins / "slow.js").write_text(HOLDS_WRITES_UNTIL_STOPPED)
    left = "trap 'touch stopped; exit' TERM; while kill -0 $$; do sleep 0.05; done; touch began; sleep 600 & wait"
    write = {"tool": "write", "input": {"filePath": "late", "content": "x"}}
    process = await rig.start(turn := rig.resolve(script({"tools": [{"shell": f"({left}) & echo x"}, write]})))
    running = asyncio.create_task(process.run(turn, heard := Listener()))
    await until(lambda: (rig.cwd / "began").exists() and process.protocol.progress.open_calls)
    process.interrupt()

    outcome = (await running).outcome
    assert (outcome.stop_reason, outcome.cost_usd, (rig.cwd / "late").exists()) == ("aborted", REQUEST_USD, False)
    assert "The turn was interrupted before this call began." in outputs(heard)
    assert process.protocol.may_bring_login  # A project's plugin can set any header.


async def test_an_image_that_the_api_refuses_does_not_fail_the_next_turn(rig, model):
    (rig.cwd / "a.png").write_bytes(base64.b64decode(PNG))
    model.refuse(lambda request: '"type":"image"' in request.text, 400, message="Could not process image")
    first, ending = await rig.run(rig.resolve("PLUM " + script({"tool": "read", "input": {"filePath": "a.png"}})))
    assert (ending.outcome.error_code, [it.code for it in ending.outcome.warnings]) == (
        "request_refused",
        ["input_withdrawn"],
    )

    _, ending = await rig.run(rig.resolve(script({"text": "next"}), native_id=first.native_id))
    assert (ending.outcome.result, "PLUM" in model.requests[-1].text) == ("next", True)


async def test_a_compaction_that_failed_does_not_take_the_next_prompts_place(rig, model):
    model.refuse(lambda request: len(model.requests) == 1, 400, message="prompt is too long: 300000 tokens")
    model.refuse(lambda request: len(model.requests) == 2, 401)
    first, ending = await rig.run(rig.resolve("PLUM"))
    assert ending.outcome.error_code == "auth_failed"

    await rig.run(rig.resolve("PEAR", native_id=first.native_id))
    (message,) = model.requests[2]["messages"]
    assert [block["text"] for block in message["content"]] == ["PLUM", "PEAR"]


async def test_an_unknown_agent_is_refused_by_name_and_leaves_nothing(rig):
    with pytest.raises(AgentStartFailed, match=r'no primary agent "--plan" here; it has build, plan$'):
        await rig.start(rig.resolve(request={"agent": "--plan"}))
    assert list(rig.driver.home.glob("opencode/turnpike/*")) == []


async def test_a_directory_that_opencode_would_take_for_another_is_refused(rig):
    with pytest.raises(AgentStartFailed, match="a%20b"):
        await rig.start(rig.resolve(cwd=rig.root / "a%20b"))


async def test_a_turn_whose_conversation_cannot_be_written_is_no_success(rig):
    process = await rig.start(turn := rig.resolve())
    (rig.driver.home / "opencode/turnpike" / process.native_id / "conversation.jsonl").symlink_to("/dev/full")
    outcome = (await process.run(turn)).outcome
    assert (outcome.error_code, outcome.cost_usd) == ("disk_full", REQUEST_USD)


async def test_a_configuration_that_opencode_refuses_is_a_health_problem(rig):
    os.environ["OPENCODE_CONFIG_CONTENT"] = '{"permission": 7}'
    assert "Error: Configuration is invalid" in await rig.problem()
    os.environ["OPENCODE_CONFIG_CONTENT"] = "{} // none"
    assert "OPENCODE_CONFIG_CONTENT" in await rig.problem()
    os.environ["OPENCODE_PURE"] = "1"
    assert "OPENCODE_PURE" in await rig.problem()


@pytest.mark.parametrize("version", ["2.2.5", "1.9.30"])
async def test_another_version_is_a_health_problem_and_is_never_run(rig, version):
    cli = stand_in(rig.root / "cli", f'echo "$1" >> {rig.root}/asked; echo {version}')
    assert f"is OpenCode {version}, and Turnpike runs OpenCode 1, from 1.19.5 on" in await rig.problem(cli)
    with pytest.raises(AgentStartFailed, match=version):
        await rig.start(rig.resolve(config={"opencode_executable": cli}))
    assert set((rig.root / "asked").read_text().split()) == {"--version"}


async def test_a_login_check_that_gets_no_answer_ends(rig, monkeypatch):
    monkeypatch.setattr(driver, "_LOGIN_CHECK_SECONDS", 0.1)
    cli = stand_in(rig.root / "cli", '[ "$1" = run ] && exec sleep 600; echo 1.19.5')
    assert "still running after 0.1 s" in await rig.problem(cli)


async def test_a_project_with_its_own_key_is_taken_off_the_proxys_route(rig, model):
    """The variables are those of a sandbox, whose proxy would put the handler's key in the place of this one."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}/model/anthropic"
        os.environ["OPENCODE_CONFIG_CONTENT"] = json.dumps({"provider": {"anthropic": {"options": {"baseURL": proxy}}}})
        os.environ["TURNPIKE_PROVIDERS"] = json.dumps({"key": "placeholder", "urls": {proxy: f"{model.url}/v1"}})
        (rig.cwd / "opencode.json").write_text('{"provider": {"anthropic": {"options": {"apiKey": "own"}}}}')
        await rig.run(rig.resolve())
    assert [request.headers["x-api-key"] for request in model.requests] == ["own"]
