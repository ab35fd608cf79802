"""Codex's calls that wait for a person: answered at once, or put off and made again on another machine."""

import asyncio

import pytest

from tests.harness.waiting import scaled, until
from tests.integration.codex_rig import WRITING_MCP_SERVER, Judge, patch, program, subagent
from tests.integration.codex_rig import rig as rig  # the fixture
from turnpike_core.contract.inputs import Answer, Answered, Input
from turnpike_dev.model import script
from turnpike_functions.agents.protocol import Allow, Deny, Later

ESCALATED = {"sandbox_permissions": "require_escalated", "justification": "please"}
ASKING = {"approval_policy": "on-request", "sandbox_mode": "read-only"}
DEPLOY = {"shell": "echo once >> deployed", "input": ESCALATED}
DENIED = Deny("denied by a person: QUINCE", by_person=True)


async def waiting(rig, *steps, rule, request=ASKING, **fields):
    turn = rig.resolve(script(*steps), request=request, waits_for_input=True, **fields)
    judge = Judge(rule)
    process, judge.ending = await rig.run(turn, judge)
    judge.thread, judge.outcome = process.native_id, judge.ending.outcome
    return judge


def go_on_elsewhere(rig, parked, decision="allow"):
    """The fields of a turn that is continued with an answer to its last question, in another directory."""
    rig.move(parked.thread)
    rig.cwd = rig.cwd.rename(rig.cwd.with_name("moved"))
    asked = parked.asked[-1]
    call = Input(
        input_id="i", kind="approval", function_call_id=asked.call_id, function_id=asked.function_id, args=asked.args
    )
    answered = Answered(input=call, answer=Answer(decision=decision))
    return {"native_id": parked.thread, "continuing": True, "answered": answered}


@pytest.mark.parametrize("verdict", [Allow(by_person=True), DENIED], ids=["allowed", "denied"])
async def test_what_the_approval_policy_asks_goes_to_a_person(rig, model, verdict):
    steps = [{"shell": "true"}, DEPLOY, patch("*** Add File: new", "+a"), {"tool": "ping", "namespace": "mcp__pinger"}]
    request = ASKING | {"codex_config": {"mcp_servers.pinger": WRITING_MCP_SERVER}}
    turn = await waiting(rig, *steps, request=request, rule=lambda asked: verdict)

    command, change, ping = turn.asked
    assert command.args["escalation"] == {"outside_sandbox": True, "reason": "please"}
    assert (change.args["diffs"], ping.function_id) == ([{"path": "new", "kind": "add", "diff": "a\n"}], "pinger::ping")
    assert {(asked.for_policy, asked.for_person) for asked in turn.asked} == {(False, "approval")}
    is_denied = verdict is DENIED
    ends = [(end["function_call_id"], end["is_error"]) for end in turn.frames if end["type"].endswith("execution_end")]
    assert ends[1:] == [(asked.call_id, is_denied) for asked in turn.asked]
    assert sorted(path.name for path in rig.cwd.iterdir()) == ([] if is_denied else ["deployed", "new"])
    assert (model.requests[-1].text.count("QUINCE"), turn.outcome.warnings) == (3 * is_denied, [])


async def test_a_call_is_put_off_once_the_others_have_ended_and_their_results_and_cost_are_kept(rig, model):
    async def rule(asked):
        if "held" not in asked.args["command"]:
            return Allow()
        await until((rig.cwd / "began").exists)
        return Later()

    calls = [{"shell": "touch held"}, {"shell": "touch began; sleep 1; echo WHOLE-$((1+1))"}]
    parked = await waiting(rig, {"tools": calls}, rule=rule, request={}, is_gated=True)
    assert (parked.ending.unfinished, parked.outcome.tokens["input_tokens"], len(model.requests)) == (True, 100, 1)
    assert parked.outcome.warnings == []

    turn = await waiting(rig, rule=rule, request={}, **go_on_elsewhere(rig, parked, "deny"))
    assert (turn.outcome.tokens["input_tokens"], (rig.cwd / "held").exists()) == (100, False)
    assert model.requests[-1].text.count("WHOLE-2") == 1


@pytest.mark.parametrize(
    ("step", "is_gated"),
    [
        pytest.param(DEPLOY, True, id="an escalation, which the hook asks about first"),
        pytest.param(patch("*** Add File: deployed", "+once"), False, id="a patch"),
    ],
)
async def test_an_approval_fits_its_call_in_another_directory_and_is_asked_for_once(rig, step, is_gated):
    parked = await waiting(rig, step, is_gated=is_gated, rule=lambda asked: Later() if asked.for_person else Allow())
    assert (parked.ending.unfinished, list(rig.cwd.iterdir())) == (True, [])

    fields = go_on_elsewhere(rig, parked)
    turn = await waiting(rig, is_gated=is_gated, rule=lambda asked: Allow(by_person=True), **fields)
    assert (turn.calls, turn.ending.unfinished) == (parked.calls[-1:], False)
    assert (rig.cwd / "deployed").read_text() == "once\n"


async def test_a_subagent_reads_why_it_was_denied_and_its_next_call_puts_the_turn_off(rig, model):
    verdicts = iter([DENIED, Later()])
    turn = await waiting(rig, subagent(DEPLOY, DEPLOY), {"hold": "parent"}, rule=lambda asked: next(verdicts))
    assert (turn.ending.unfinished, list(rig.cwd.iterdir())) == (True, [])
    assert any("QUINCE" in request.text for request in model.requests)


async def test_the_model_is_not_asked_while_a_call_of_its_script_waits_for_a_person(rig, model):
    async def slowly(asked):
        await asyncio.sleep(scaled(2) + 0.5)
        return Allow(by_person=True) if len(model.requests) == 1 else DENIED

    text = f'// @exec: {{"yield_time_ms": {scaled(2000):.0f}}}\nawait tools.exec_command({{cmd: "touch ran"}})'
    steps = [program(text), {"tool": "wait", "input": {"cell_id": "1"}}]
    await waiting(rig, *steps, rule=slowly, request={}, is_gated=True, model="gpt-6-sol")
    assert (rig.cwd / "ran").exists()
