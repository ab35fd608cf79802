"""Steering and the gate in pi's protocol, on the lines that the real CLI printed."""

import json
import signal
from dataclasses import replace

import pytest

from tests.harness.replay import ending, recorded, replay, resolved
from tests.unit.test_pi_protocol import REQUEST_USD, before, prompted, sent, started
from turnpike_core.contract.attachments import TEXT, Attachment
from turnpike_core.contract.inputs import NOT_RUN_YET
from turnpike_core.contract.turns import TurnSpec
from turnpike_functions.agents.protocol import Allow, AskGate, Deny, Later, Signal, WithdrawAsk
from turnpike_functions.turn.prompts import Steer

LOADED = {"type": "extension_ui_request", "method": "setStatus", "statusKey": "turnpike-gate"}
QUEUED = {"type": "extension_ui_request", "id": "q", "method": "confirm", "title": "turnpike-queued"}
CLEAR = {"type": "clear_queue"}


def message(text="more", *attachments, at_end=False):
    return Steer("id-1", TurnSpec(prompt=text, request={}, config={}, attachments=attachments), at_end)


def gated(name):
    """A gated protocol that has heard of the first call, that call's line, and the lines after it."""
    protocol = started(lines := recorded(name), turn := resolved(is_gated=True))
    replay(protocol, [LOADED])
    protocol.prompt(turn)
    past = before("tool_execution_start", lines)
    replay(protocol, lines[2 : len(past) + 1])
    return protocol, lines[len(past)], lines[len(past) + 1 :]


def dialog(call, **fields):
    asked = json.dumps({"id": call["toolCallId"], "args": call["args"]})
    request = {"type": "extension_ui_request", "id": "d", "method": "input", "title": "turnpike-gate"}
    return request | {"placeholder": asked} | fields


@pytest.mark.parametrize(("at_end", "kind"), [(False, "steer"), (True, "follow_up")])
def test_a_message_goes_with_its_documents(at_end, kind):
    protocol, _ = prompted("pi-text")
    notes = Attachment(origin="notes", media_type=TEXT, data="words")
    (line,) = sent(protocol.steer(message("/skill:x", notes, at_end=at_end)))
    assert (line["type"], line["message"]) == (kind, '/skill:x\n\n<document name="notes">\nwords\n</document>')


def test_under_the_gate_a_message_is_never_a_command():
    protocol, _, _ = gated("pi-tool")
    assert [line["message"] for line in sent(protocol.steer(message("/skill:x")))] == [" /skill:x"]


def test_a_process_that_may_hold_a_message_is_not_kept():
    protocol, lines = prompted("pi-text")
    sent(protocol.steer(message()))
    assert (ending(replay(protocol, lines)).outcome.stop_reason, protocol.reusable) == ("end", False)


@pytest.mark.parametrize("stop", ["hand_over", "interrupt"])
def test_a_turn_that_is_ending_withdraws_its_messages_and_takes_no_more(stop):
    protocol, _ = prompted("pi-text")
    sent(protocol.steer(message()))
    assert (sent(getattr(protocol, stop)())[0], sent(protocol.steer(message()))) == (CLEAR, [])


@pytest.mark.parametrize(("budget_usd", "withdrawn"), [(1, False), (REQUEST_USD, True)])
def test_no_message_begins_a_round_past_the_cap_and_the_answer_stands(budget_usd, withdrawn):
    protocol, lines = prompted("pi-text", budget_usd=budget_usd)
    sent(protocol.steer(message()))
    replay(protocol, past := before("turn_end", lines))
    actions = replay(protocol, [QUEUED, *lines[len(past) :]])
    assert (CLEAR in sent(actions), ending(actions).outcome.stop_reason) == (withdrawn, "end")


def test_a_call_that_is_put_off_ends_the_turn_unfinished_and_withdraws_its_messages():
    protocol, call, lines = gated("pi-left-off")
    sent(protocol.steer(message()))
    (asked,) = replay(protocol, [dialog(call)])
    assert asked == AskGate("d", "pi::bash", call["args"], call["toolCallId"])
    assert [line["value"] for line in sent(protocol.gate_answered(asked, Later()))] == [f"deny:{NOT_RUN_YET}"]
    actions = replay(protocol, [line | {"isError": True} for line in lines])
    assert (sent(actions)[0], sent(actions)[1]["confirmed"], ending(actions).unfinished) == (CLEAR, True, True)


@pytest.mark.parametrize(
    "fields",
    [{"title": "Sure?"}, {"placeholder": "{"}, {"placeholder": 7}, {"placeholder": '{"id": "other", "args": {}}'}],
)
def test_a_dialog_that_is_not_about_an_announced_call_is_dismissed(fields):
    protocol, call, _ = gated("pi-tool")
    assert [action.line["cancelled"] for action in replay(protocol, [dialog(call, **fields)])] == [True]


def test_without_the_gate_no_dialog_reaches_the_policy():
    protocol, lines = prompted("pi-tool")
    replay(protocol, past := before("tool_execution_update", lines))
    call = next(line for line in past if line["type"] == "tool_execution_start")
    assert [action.line["cancelled"] for action in replay(protocol, [dialog(call)])] == [True]


def test_a_question_is_withdrawn_when_the_tool_that_made_the_call_ends():
    protocol, call, _ = gated("pi-tool")
    nested = call | {"toolCallId": f"{call['toolCallId']}/1"}
    *_, asked = replay(protocol, [nested, dialog(nested)])
    actions = replay(protocol, [call | {"type": "tool_execution_end", "isError": True}])
    assert (WithdrawAsk("d") in actions, sent(actions)[0]["value"].startswith("deny:")) == (True, True)
    assert sent(protocol.gate_answered(asked, Allow())) == []


def test_a_call_that_runs_against_its_verdict_ends_pi():
    protocol, call, lines = gated("pi-tool")
    sent(protocol.gate_answered(*replay(protocol, [dialog(call)]), Deny("no")))
    actions = replay(protocol, lines[: len(before("tool_execution_end", lines)) + 1])
    assert (Signal(signal.SIGKILL) in actions, ending(actions).outcome.error_code) == (True, "agent_crashed")


def test_no_prompt_is_sent_to_a_pi_that_lacks_the_gate():
    protocol = started(recorded("pi-text"), turn := resolved(is_gated=True))
    actions = list(protocol.prompt(turn))
    assert (sent(actions), ending(actions).outcome.error_code) == ([], "agent_start_failed")


@pytest.mark.parametrize("is_gated", [False, True])
def test_a_warm_process_suits_only_turns_with_its_gate(is_gated):
    protocol = started(recorded("pi-text"), turn := resolved(is_gated=is_gated))
    same = replace(turn, native_id=protocol.native_id)
    assert (protocol.suits(same), protocol.suits(replace(same, is_gated=not is_gated))) == (True, False)
