"""What Claude Code's protocol does about steering messages, and about calls that need a verdict."""

from pathlib import Path

import pytest

from tests.harness.replay import ending, replay, resolved
from turnpike_core.contract.attachments import PDF, Attachment
from turnpike_core.contract.inputs import NOT_RUN_YET, Answer, Answered, Input
from turnpike_core.contract.turns import TurnSpec
from turnpike_functions.agents.claude.deferral import Deferral
from turnpike_functions.agents.claude.protocol import ClaudeProtocol
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.claude.start import Start
from turnpike_functions.agents.protocol import Allow, AskGate, Deny, Finished, Later, Ready, Send, WithdrawAsk
from turnpike_functions.turn.prompts import Steer

CONNECTED = {"type": "sdk", "event": "connected", "info": {}}
INIT = {"type": "system", "subtype": "init"}
RESULT = {"type": "result", "subtype": "success", "result": "done"}
STOPPED = RESULT | {"terminal_reason": "hook_stopped"}
IDLE = {"type": "system", "subtype": "session_state_changed", "state": "idle"}
AFTER_TOOLS = {"type": "sdk", "event": "after_tools", "id": "batch", "batch": {}}
WITH_HOOKS = {"options": {"settingSources": ["user"]}}


def running(request=None, **fields):
    turn = resolved(request, **fields)
    protocol = ClaudeProtocol(Setup.of(turn), "planned", turn.cwd, Start())
    replay(protocol, [CONNECTED])
    list(protocol.prompt(turn))
    replay(protocol, [INIT])
    return protocol


def steer(protocol, name, *attachments, at_end=False):
    spec = TurnSpec(prompt=name, request={}, config={}, attachments=list(attachments))
    return list(protocol.steer(Steer(name, spec, at_end)))


def sent(actions, kind):
    return [action.line for action in actions if isinstance(action, Send) and action.line["type"] == kind]


def messages(actions):
    return [line["uuid"] for line in sent(actions, "user")]


def lifecycle(name, state):
    return {"type": "command_lifecycle", "command_uuid": name, "state": state}


def call(event, tool="Bash", call_id="call", **args):
    return {"type": "sdk", "event": event, "id": f"{event} {call_id}", "tool": tool, "args": args, "call_id": call_id}


def decision(actions):
    (answer,) = sent(actions, "sdk")
    return answer["decision"]


def put_off(protocol):
    (asked,) = replay(protocol, [call("permission_prompt")])
    return list(protocol.gate_answered(asked, Later()))


def warnings(protocol, *denied):
    denials = [{"tool_name": "Bash", "tool_use_id": call_id} for call_id in denied]
    found = ending(replay(protocol, [RESULT | {"permission_denials": denials}, IDLE]))
    return [warning.message for warning in found.outcome.warnings]


@pytest.mark.parametrize(
    ("end", "result"),
    [
        (ClaudeProtocol.hand_over, STOPPED),
        (put_off, STOPPED),
        (ClaudeProtocol.interrupt, RESULT),
    ],
)
def test_a_turn_that_is_ending_gives_the_cli_no_message(end, result):
    protocol = running(waits_for_input=True)
    actions = [*steer(protocol, "early"), *end(protocol), *replay(protocol, [AFTER_TOOLS, result])]
    actions += [*steer(protocol, "late"), *replay(protocol, [IDLE])]
    assert (messages(actions), ending(actions).unfinished) == ([], result is STOPPED)


def test_a_failed_round_is_followed_by_no_other():
    steer(protocol := running(), "a")
    actions = replay(protocol, [RESULT | {"is_error": True}, IDLE])
    assert (messages(actions), ending(actions).outcome.is_error) == ([], True)


def test_the_turn_lasts_until_the_cli_has_finished_with_a_message():
    replay(protocol := running(), [RESULT])
    assert messages(steer(protocol, "a")) == ["a"]
    assert not any(isinstance(action, Finished) for action in replay(protocol, [IDLE, lifecycle("a", "started"), INIT]))
    last = replay(protocol, [RESULT | {"result": "last"}, lifecycle("a", "completed"), IDLE])
    assert (ending(last).outcome.result, ending(last).outcome.num_turns) == ("last", 2)


def test_a_message_that_a_subagents_report_overtook_is_withdrawn_before_a_hand_over():
    replay(protocol := running(), [RESULT])
    steer(protocol, "a")
    list(protocol.hand_over())
    withdrawal, answer = (action.line for action in replay(protocol, [INIT, AFTER_TOOLS])[-2:])
    assert withdrawal["request"] == {"subtype": "cancel_async_message", "message_uuid": "a"}
    assert answer["leave_off"]
    assert ending(replay(protocol, [lifecycle("a", "cancelled"), STOPPED, IDLE])).unfinished


def test_a_warm_process_keeps_no_message_of_its_last_turn():
    replay(protocol := running(), [RESULT, IDLE])
    assert steer(protocol, "late") == []
    list(protocol.prompt(resolved()))
    assert messages(replay(protocol, [INIT, AFTER_TOOLS, RESULT])) == []


@pytest.mark.parametrize(("request_", "folded"), [({}, ["a", "b"]), (WITH_HOOKS, ["a"])])
def test_messages_go_one_at_a_time_where_another_hook_could_end_the_round(request_, folded):
    protocol = running(request_)
    for name in "ab":
        steer(protocol, name)
    assert messages(replay(protocol, [AFTER_TOOLS])) == folded


def test_a_message_for_the_end_holds_no_other_back():
    steer(protocol := running(), "end", at_end=True)
    steer(protocol, "now")
    assert messages(replay(protocol, [AFTER_TOOLS])) == ["now"]
    assert messages(replay(protocol, [lifecycle("now", "completed"), RESULT])) == ["end"]


def test_a_round_that_ended_for_a_pdf_leaves_the_turn_unfinished_if_it_then_moves():
    steer(protocol := running(), "a", Attachment(origin="a", media_type=PDF, data=""))
    assert replay(protocol, [AFTER_TOOLS])[-1].line["leave_off"]
    list(protocol.hand_over())
    assert ending(replay(protocol, [STOPPED, IDLE])).unfinished


@pytest.mark.parametrize(
    ("gated", "waits", "event", "tool", "expected"),
    [
        (True, False, "before_tool", "Bash", (True, None)),
        (True, False, "permission_prompt", "Bash", (True, None)),
        (True, False, "before_tool", "AskUserQuestion", (True, None)),
        (False, True, "before_tool", "Bash", None),
        (False, True, "permission_prompt", "Bash", (False, "approval")),
        (False, True, "permission_prompt", "ExitPlanMode", (False, "plan")),
        (True, True, "before_tool", "Bash", (True, None)),
        (True, True, "permission_prompt", "Bash", (True, "approval")),
        (True, True, "before_tool", "AskUserQuestion", "ask"),
        (True, True, "permission_prompt", "AskUserQuestion", (True, "question")),
    ],
)
def test_who_is_asked_about_a_call(gated, waits, event, tool, expected):
    (action,) = replay(running(is_gated=gated, waits_for_input=waits), [call(event, tool, a=1)])
    if isinstance(expected, tuple):
        assert action == AskGate(f"{event} call", f"claude-code::{tool}", {"a": 1}, "call", *expected)
    else:
        assert decision([action]) == expected


def test_a_person_is_asked_once_about_a_call_which_then_runs_even_if_another_is_put_off():
    protocol = running(is_gated=True, waits_for_input=True)
    first, second = replay(protocol, [call("before_tool", a=1), call("before_tool", call_id="other")])
    assert decision(protocol.gate_answered(first, Allow(by_person=True))) == "ask"
    assert decision(protocol.gate_answered(second, Later())) == "deny"
    assert decision(replay(protocol, [call("permission_prompt", a=1)])) == "allow"


@pytest.mark.parametrize(("request_", "skips_policy"), [({}, False), (WITH_HOOKS, True)])
def test_only_one_call_may_be_rewritten_into_the_allowed_one(request_, skips_policy):
    allowed = Input(input_id="i", kind="approval", function_call_id="old", function_id="claude-code::Bash", args={})
    answered = Answered(input=allowed, answer=Answer(decision="allow"))
    protocol = running(request_, is_gated=True, waits_for_input=True, answered=answered)
    first, second = replay(protocol, [call("before_tool", a=1), call("before_tool", call_id="other", a=2)])
    assert (isinstance(first, Send), isinstance(second, AskGate)) == (skips_policy, True)


def test_once_a_call_is_put_off_so_is_every_other_and_none_is_a_warning():
    actions = put_off(protocol := running(waits_for_input=True))
    actions += replay(protocol, [call("before_tool", "Read", call_id="other")])
    assert [(answer["decision"], answer["reason"]) for answer in sent(actions, "sdk")] == [("deny", NOT_RUN_YET)] * 2
    assert (warnings(protocol, "call", "other"), protocol.reusable) == ([], False)


def test_a_question_that_the_cli_gives_up_is_withdrawn():
    (asked,) = replay(protocol := running(waits_for_input=True), [call("permission_prompt")])
    cancelled = {"type": "sdk", "event": "cancelled", "id": asked.request_id}
    assert replay(protocol, [cancelled, cancelled]) == [WithdrawAsk(asked.request_id)]
    assert (list(protocol.gate_answered(asked, Later())), warnings(protocol, "call")) == ([], [])


def test_a_persons_denial_reaches_the_model_and_hides_no_other():
    (asked,) = replay(protocol := running(waits_for_input=True), [call("permission_prompt")])
    assert sent(protocol.gate_answered(asked, Deny("not today", by_person=True)), "sdk")[0]["reason"] == "not today"
    (warning,) = warnings(protocol, "call", "by a rule")
    assert "without asking a person" in warning


def test_denials_that_a_person_could_have_decided_point_to_on_input():
    (asked,) = replay(protocol := running(is_gated=True), [call("before_tool")])
    list(protocol.gate_answered(asked, Deny("denied by approval gate (needs_approval)")))
    assert ['on_input: "wait"' in warning for warning in warnings(protocol, "call", "by the mode")] == [True, True]


def test_a_cli_that_passes_a_deferred_call_over_is_prompted():
    turn = resolved(continuing=True, waits_for_input=True)
    start = Start(deferral=Deferral({"id": "call"}, "entry", Path(), 0, b""))
    protocol = ClaudeProtocol(Setup.of(turn), "planned", turn.cwd, start)
    (timer,) = replay(protocol, [CONNECTED])
    assert (bool(timer.seconds), list(protocol.timer_expired())) == (True, [Ready()])
    assert len(messages(protocol.prompt(turn))) == 1
