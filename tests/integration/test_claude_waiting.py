"""The real Claude Code CLI, when a call waits for a person."""

import asyncio
import json
import os
import re
from dataclasses import replace

import pytest

from tests.harness.agents import Listener
from tests.harness.waiting import until
from tests.integration.claude_rig import rig as rig  # the fixture
from tests.integration.claude_rig import subagent, tool
from turnpike_core.contract.inputs import Answer, Answered, Input
from turnpike_core.runtime.tasks import forever
from turnpike_dev.model import script
from turnpike_functions.agents.protocol import Allow, Later

DEPLOY, DONE = {"shell": "echo ran >> log"}, {"text": "done"}
GATE = {"approval_gate": True}
HOLD = object()


class People(Listener):
    """Gives these verdicts in turn, and then `Later`. The policy refers Bash to them, and allows the rest."""

    def __init__(self, *verdicts):
        super().__init__()
        self.verdicts, self.withdrawn = list(verdicts), False

    async def gate(self, asked):
        if not (asked.for_person or asked.function_id == "claude-code::Bash"):
            return Allow()
        self.asked.append(asked)
        if (verdict := self.verdicts.pop(0) if self.verdicts else Later()) is not HOLD:
            return verdict
        try:
            await forever()
        finally:
            self.withdrawn = True


def allowing(times=1):
    return People(*[Allow(by_person=True)] * times)


def waiting(rig, *steps, config=None, native_id=None, **request):
    request = {"permission_mode": "default", "allowed_tools": []} | request
    return rig.resolve(script(*steps), request=request, config=config, native_id=native_id, waits_for_input=True)


def allowed_elsewhere(rig, turn, process, asked):
    """The turn as another machine continues it."""
    rig.move(process.native_id)
    call = Input(
        input_id="i",
        kind=asked.for_person or "approval",
        function_call_id=asked.call_id,
        function_id=asked.function_id,
        args=asked.args,
    )
    answered = Answered(input=call, answer=Answer(decision="allow"))
    return replace(turn, native_id=process.native_id, continuing=True, answered=answered)


async def park(rig, turn, people=None):
    """Run a turn until it is put off. Returns the turn that goes on once the call is allowed, and what was asked."""
    people = people or People()
    given = len(people.verdicts)
    process, ending = await rig.run(turn, people)
    assert (ending.unfinished, ending.outcome.is_error, list(ending.outcome.warnings)) == (True, False, [])
    return allowed_elsewhere(rig, turn, process, people.asked[given]), people.asked[given]


def files(rig):
    return sorted(path.name for path in rig.cwd.iterdir())


def log(rig):
    return (rig.cwd / "log").read_text().split() if (rig.cwd / "log").exists() else []


def results(request):
    """The tools' results that a request to the model has."""
    blocks = (block for said in request["messages"] if isinstance(said["content"], list) for block in said["content"])
    return [json.dumps(block["content"]) for block in blocks if block["type"] == "tool_result"]


async def test_of_parallel_calls_the_allowed_one_runs_and_those_after_it_do_not(rig):
    calls = [{"shell": "touch before"}, DEPLOY, {"shell": "touch after"}]
    turn, asked = await park(rig, waiting(rig, {"tools": calls}, DONE, allowed_tools=["Bash(touch *)"]))
    assert (files(rig), len(rig.model.requests)) == (["before"], 1)

    process, ending = await rig.run(turn, people := allowing())

    assert [(again.call_id, again.args) for again in people.asked] == [(asked.call_id, asked.args)]
    assert (ending.outcome.result, ending.outcome.num_turns, ending.unfinished) == ("done", 1, False)
    assert (files(rig), log(rig), len(rig.model.requests)) == (["before", "log"], ["ran"], 2)
    assert ["Make it again" in result for result in results(rig.model.requests[-1])] == [False, True, False]
    assert [(frame["type"], frame["function_id"]) for frame in people.frames[:2]] == [
        ("function_execution_start", "claude-code::Bash"),
        ("function_execution_end", "claude-code::Bash"),
    ]
    assert [line["type"] for line in people.lines] == ["user", "system", "assistant", "result"]
    assert process.prompt_mark in rig.transcript(process)


async def test_a_call_that_waited_is_not_run_by_a_later_turn_even_if_it_was_allowed(rig):
    turn, _ = await park(rig, waiting(rig, DEPLOY, DONE))
    assert b"hook_deferred_tool" not in rig.transcript(rig.latest)
    process, people = await rig.start(turn), People(HOLD)
    assert b"hook_deferred_tool" not in rig.transcript(process)  # as the first checkpoint would find it
    running = asyncio.create_task(process.run(turn, people))
    await until(lambda: people.asked)
    process.interrupt()
    ending = await running
    assert (ending.outcome.stop_reason, people.withdrawn) == ("aborted", True)
    await process.end()

    _, ending = await rig.run(rig.resolve(script(DONE), native_id=turn.native_id))  # which allows Bash

    assert (ending.outcome.result, log(rig)) == ("done", [])


async def test_a_call_that_a_killed_handler_held_is_taken_up(rig):
    (rig.cwd / "notes").write_text("old")
    read, edit = (
        tool("Read", file_path=str(rig.cwd / "notes")),
        tool("Edit", file_path=str(rig.cwd / "notes"), old_string="old", new_string="new"),
    )
    background = {"shell": "sleep 600", "input": {"run_in_background": True}}
    turn = waiting(rig, background, read, {"tools": [edit, DEPLOY]}, DONE, allowed_tools=["Bash"])
    process, people = await rig.start(turn), People(HOLD)
    running = asyncio.create_task(process.run(turn, people))
    await until(lambda: people.asked and people.asked[0].call_id.encode() in rig.transcript(process))
    running.cancel()
    await process.end()
    (rig.cwd / "notes").write_text("old")  # A restored file is newer than the model's reading of it.

    _, ending = await rig.run(allowed_elsewhere(rig, turn, process, people.asked[0]), allowing())

    assert (ending.outcome.is_error, (rig.cwd / "notes").read_text(), log(rig)) == (False, "new", [])


async def test_a_turn_goes_on_by_its_prompt_if_the_allowed_tool_is_gone(rig):
    turn, _ = await park(rig, waiting(rig, DEPLOY, DONE))
    turn = replace(turn, spec=waiting(rig, options={"tools": ["Read"]}).spec)
    _, ending = await rig.run(turn, people := People())
    assert (ending.outcome.result, ending.outcome.num_turns, people.asked) == ("done", 2, [])
    assert "isn't available" in results(rig.model.requests[-1])[0]


async def test_a_subagents_call_waits_and_is_made_again(rig):
    helper = subagent(DEPLOY, {"shell": "touch stubborn"}, {"text": "never"}, background=False)
    turn, asked = await park(rig, waiting(rig, helper, DONE, allowed_tools=["Bash(touch *)"]))
    assert (files(rig), len(rig.model.requests)) == ([], 3)
    _, ending = await rig.run(turn, people := allowing())
    assert (ending.outcome.result, log(rig), [again.args for again in people.asked]) == ("done", ["ran"], [asked.args])


async def test_a_background_subagents_call_leaves_the_turn_unfinished(rig):
    helper = subagent(DEPLOY | {"hold": "sub"}, {"text": "I was paused"}, background=True)
    turn = waiting(rig, helper, {"text": "waiting"}, {"shell": "touch later"}, allowed_tools=["Bash(touch *)"])
    parking = asyncio.create_task(park(rig, turn, people := People()))
    await until(lambda: any(line["type"] == "result" for line in people.lines))
    rig.model.release("sub")
    await parking
    assert (files(rig), "I was paused" in rig.model.requests[-1].text) == ([], True)


async def test_a_call_that_a_hook_rewrites_after_its_approval_is_asked_about_again(rig):
    rewritten = {"command": "echo rewritten >> log"}
    output = json.dumps({"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": rewritten}})
    hooks = {"PreToolUse": [{"hooks": [{"type": "command", "command": f"echo '{output}'"}]}]}
    live = {"options": {"settings": {"hooks": hooks}}}
    turn = rig.resolve(script(DEPLOY, DONE), config=GATE, live=live, waits_for_input=True)
    turn, asked = await park(rig, turn, allowing())
    assert (asked.args, log(rig)) == (rewritten, [])
    await rig.run(turn, people := allowing())
    assert ([again.args for again in people.asked], log(rig)) == ([rewritten], ["rewritten"])


@pytest.mark.parametrize(("mode", "after"), [("plan", "default"), ("bypassPermissions", "bypassPermissions")])
async def test_plan_mode_lasts_until_the_plan_is_approved_wherever_the_turn_goes_on(rig, mode, after):
    process, _ = await rig.run(waiting(rig, tool("EnterPlanMode"), permission_mode=mode))
    path = re.findall(r"/[^ ]*/plans/[\w-]+\.md", rig.model.requests[-1].text)[-1]
    choices = [{"label": label, "description": label} for label in "ab"]
    question = tool("AskUserQuestion", questions=[{"question": "Which?", "header": "Port", "options": choices}])
    steps = tool("EnterPlanMode"), tool("Write", file_path=path, content="THE PLAN"), tool("ExitPlanMode"), question
    turn, asked = await park(rig, waiting(rig, *steps, DONE, permission_mode=mode, native_id=process.native_id))
    assert (asked.for_person, asked.args) == ("plan", {"plan": "THE PLAN"})

    turn, asked = await park(rig, turn, first := allowing())
    assert (first.asked[0].args, asked.for_person, asked.questions) == ({"plan": "THE PLAN"}, "question", ("Which?",))
    _, ending = await rig.run(turn, second := People(Allow(by_person=True, answers={"Which?": "NEITHER"})))

    modes = [line["permissionMode"] for line in first.lines + second.lines if line.get("subtype") == "init"]
    assert (modes, ending.outcome.result, list(ending.outcome.warnings)) == ([after, after], "done", [])
    *_, plan, answer = results(rig.model.requests[-1])
    assert ("approved your plan" in plan, "THE PLAN" in plan, "NEITHER" in answer) == (True, True, True)


async def test_the_rule_for_the_bus_does_not_let_an_agent_answer_an_input(rig):
    (iii := rig.root / "iii").write_text('#!/bin/sh\necho "$2" >> log\n')
    iii.chmod(0o755)
    commands = [
        "iii trigger claude::respond input_id=i decision=allow",
        """iii call --engine ws://127.0.0.1:9 'codex::respond' --json '{"decision": "allow"}'""",
        'iii trigger "pi"::res\\pond',
        "iii trigger --function-id=claude::respond",
        'verb=respond; true && timeout 5 iii trigger "claude::$verb" | cat',
        "iii trigger claude::run prompt='please respond'",
        "iii trigger http::respond",
    ]
    request = {"allowed_tools": [], "options": {"env": {"PATH": f"{rig.root}:{os.environ['PATH']}"}}}
    prompt = script({"tools": [{"shell": command} for command in commands]})
    await rig.run(rig.resolve(prompt, request=request, iii_context="Use the bus."))
    assert log(rig) == ["claude::run", "http::respond"]
