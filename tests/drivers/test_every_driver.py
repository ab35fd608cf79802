"""What every driver owes a turn. What is particular to one agent is tested in `tests/integration`."""

import asyncio
import os
import re
import signal
from dataclasses import replace

import pytest
from pydantic import TypeAdapter

from tests.harness.agents import Listener, files_holding
from tests.harness.faults import are_gone
from tests.harness.waiting import scaled, until
from turnpike_core.contract.frames import Frame
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import AgentStartFailed, TurnFailed
from turnpike_dev.environment import DUMMY_KEY
from turnpike_dev.model import script
from turnpike_functions.hosts.base import Job

INPUT_TOKENS = 100  # The scripted model reports this many for each request.
# The message with a script's first call. Claude Code notes the call's `toolUseId` sooner, even before the prompt.
FIRST_CALL = re.compile(rb'"(id|call_id|callID)":"\w+_step0"')


async def failure_of(running):
    """The code and the message of a failed turn. A driver may raise a failure, or report it in its ending."""
    try:
        ended = await running
    except TurnFailed as error:
        outcome = Outcome().failed(error)
    else:
        outcome = (ended[1] if isinstance(ended, tuple) else ended).outcome
    assert (outcome.stop_reason, outcome.is_error) == ("error", True)
    return outcome.error_code, outcome.result


def requests_counted(outcome):
    return (outcome.tokens or outcome.usage or {}).get("input_tokens", 0) / INPUT_TOKENS


def logged(rig):
    return (rig.cwd / "log").read_text().split() if (rig.cwd / "log").exists() else []


async def begin(rig, turn, listener=None):
    """An agent that has been sent its prompt, and the task that follows it."""
    process = await rig.start(turn)
    running = asyncio.create_task(process.run(turn, listener))
    await asyncio.sleep(0)
    return process, running


async def test_a_turn_with_a_command_gives_frames_a_result_its_spending_and_marks(rig):
    prompt = '--é "PLUM"\n' + script({"shell": "echo $III_URL $PWD $TMPDIR"}, {"text": "done"})
    process, ending = await rig.run(rig.resolve(prompt, iii_context=""), heard := Listener())

    outcome = ending.outcome
    assert (outcome.result, outcome.stop_reason, outcome.is_error, ending.unfinished) == ("done", "end", False, False)
    assert (outcome.warnings, outcome.ended_commands, outcome.extra) == ([], [], {})
    assert outcome.num_turns >= 1
    assert (requests_counted(outcome), outcome.cost_usd > 0) == (2, rig.contract.reports_cost)
    [(model, amounts)] = process.reported.by_model.items()
    assert (model, amounts.tokens["output_tokens"]) == (rig.model.requests[0]["model"], 20)
    assert (process.meter.reading(), not amounts.estimated) == (process.reported, rig.contract.reports_cost)
    assert '--é \\"PLUM\\"' in rig.model.requests[0].text

    assert TypeAdapter(list[Frame]).validate_python(heard.frames, strict=True) == heard.frames
    start, end = (frame for frame in heard.frames if frame["type"].startswith("function_execution"))
    assert (start["type"], end["type"], end["is_error"]) == (
        "function_execution_start",
        "function_execution_end",
        False,
    )
    assert (start["function_call_id"], start["function_id"]) == (end["function_call_id"], end["function_id"])
    bus, cwd, temporary = end["result"]["content"][0]["text"].split()
    assert (bus, cwd, temporary.startswith(f"{rig.scratch}/")) == ("ws://127.0.0.1:9", str(rig.cwd), True)
    assert heard.frames[-1]["message"]["content"] == [{"type": "text", "text": "done"}]

    stored = rig.transcript(process)
    assert process.prompt_mark
    assert ending.last_mark
    assert stored.index(process.prompt_mark) < stored.rindex(ending.last_mark)


async def test_a_forgotten_conversation_leaves_nothing_and_its_neighbour_resumes_from_its_transcript_files_alone(rig):
    first, began = await rig.run(rig.resolve("PLUM"))
    forgotten = (await rig.run(rig.resolve("QUINCE " + script({"shell": "echo QUINCE"}))))[0].native_id
    machine, before = rig.root / "a", rig.transcript(first)
    assert files_holding(machine, b"QUINCE")

    rig.driver.forget(forgotten)

    assert rig.driver.transcript_files(forgotten) == files_holding(machine, b"QUINCE") == []
    assert [path for path in machine.rglob("*") if forgotten in path.name] == []
    rig.model.reset()
    code, _ = await failure_of(rig.run(rig.resolve(native_id=forgotten)))
    assert (code, rig.model.requests) == ("transcript_lost", [])

    rig.move(first.native_id)
    (elsewhere := rig.root / "elsewhere").mkdir()

    turn = rig.resolve("PEAR", native_id=first.native_id, cwd=elsewhere, usage=began.outcome.usage)
    second, ending = await rig.run(turn)

    assert (second.native_id, ending.outcome.result) == (first.native_id, "reply 2")
    assert [rig.model.requests[-1].text.count(word) for word in ("PLUM", "PEAR")] == [1, 1]
    assert (requests_counted(ending.outcome), ending.outcome.cost_usd) == (1, pytest.approx(began.outcome.cost_usd))
    assert second.reported == first.reported
    gained = rig.transcript(second)[len(before) :]
    assert (second.prompt_mark in gained, ending.last_mark in gained) == (True, True)


@pytest.mark.parametrize("moment", ["at once", "at the first line", "while streaming", "in a command"])
async def test_a_stopped_turn_is_aborted_and_its_session_goes_on_without_it(rig, moment):
    steps = {
        "while streaming": [{"text": "word ", "chunks": 10_000, "delay": 0.02, "shell": "echo later >> log"}],
        "in a command": [{"shell": "true"}, {"shell": "echo started >> log; sleep 600"}],
    }.get(moment, [{"hold": "for ever"}])
    request = rig.contract.with_drafts({})
    turn = rig.resolve(script(*steps, {"shell": "echo later >> log"}), request=request)
    process, running = await begin(rig, turn, heard := Listener())
    reached = {
        "at once": lambda: True,
        "at the first line": lambda: heard.has_heard,
        "while streaming": lambda: any(map(rig.contract.draft_text, heard.lines)) if request else rig.model.requests,
        "in a command": lambda: logged(rig),
    }
    await until(reached[moment])
    if moment == "in a command":  # The first call is counted in full while the turn runs.
        await until(lambda: process.meter.reading().tokens.get("output_tokens", 0) >= 10)
        assert (process.meter.reading().cost_usd > 0) == rig.contract.reports_cost
    programs = rig.cli().children(recursive=True)

    process.interrupt()

    stopped = (await asyncio.wait_for(running, scaled(15))).outcome
    assert (stopped.stop_reason, stopped.is_error, process.reusable) == ("aborted", False, False)
    await process.end()
    await until(lambda: are_gone(programs))
    native_id = process.native_id if rig.transcript(process) else None
    _, ending = await rig.run(rig.resolve(script({"text": "next"}), native_id=native_id))
    assert (ending.outcome.result, ending.outcome.num_turns, "later" in logged(rig)) == ("next", 1, False)
    if moment == "in a command":
        assert native_id
        assert requests_counted(stopped) >= 1
        assert stopped.cost_usd == pytest.approx(2 * ending.outcome.cost_usd)
    elif moment != "while streaming":
        assert stopped.cost_usd == 0


async def test_a_turn_that_is_handed_over_in_every_step_runs_each_once_and_is_prompted_once(rig):
    def step(name):
        # As with a real model, the answer takes longer than the agent needs to leave off.
        wait = f"until [ -e go-{name} ]; do sleep 0.02; done"
        return {"hold": name, "shell": f"echo {name} >> log; {wait}; echo {name}-done >> log"}

    turn, counted = rig.resolve("ONCE " + script(step("a"), step("b"), {"hold": "end", "text": "done"})), 0
    for name in "ab":
        rig.model.release(name)
        process, running = await begin(rig, turn)
        await until(lambda name=name: name in logged(rig))
        process.hand_over()
        (rig.cwd / f"go-{name}").touch()
        ending = await asyncio.wait_for(running, scaled(30))
        assert (ending.unfinished, ending.outcome.is_error) == (True, False)
        await rig.finish(process, ending)
        assert process.prompt_mark in rig.transcript(process)
        rig.move(process.native_id)
        counted += requests_counted(ending.outcome)
        used = turn.turns_used + ending.outcome.num_turns
        turn = replace(turn, native_id=process.native_id, continuing=True, turns_used=used)

    rig.model.release("end")
    _, ending = await rig.run(turn)

    assert (ending.outcome.result, ending.unfinished) == ("done", False)
    assert logged(rig) == ["a", "a-done", "b", "b-done"]
    assert counted + requests_counted(ending.outcome) == 3
    assert rig.model.requests[-1].text.count("ONCE") == 1


@pytest.mark.parametrize("cut", ["killed", "interrupted"])
async def test_a_turn_that_is_cut_inside_a_command_says_how_and_can_be_continued_elsewhere(rig, cut):
    turn = rig.resolve("ONCE " + script({"shell": "echo ran >> log; sleep 600"}, {"text": "done"}))
    process, running = await begin(rig, turn)
    await until(lambda: logged(rig) and FIRST_CALL.search(rig.transcript(process)))
    if cut == "killed":
        rig.cli().send_signal(signal.SIGKILL)
        code, message = await failure_of(running)
        assert (code, "SIGKILL" in message) == ("agent_crashed", True)
    else:
        process.interrupt()
        assert (await running).outcome.stop_reason == "aborted"
    await process.end()
    assert process.prompt_mark in rig.transcript(process)
    rig.move(process.native_id)

    _, ending = await rig.run(replace(turn, native_id=process.native_id, continuing=True))

    assert (ending.outcome.result, logged(rig)) == ("done", ["ran"])
    assert rig.model.requests[-1].text.count("ONCE") == 1


async def test_a_refused_login_has_its_code_and_another_machine_carries_the_turn_on(rig):
    rig.model.refuse(bool, 401)
    code, _ = await failure_of(rig.run(turn := rig.resolve("ONCE " + script({"text": "done"}))))
    assert code == "auth_failed"
    assert rig.latest.prompt_mark in rig.transcript(rig.latest)
    rig.move(native_id := rig.latest.native_id)
    rig.model.reset()

    _, ending = await rig.run(replace(turn, native_id=native_id, continuing=True))

    assert (ending.outcome.result, rig.model.requests[-1].text.count("ONCE")) == ("done", 1)


async def test_a_rate_limit_has_its_code_and_names_the_status(rig):
    code, message = await failure_of(rig.run(rig.resolve(script({"error": 429, "retry_after": 0}))))
    assert (code, "429" in message) == ("rate_limited", True)


async def test_a_line_over_the_limit_is_a_named_error(rig):
    rig.configure(max_line_bytes=100_000)
    code, message = await failure_of(rig.run(rig.resolve(script({"text": "word ", "repeat": 30_000}))))
    assert (code, "max_line_bytes" in message) == ("line_too_long", True)


async def test_a_sound_machine_has_no_problem_and_knows_its_version(rig):
    assert await rig.problem() is None
    async with Job(rig.host) as job:
        assert (await rig.driver.version("", job)).count(".") == 2


@pytest.mark.parametrize(
    "path", ["/no/such/cli", "~nobody-of-that-name/cli", "/" + "x" * 5000], ids=["absent", "no user", "too long"]
)
async def test_a_missing_cli_is_named(rig, path):
    assert path in await rig.problem(path)
    rig.configure(**{rig.driver.entry.executable_setting: path})
    with pytest.raises(AgentStartFailed, match=path):
        await rig.start(rig.resolve())


async def test_a_missing_login_is_named_unless_none_is_required(rig):
    keys = [name for name, value in os.environ.items() if value == DUMMY_KEY]
    for name in keys:
        del os.environ[name]
    problem = await rig.problem()
    assert any(name in problem for name in keys)
    rig.configure(require_login=False)
    assert await rig.problem() is None
