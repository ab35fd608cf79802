"""A request's `check`, which runs once the agent has succeeded and its work is saved."""

from turnpike_core.errors import DiskLimitExceeded, DurationExceeded, MemoryLimitExceeded, ProcessLimitExceeded
from turnpike_core.runtime.tasks import race
from turnpike_core.store.leases import RolledBack
from turnpike_core.values.units import KiB
from turnpike_functions.hosts.scripts import Script
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.ending import ending_so_far, outcome_so_far
from turnpike_functions.turn.inbox import Cut, Fail, Inbox, interrupts
from turnpike_functions.turn.resolve import ResolvedTurn

_OUTPUT_BYTES = 16 * KiB
_CANNOT_RUN = 126  # A shell gives this status for a command that it cannot start.
_LIMITS = DurationExceeded, DiskLimitExceeded, MemoryLimitExceeded, ProcessLimitExceeded


async def check(attempt: Attempt, turn: ResolvedTurn) -> None:
    """Run the turn's check, if it is due, and note in the report how it ended. No checkpoint follows it."""
    report, ending = attempt.report, ending_so_far(attempt.report)
    if not (turn.check and (report.check_is_due or (ending.outcome.is_success and not ending.unfinished))):
        return
    await _store_success(attempt)
    if _ends_a_check(attempt.inbox.cut):
        report.cut = attempt.inbox.cut
        return
    script, seconds = Script(turn.check, turn.cwd), attempt.settings.setup_seconds
    try:
        async with attempt.new_job() as job:
            ended: int | Cut = await race(script.run(job, seconds), _cut(attempt.inbox))
    except TimeoutError:
        ended = Fail(DurationExceeded(f"it was still running after {seconds:g} s (setup_seconds)"))
    except OSError as error:  # The agent may have deleted the directory.
        report.check_status, report.check_output = _CANNOT_RUN, f"the check could not be started: {error}"
        return
    report.check_output = script.tail(_OUTPUT_BYTES)
    if isinstance(ended, int):
        report.check_status = ended
    else:
        report.cut = ended


async def _store_success(attempt: Attempt) -> None:
    """From here on, a turn that loses its handler goes on with its check alone."""
    outcome = outcome_so_far(attempt.report)
    while True:
        try:
            stored = await attempt.store.leases.succeeded(attempt.lease, outcome, attempt.meter.reading())
        except RolledBack:
            assert attempt.save_again, "only an attempt that has prompted an agent has checkpoints"
            await attempt.save_again()
        else:
            return attempt.report.note_success(stored)


async def _cut(inbox: Inbox) -> Cut:
    while not _ends_a_check(cut := await inbox.get()):
        pass
    return cut


def _ends_a_check(cut: Cut | None) -> bool:
    """An agent may finish as its money runs out or a write fails. Its work is saved, and a check needs neither."""
    if isinstance(cut, Fail):
        return isinstance(cut.error, _LIMITS)
    return cut is not None and interrupts(cut)
