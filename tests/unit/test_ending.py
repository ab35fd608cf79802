"""Every way in which a turn can end on a handler."""

import errno
import itertools

import pytest

from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.errors import (
    AgentCrashed,
    AgentStartFailed,
    AuthFailed,
    CwdNotFound,
    DurationExceeded,
    InvalidRequest,
    LeaseLost,
    TranscriptNotSaved,
)
from turnpike_functions.agents.protocol import Ending
from turnpike_functions.turn.ending import MAX_REFUSALS, Requeue, Settle, decide
from turnpike_functions.turn.inbox import CutShort, Fail, HandOver, Stop
from turnpike_functions.turn.report import Report

SPENT = Outcome(result="done", num_turns=2, cost_usd=0.5)
ANSWERED = {"ending": Ending(SPENT), "saved": True}
INTERRUPTED = {"ending": Ending(SPENT.aborted()), "saved": True}
LEFT_OFF = {"ending": Ending(SPENT, unfinished=True), "saved": True}
CRASHED = {"ending": Ending(SPENT.failed(AgentCrashed("killed"))), "saved": True}
REFUSED = {"ending": Ending(SPENT.failed(AuthFailed("bad key"))), "saved": True, "refused_by": ("h",)}
NOT_STARTED = {"failure": AgentStartFailed("no CLI")}
NOT_SAVED = {"failure": TranscriptNotSaved("full"), "saved": False}
STOP, MOVE, TOO_LONG = {"cut": Stop()}, {"cut": HandOver(at_once=True)}, {"cut": Fail(DurationExceeded("slow"))}
PEER = {"has_sound_peer": True}
CHECKING = {"ending": Ending(SPENT), "check_is_due": True}

TABLE = {
    # The agent ends the turn.
    "the agent answers": (ANSWERED, "end"),
    "the agent fails": (CRASHED, "agent_crashed"),
    # The turn is cut.
    "a stop before the prompt": (STOP, "aborted"),
    "a stop": (INTERRUPTED | STOP, "aborted"),
    "a stop that kills the agent": (CRASHED | STOP, "aborted"),
    "a stop as the agent leaves off": (LEFT_OFF | STOP, "aborted"),
    "a stop after the answer": (ANSWERED | STOP, "end"),
    "a limit before the prompt": (TOO_LONG, "max_duration_exceeded"),
    "a limit": (INTERRUPTED | TOO_LONG, "max_duration_exceeded"),
    "a limit after the answer": (ANSWERED | TOO_LONG, "end"),
    # The handler drains.
    "a drain before the prompt": ({"cut": HandOver()}, "requeue"),
    "the agent leaves off between calls": (LEFT_OFF, "requeue"),
    "a drain interrupts the agent": (INTERRUPTED | MOVE, "requeue"),
    "a drain after the answer": (ANSWERED | MOVE, "end"),
    "the agent fails during a drain": (CRASHED | MOVE, "agent_crashed"),
    "a stop overtakes the hand-over": (LEFT_OFF | {"requeue_refused": "stopped"}, "aborted"),
    "the prompt was never stored": (INTERRUPTED | MOVE | {"requeue_refused": "not_resumable"}, "handler_lost"),
    # The agent has succeeded, and the turn's check is due.
    "the check fails": (CHECKING | {"check_status": 1}, "end"),
    "a limit ends the check": (CHECKING | TOO_LONG, "end"),
    "a stop ends the check": (CHECKING | STOP, "aborted"),
    "a drain ends the check": (CHECKING | MOVE, "requeue"),
    "a stop overtakes the check's hand-over": (CHECKING | MOVE | {"requeue_refused": "stopped"}, "aborted"),
    "the check's next handler lacks the cwd": (CHECKING | {"failure": CwdNotFound("absent")}, "cwd_not_found"),
    # A step fails.
    "the request is at fault": ({"failure": CwdNotFound("absent")}, "cwd_not_found"),
    "the agent does not start on a sound handler": (NOT_STARTED, "agent_start_failed"),
    "the agent does not start on a broken handler": (NOT_STARTED | {"handler_is_broken": True}, "requeue"),
    "an answer cannot be saved": (ANSWERED | NOT_SAVED, "transcript_not_saved"),
    "a hand-over cannot be saved": (LEFT_OFF | NOT_SAVED, "transcript_not_saved"),
    "a stopped turn cannot be saved": (INTERRUPTED | STOP | NOT_SAVED, "transcript_not_saved"),
    "a failed turn cannot be saved": (CRASHED | NOT_SAVED, "agent_crashed"),
    # The model's API refuses the handler's login.
    "a sound peer exists": (REFUSED | PEER, "requeue"),
    "no sound peer exists": (REFUSED, "auth_failed"),
    "the refused turn cannot be saved": (REFUSED | PEER | NOT_SAVED, "auth_failed"),
    "every login is refused": (REFUSED | PEER | {"refused_by": ("h",) * MAX_REFUSALS}, "auth_failed"),
    "the refused prompt was never stored": (REFUSED | PEER | {"requeue_refused": "not_resumable"}, "auth_failed"),
}


@pytest.mark.parametrize(("facts", "expected"), TABLE.values(), ids=TABLE)
def test_how_a_turn_ends(facts, expected):
    match decide(Report("h", **facts)):
        case Requeue():
            assert expected == "requeue"
        case Settle(outcome):
            assert (outcome.error_code or outcome.stop_reason) == expected
            assert outcome.is_error == (expected not in ("end", "aborted"))


@pytest.mark.parametrize("facts", [facts for facts, _ in TABLE.values()], ids=TABLE)
def test_no_ending_loses_the_cost_the_warnings_or_the_ended_commands(facts):
    warning = TurnWarning(code="tool_denied", message="Bash")
    report = Report("h", **facts, warnings=[warning], ended_commands=["sleep 9"])
    decision = decide(report)
    outcome = decision.spent if isinstance(decision, Requeue) else decision.outcome
    assert outcome.cost_usd == report.ending.outcome.cost_usd
    kept = [found for found in outcome.warnings if found.code != "check_cut_short"]
    assert (kept, outcome.ended_commands) == ([warning], ["sleep 9"])


def test_what_the_store_refuses_is_not_decided_again():
    """`finish` asks again after each refusal, and so would never end otherwise."""
    for (facts, _), why in itertools.product(TABLE.values(), ("stopped", "not_resumable")):
        assert isinstance(decide(Report("h", **facts | {"requeue_refused": why})), Settle)
        if "ending" in facts:  # The store refuses only a success for a checkpoint that it has lost.
            assert decide(Report("h", **facts | NOT_SAVED | {"requeue_refused": why})).outcome.is_error


def test_a_refused_request_names_its_handlers_and_is_not_one_of_the_max_turns():
    decision = decide(Report("h", **REFUSED | PEER))
    assert (decision.refused_by, decision.spent.num_turns, decision.spent.result) == (("h",), 1, "bad key")


@pytest.mark.parametrize(
    ("raised", "code"),
    [
        (CwdNotFound("absent"), "cwd_not_found"),
        (InvalidRequest("too long"), "agent_start_failed"),
        (OSError(errno.ENOSPC, "No space left on device"), "disk_full"),
        (RecursionError("SECRET"), "internal_error"),
    ],
)
def test_whatever_a_step_raises_gets_a_code(raised, code):
    with (report := Report("h")).catching():
        raise raised
    outcome = decide(report).outcome
    assert (outcome.error_code, "SECRET" in outcome.result) == (code, False)


def test_a_cut_is_no_failure_and_a_lost_lease_is_no_ending():
    with (report := Report("h")).catching():
        raise CutShort(Stop())
    assert (report.cut, report.failure) == (Stop(), None)
    with pytest.raises(LeaseLost), report.catching():
        raise LeaseLost("revoked")
