"""What Claude Code's protocol does about recorded lines, orders and exits."""

from dataclasses import replace

import pytest

from tests.harness.replay import emitted, ending, recorded, replay, resolved
from turnpike_core.errors import AgentCrashed, AgentStartFailed, TranscriptLost
from turnpike_functions.agents.claude.protocol import ClaudeProtocol
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.claude.start import Start
from turnpike_functions.agents.protocol import Exit, Finished, Ready, Send, SetTimer

TURN = resolved()
CONNECTED = {"type": "sdk", "event": "connected", "info": {}}
IDLE = {"type": "system", "subtype": "session_state_changed", "state": "idle", "sdk_host_only": True}


def started():
    return ClaudeProtocol(Setup.of(TURN), "planned", TURN.cwd, Start())


def prompted():
    protocol = started()
    assert replay(protocol, [CONNECTED]) == [Ready()]
    (sent,) = protocol.prompt(TURN)
    assert sent.line["message"]["content"] == [{"type": "text", "text": "hi"}]
    assert sent.line["uuid"].encode() in protocol.prompt_mark
    return protocol


def test_a_turn_ends_when_the_cli_is_idle_and_the_process_suits_the_next():
    protocol, lines = prompted(), recorded("claude-tool")
    actions = replay(protocol, lines)
    assert (emitted(actions), any(isinstance(action, Finished) for action in actions)) == (lines, False)
    found = ending(last := replay(protocol, [IDLE]))
    assert (found.outcome.result, found.unfinished, emitted(last)) == (lines[-1]["result"], False, [])
    assert lines[-2]["uuid"].encode() in found.last_mark

    again = replace(TURN, native_id=lines[0]["session_id"])
    assert (protocol.reusable, protocol.suits(again)) == (True, True)
    assert not protocol.suits(replace(again, model="other"))


@pytest.mark.parametrize("then", [lambda protocol: protocol.timer_expired(), lambda protocol: protocol.exited(Exit(1))])
def test_a_result_stands_if_the_cli_then_falls_silent_or_exits(then):
    protocol = prompted()
    timer = replay(protocol, recorded("claude-text"))[-1]
    assert isinstance(timer, SetTimer)
    assert timer.seconds
    assert (ending(then(protocol)).outcome.stop_reason, protocol.reusable) == ("end", False)


@pytest.mark.parametrize("name", ["claude-interrupted", "claude-interrupted-tool"])
def test_an_interrupted_turn_is_aborted_and_keeps_its_cost(name):
    protocol, lines = prompted(), recorded(name)
    replay(protocol, lines[:2])
    (sent,) = protocol.interrupt()
    outcome = ending(replay(protocol, [*lines[2:], IDLE])).outcome
    assert (sent.line["request"]["subtype"], outcome.stop_reason, outcome.is_error) == ("interrupt", "aborted", False)
    assert outcome.cost_usd == pytest.approx(lines[-1]["total_cost_usd"])


def test_an_interrupt_that_came_before_the_round_began_is_sent_again():
    list((protocol := prompted()).interrupt())
    (sent,) = (action for action in replay(protocol, recorded("claude-text")[:1]) if isinstance(action, Send))
    assert sent.line["request"]["subtype"] == "interrupt"


@pytest.mark.parametrize(
    ("batch", "leaves_off"),
    [({}, True), ({"agent_id": "subagent"}, False), ({"tool_calls": [{"tool_name": "StructuredOutput"}]}, False)],
)
def test_a_hand_over_leaves_off_after_the_main_conversations_tools(batch, leaves_off):
    protocol, lines = prompted(), recorded("claude-tool")
    after_tools = {"type": "sdk", "event": "after_tools", "id": "1", "batch": batch}
    assert not replay(protocol, [*lines[:3], after_tools])[-1].line["leave_off"]
    list(protocol.hand_over())
    assert bool(replay(protocol, [*lines[3:5], after_tools])[-1].line["leave_off"]) == leaves_off
    assert ending(replay(protocol, [lines[-1] | {"terminal_reason": "hook_stopped"}, IDLE])).unfinished == leaves_off


def test_a_refused_key_is_named():
    assert ending(replay(prompted(), [*recorded("claude-api-error"), IDLE])).outcome.error_code == "auth_failed"


def test_lines_from_before_the_prompt_belong_to_the_turn():
    protocol, hook = started(), {"type": "system", "subtype": "hook_started"}
    assert replay(protocol, [hook, CONNECTED]) == [Ready()]
    assert emitted(protocol.prompt(TURN)) == [hook]


@pytest.mark.parametrize(
    ("reached", "said", "error"),
    [
        (started, "unknown option", AgentStartFailed),
        (started, "No conversation found with session ID", TranscriptLost),
        (prompted, "out of memory", AgentCrashed),
    ],
)
def test_an_exit_without_a_result_gives_the_clis_last_words(reached, said, error):
    with pytest.raises(error, match=said):
        list(reached().exited(Exit(1, said.encode())))
