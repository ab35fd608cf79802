"""Carrying out a turn's ending in the store."""

import logging
import time

from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import TranscriptNotSaved, TurnFailed
from turnpike_core.store.effects import Effects
from turnpike_core.store.leases import RolledBack
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.ending import Requeue, Settle, decide

log = logging.getLogger(__name__)


async def finish(attempt: Attempt, decision: Settle | Requeue) -> Effects:
    """If the store refuses the decision, the reason goes into the report, and `decide` is asked again."""
    leases, report = attempt.store.leases, attempt.report
    while True:
        match decision:
            case Requeue(spent, refused_by):
                answer = await leases.requeue(attempt.lease, spent, refused_by, attempt.meter.reading())
                if isinstance(answer, Effects):
                    log.info("parked the turn for an input" if report.put_off else "handed the turn over")
                    return answer
                report.requeue_refused = answer
            case Settle(outcome):
                try:
                    return await _settle(attempt, outcome)
                except RolledBack:
                    await _save_again(attempt)
        decision = decide(report)


async def _settle(attempt: Attempt, outcome: Outcome) -> Effects:
    reading = attempt.meter.reading()
    outcome = outcome.replace(cost_usd=reading.cost_usd, tokens=reading.tokens or outcome.tokens)
    effects = await attempt.store.leases.settle(attempt.lease, outcome, reading)
    seconds = time.monotonic() - attempt.began
    log.info("settled the turn: %s, after %.2f s", outcome.error_code or outcome.stop_reason, seconds)
    attempt.span.note(stop_reason=outcome.stop_reason, cost_usd=outcome.cost_usd)
    attempt.span.end((outcome.error_code or "error") if outcome.is_error else None)
    return effects


async def _save_again(attempt: Attempt) -> None:
    if not attempt.save_again:  # Before the prompt, only a fork's take-over is stored, and its next turn repeats that.
        attempt.lease.checkpoints = 0
        return
    try:
        await attempt.save_again()
    except (TurnFailed, OSError) as error:
        attempt.report.saved = False
        attempt.report.failure = TranscriptNotSaved(f"Redis lost the turn's checkpoint, and then: {error}")
