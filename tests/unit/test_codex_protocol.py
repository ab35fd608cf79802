"""What the protocol of `codex exec` does about recorded lines, orders and exits."""

import signal

import pytest

from tests.harness.replay import emitted, ending, recorded, replay, resolved
from turnpike_core.errors import LineTooLong
from turnpike_functions.agents.codex.protocol import ExecProtocol
from turnpike_functions.agents.protocol import Exit, KillBetweenCalls, SendAndClose, SetTimer, Signal
from turnpike_functions.turn.prompts import CARRY_ON


def prompted(**fields):
    protocol = ExecProtocol(turn := resolved(**fields))
    assert list(protocol.prompt(turn)) == [SendAndClose(CARRY_ON.encode() if turn.continuing else b"hi")]
    return protocol


@pytest.mark.parametrize("continuing", [False, True])
def test_a_finished_turn_stands_even_if_its_cli_has_to_be_killed(continuing):
    protocol, lines = prompted(continuing=continuing), recorded("codex-tool")
    actions = replay(protocol, lines)
    assert (emitted(actions), type(actions[-1]), protocol.native_id) == (lines, SetTimer, lines[0]["thread_id"])
    assert list(protocol.interrupt()) == []
    assert list(protocol.timer_expired()) == [Signal(signal.SIGKILL)]
    found = ending(protocol.exited(Exit(-9)))
    assert (found.outcome.result, found.outcome.stop_reason) == (lines[-2]["item"]["text"], "end")
    assert found.last_mark


@pytest.mark.parametrize("name", ["codex-interrupted", "codex-interrupted-tool"])
def test_an_interrupt_is_one_signal_and_aborts_the_turn(name):
    replay(protocol := prompted(), recorded(name))
    assert next(iter(protocol.interrupt())) == Signal(signal.SIGINT)
    assert list(protocol.interrupt()) == []
    assert ending(protocol.exited(Exit(1))).outcome.stop_reason == "aborted"


@pytest.mark.parametrize(
    ("exit", "code", "unfinished"),
    [
        (Exit(-9, between_calls=True), None, True),
        (Exit(-9), "agent_crashed", False),
        (Exit(0), "agent_crashed", False),
        (Exit(-9, fault=LineTooLong("long")), "line_too_long", False),
    ],
)
def test_only_a_kill_between_calls_hands_a_turn_over(exit, code, unfinished):
    replay(protocol := prompted(), recorded("codex-tool")[:4])
    assert list(protocol.hand_over()) == [KillBetweenCalls()]
    found = ending(protocol.exited(exit))
    assert (found.outcome.error_code, found.unfinished) == (code, unfinished)


def test_the_apis_error_is_the_result():
    replay(protocol := prompted(), lines := recorded("codex-api-error"))
    outcome = ending(protocol.exited(Exit(1))).outcome
    assert (outcome.is_error, outcome.result) == (True, lines[-1]["error"]["message"])


def test_a_new_thread_in_place_of_the_resumed_one_is_killed_at_its_first_line():
    protocol = prompted(native_id="earlier")
    assert replay(protocol, recorded("codex-text")[:1])[-1] == Signal(signal.SIGKILL)
    assert (ending(protocol.exited(Exit(-9))).outcome.error_code, protocol.native_id) == ("transcript_lost", "earlier")
