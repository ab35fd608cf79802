"""How a turn ends. Everything here is a pure function of the turn's report."""

import signal
from dataclasses import dataclass, replace

from turnpike_core.contract.replies import CheckResult
from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.errors import HandlerLost, TurnFailed
from turnpike_functions.agents.protocol import Ending
from turnpike_functions.turn.inbox import Fail, HandOver, Stop
from turnpike_functions.turn.report import Report

MAX_REFUSALS = 4
"""If the model's API refuses the logins of this many handlers for one turn, the cause is in the request."""


@dataclass(frozen=True)
class Settle:
    """The turn is over, and this is its reply."""

    outcome: Outcome


@dataclass(frozen=True)
class Requeue:
    """Another handler is to go on with the turn: now, or if it has an open input, when that is answered."""

    spent: Outcome
    refused_by: tuple[str, ...] = ()
    """The handlers that must not take it."""


def decide(report: Report) -> Settle | Requeue:
    outcome = outcome_so_far(report)
    if 0 < len(report.refused_by) < MAX_REFUSALS and report.saved and report.has_sound_peer:
        # The request that was refused is not one of the turn's `max_turns`.
        requeue = Requeue(outcome.replace(num_turns=max(0, outcome.num_turns - 1)), report.refused_by)
    elif ending_so_far(report).unfinished or report.handler_is_broken:
        requeue = Requeue(outcome)
    else:
        return Settle(outcome)

    match report.requeue_refused:
        case None:
            return requeue
        case "stopped":
            return Settle(requeue.spent.aborted())
        case "not_resumable":  # The stored transcript lacks the prompt, or too many handlers have failed to start.
            lost = HandlerLost(f"handler {report.handler} shut down as the turn began")
            return Settle(_failing(requeue.spent, lost))


def outcome_so_far(report: Report) -> Outcome:
    """The ending's outcome, with what the handler has to add to it."""
    outcome = ending_so_far(report).outcome
    commands = sorted({*outcome.ended_commands, *report.ended_commands})
    return outcome.replace(ended_commands=commands).warned(report.warnings)


def ending_so_far(report: Report) -> Ending:
    """The agent's account, corrected for a cut and for a failed step. What cannot be stored is not a success."""
    ending = _after_check(report) if report.check_is_due else _after_cut(report)
    return Ending(_failing(ending.outcome, report.failure)) if report.failure else ending


def _after_cut(report: Report) -> Ending:
    ending, outcome = report.ending, report.ending.outcome
    is_success = outcome.stop_reason == "end" and not outcome.is_error
    if is_success and report.put_off:
        ending = replace(ending, unfinished=True)
    if is_success and not ending.unfinished:
        return ending  # An agent that finished before it noticed the cut has simply finished.
    match report.cut:
        case None:
            return ending
        case Stop():
            return Ending(outcome.aborted())
        case Fail(error):
            return Ending(outcome.failed(error))
        case HandOver():
            return Ending(outcome, unfinished=not outcome.is_error)


def _after_check(report: Report) -> Ending:
    """The agent has succeeded and been paid, so a limit fails the check and not the turn."""
    outcome = report.ending.outcome
    match report.cut:
        case Stop():
            return Ending(outcome.aborted())
        case Fail(error):
            warning = TurnWarning(code="check_cut_short", message=f"the check was ended: {error}")
            return Ending(_checked(outcome, -signal.SIGKILL, report.check_output).warned([warning]))
        case None if report.check_status is not None:
            return Ending(_checked(outcome, report.check_status, report.check_output))
        case _:
            return Ending(outcome, unfinished=True)


def _checked(outcome: Outcome, status: int, output: str) -> Outcome:
    """The result goes among the `extra` fields, which a relay of any release passes on."""
    result = CheckResult(exit_code=status if status >= 0 else 128 - status, output=output)
    return outcome.replace(extra={**outcome.extra, "check": result})


def _failing(outcome: Outcome, error: TurnFailed) -> Outcome:
    """The caller is told the first thing that went wrong."""
    return outcome if outcome.is_error else outcome.failed(error)
