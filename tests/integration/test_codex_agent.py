"""What is particular to Codex's driver, on the real CLI. `tests/drivers` has what every driver does."""

import asyncio
import base64
import signal
import subprocess
from pathlib import Path

import codex_cli_bin
import psutil
import pytest

from tests.harness.agents import files_holding
from tests.harness.faults import answers_of, are_gone, descendants
from tests.harness.media import PNG
from tests.harness.waiting import until
from tests.integration.codex_rig import MCP_SERVER, move_to_another_home, use_fake_cli
from tests.integration.codex_rig import rig as rig  # the fixture
from turnpike_core.errors import AgentStartFailed, TranscriptLost
from turnpike_core.values import jsonio
from turnpike_dev.model import script
from turnpike_functions.agents.codex import probes

PRICES = {"codex_prices": {"gpt-5.5": {"input": 1e4, "output": 1e5}, "*": {"input": 0, "output": 0}}}
RECORDED = Path(__file__).parents[1] / "recorded/codex-text.jsonl"
THREAD = "01a2ac44-946c-74b3-9c67-8a9a68ee82c9"


def bare_cli(rig, *words):
    command = [codex_cli_bin.bundled_codex_path(), "exec", "--json", "--skip-git-repo-check", *words]
    done = subprocess.run(command, cwd=rig.cwd, input=b"", capture_output=True, check=True)
    return jsonio.loads(done.stdout.splitlines()[0])["thread_id"]


async def test_a_thread_resumes_elsewhere_with_images_and_each_turn_has_its_own_cost(rig, model):
    steps = script({"shell": "echo $III_URL $III_AGENT_TAG"}, {"text": "done"})
    no_environment = {"shell_environment_policy": {"include_only": [], "exclude": ["III_AGENT_*"]}}
    first = await rig.turn(f'--é "PLUM"\n{steps}', context="bus", live=PRICES, codex_config=no_environment)
    assert (first.outcome.result, first.outcome.num_turns, first.outcome.cost_usd) == ("done", 1, pytest.approx(4))
    assert first.frames[1]["result"]["content"][0]["text"].split() == [
        "ws://127.0.0.1:9",
        first.tree.environment()["III_AGENT_TAG"],
    ]

    move_to_another_home(rig, first.thread)
    (rig.cwd / "-a,b.png").write_bytes(base64.b64decode(PNG))
    images = [f"data:image/png;base64,{PNG}", "-a,b.png"]
    second = await rig.turn("and now?", first.thread, context="bus", live=PRICES, images=images)
    assert (second.lines[0]["thread_id"], second.outcome.result) == (first.thread, "reply 3")
    assert (second.outcome.usage["input_tokens"], second.outcome.cost_usd) == (300, pytest.approx(2))
    assert second.outcome.tokens["input_tokens"] == 100
    assert "PLUM" in model.requests[-1].text
    assert model.requests[-1].text.count('"input_image"') == 2
    assert "instructions replace" not in model.requests[-1].text


async def test_changed_instructions_reach_a_resumed_thread_once(rig, model):
    thread = (await rig.turn("one", context="RULE-A")).thread
    await rig.turn("two", thread, context="RULE-B")
    await rig.turn("three", thread, context="RULE-B")
    assert model.requests[-1].text.count("RULE-B") == 1
    assert (await rig.turn("four", thread)).outcome.result == "reply 4"
    assert "no longer apply" in model.requests[-1].text


async def test_a_rollout_that_was_rolled_back_wins_over_the_homes_state(rig, model):
    thread = bare_cli(rig, "KEPT")
    kept = rig.rollout(thread).read_bytes()
    bare_cli(rig, "resume", thread, "DROPPED")
    rig.rollout(thread).write_bytes(kept)
    assert (await rig.turn("again", thread)).outcome.result == "reply 2"
    assert "DROPPED" not in model.requests[-1].text

    rig.rollout(thread).write_bytes(kept.splitlines(keepends=True)[0])
    assert (await rig.turn("from its first line alone", thread)).outcome.result == "reply 1"


async def test_a_fork_travels_with_its_parent(rig, model):
    fork = bare_cli(rig, "fork", bare_cli(rig, "PARENT"), "child")
    move_to_another_home(rig, fork)
    assert (await rig.turn("again", fork)).outcome.result == "reply 3"
    assert "PARENT" in model.requests[-1].text


async def test_subagents_travel_and_are_forgotten_with_their_thread(rig, model):
    spawn = {"tool": "spawn_agent", "namespace": "multi_agent_v1", "input": {"message": "QUINCE"}}
    steps = script(spawn, {"hold": "parent"})
    async with rig.started(steps) as turn:
        running = turn.run()
        await until(lambda: len(model.requests) == 3)
        model.release("parent")
        await running
    assert sum(name.endswith(".jsonl") for name in rig.driver.transcript_files(turn.process.native_id)) == 2
    rig.driver.forget(turn.process.native_id)
    assert files_holding(rig.driver.home, b"QUINCE") == []


async def test_forgetting_leaves_no_prompt_and_spares_other_threads(rig):
    imported, other = bare_cli(rig, "PLUM one"), bare_cli(rig, "PEAR")
    await rig.turn("PLUM two", imported, codex_config={"developer_instructions": "PLUM three"})
    rig.driver.forget(imported)
    assert files_holding(rig.driver.home, b"PLUM") == []
    assert [path for path in rig.driver.home.rglob("*") if imported in path.name or "turnpike" in path.name] == []
    assert rig.driver.transcript_files(imported) == []
    assert rig.driver.transcript_files(other)


async def test_huge_settings_arrive_whole_and_stay_off_the_command_line(rig, model):
    text = 'SECRET "\\\x1b\x7f\n' + "x" * (8 << 20)
    schema = {"type": "object", "description": text}
    async with rig.started("hi", codex_config={"developer_instructions": text}, output_schema=schema) as turn:
        assert not any(
            "SECRET" in " ".join(words) for words in answers_of(psutil.Process().children(), "cmdline").values()
        )
        assert model.requests == []
        assert (await turn.run()).outcome.result == "reply 1"
    assert model.requests[0]["text"]["format"]["schema"] == schema
    assert any(block["text"] == text for item in model.requests[0]["input"] for block in item.get("content", []))


@pytest.mark.parametrize(
    ("prompt", "fields", "code", "cause"),
    [
        pytest.param("x" * (8 << 20), {}, "agent_start_failed", "maximum length of 1048576", id="long"),
        pytest.param("", {}, "agent_start_failed", "No prompt", id="empty"),
        pytest.param("hi", {"sandbox_mode": "--help"}, "agent_start_failed", "unknown variant `--help`", id="option"),
        pytest.param(script({"error": 401}), {}, "auth_failed", "401", id="401"),
    ],
)
async def test_the_caller_reads_why_a_turn_failed(rig, prompt, fields, code, cause):
    outcome = (await rig.turn(prompt, **fields)).outcome
    assert (outcome.is_error, outcome.error_code, outcome.num_turns) == (True, code, 1)
    assert cause in outcome.result


async def test_a_retry_that_succeeds_is_not_an_error(rig):
    retry = {"model_providers.scripted.stream_max_retries": 1}
    turn = await rig.turn(script({"error": 500, "times": 1, "text": "fine"}), codex_config=retry)
    assert any(line["type"] == "error" for line in turn.lines)
    assert (turn.outcome.result, turn.outcome.is_error) == ("fine", False)


@pytest.mark.parametrize("thread", [THREAD, "th-1", "--last"])
async def test_an_unknown_thread_is_never_started_afresh(rig, thread):
    with pytest.raises(TranscriptLost, match="new_conversation"):
        await rig.turn("hi", thread)


async def test_a_missing_image_is_named(rig):
    with pytest.raises(AgentStartFailed, match=r"images\.0.*absent\.png"):
        await rig.turn("hi", images=["absent.png"])


async def test_a_stop_in_a_warm_turns_command_leaves_no_litter_and_is_not_carried_on(rig, model):
    prompt = script({"shell": "true"}, {"shell": "sleep 20; touch done"})
    async with rig.started(prompt, live=PRICES, warm=True) as turn:
        running = turn.run()
        await until(lambda: has_commands(turn, ["sleep 20"]))
        turn.process.interrupt()
        outcome = (await running).outcome
    assert (outcome.stop_reason, outcome.is_error, outcome.num_turns) == ("aborted", False, 1)
    assert outcome.cost_usd >= 2
    assert list(rig.cwd.iterdir()) == []
    assert not (await rig.turn("hi", turn.process.native_id)).outcome.is_error
    assert model.requests[-1].text.count("<turn_aborted>") == 1


async def has_commands(turn, expected):
    return await turn.tree.commands() == expected


async def test_the_next_turn_is_told_that_a_killed_one_was_aborted(rig, model):
    async with rig.started(script({"shell": "sleep 20; true"})) as turn:
        running = turn.run()
        await until(lambda: has_commands(turn, ["sleep 20"]))
        rig.cli().send_signal(signal.SIGKILL)
        await running
    assert not (await rig.turn("hi", turn.process.native_id)).outcome.is_error
    assert "<turn_aborted>" in model.requests[-1].text


async def test_a_turn_that_is_handed_over_counts_once_sends_its_images_once_and_is_not_aborted(rig, model):
    # As with a real model, an answer takes longer than a look at the rollout; here it waits for the next process.
    steps = [{"shell": f"echo {step} >> steps", "hold": str(step)} for step in range(2)]
    prompt, thread, outcomes = "PLUM " + script(*steps, {"text": "done", "hold": "2"}), None, []
    images = [f"data:image/png;base64,{PNG}"]
    for leg in range(3):
        model.release(str(leg))
        async with rig.started(prompt, thread, continuing=leg > 0, warm=leg == 0, images=images, live=PRICES) as turn:
            turn.process.hand_over()
            ending = await turn.run()
        assert ending.unfinished == (leg < 2)
        thread = turn.process.native_id
        outcomes.append(ending.outcome)
    assert (rig.cwd / "steps").read_text().split() == ["0", "1"]
    assert (outcomes[-1].result, sum(outcome.num_turns for outcome in outcomes)) == ("done", 1)
    assert sum(outcome.cost_usd for outcome in outcomes) == pytest.approx(6)
    seen = model.requests[-1].text
    assert (seen.count("PLUM"), seen.count('"input_image"'), seen.count("<turn_aborted>")) == (1, 1, 0)


async def test_a_command_that_outlives_the_turn_is_named(rig):
    background = {"tool": "exec_command", "input": {"cmd": "sleep 20", "login": False, "yield_time_ms": 250}}
    outcome = (await rig.turn(script(background, {"text": "waiting"}))).outcome
    assert (outcome.result, outcome.ended_commands) == ("waiting", ["sleep 20"])
    assert list(rig.cwd.iterdir()) == []


async def test_an_mcp_server_is_not_a_command_and_ends_with_the_turn(rig):
    config = {"mcp_servers": {"pinger": MCP_SERVER | {"required": True}}}
    async with rig.started(script({"shell": "sleep 20; true"}), codex_config=config) as turn:
        running = turn.run()
        await until(lambda: has_commands(turn, ["sleep 20"]))
        [server] = [
            child for child, words in answers_of(descendants(), "cmdline").items() if words[1:] == MCP_SERVER["args"]
        ]
    await running
    assert are_gone([server])


@pytest.mark.parametrize("where", ["stderr, then exits", "stderr, then goes on", "a command's output"])
async def test_the_caller_reads_why_the_sandbox_cannot_start(rig, where):
    cause = "bwrap: Creating new namespace failed"
    item = {"id": "item_0", "type": "command_execution", "aggregated_output": cause, "exit_code": 1}
    line = jsonio.dumps({"type": "item.completed", "item": item}).decode()
    complain = f"echo '{cause}' >&2" if where.startswith("stderr") else f"echo '{line}'"
    use_fake_cli(rig, f"{complain}; " + ("exit 1" if where.endswith("exits") else f"cat {RECORDED}"))
    outcome = (await rig.turn("hi")).outcome
    assert outcome.extra == {"sandbox_error": cause}
    assert outcome.is_error == (cause in outcome.result) == where.endswith("exits")


async def test_a_cli_that_never_exits_still_gives_its_result(rig):
    use_fake_cli(rig, f"echo not json; cat {RECORDED}; sleep 60")
    assert (await asyncio.wait_for(rig.turn("hi"), 20)).outcome.result == "reply 1"


async def test_lines_arrive_whole_up_to_the_limit(rig):
    line = """printf '{"type":"x","text":"%s"}\\n' "$(head -c SIZE /dev/zero | tr '\\0' x)"\n"""
    use_fake_cli(rig, line.replace("SIZE", "5000000") + line.replace("SIZE", "7000000"), max_line_bytes=6_000_000)
    turn = await rig.turn("hi")
    assert [len(line["text"]) for line in turn.lines] == [5_000_000]
    assert turn.outcome.error_code == "line_too_long"


async def test_a_cli_that_never_answers_a_question_about_itself_still_runs_the_turn(rig, monkeypatch):
    monkeypatch.setattr(probes, "_ANSWER_SECONDS", 0.2)
    use_fake_cli(rig, f"cat {RECORDED}")
    path = rig.cwd.with_name("fake-codex")
    path.write_text(path.read_text().replace("exit 2", "exec sleep 600"))
    assert (await asyncio.wait_for(rig.turn("hi"), 20)).outcome.result == "reply 1"
