"""The limits on a turn's duration and on its disk. Each sends the turn a `Fail` when it is exceeded."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import NoReturn

from turnpike_core.errors import DiskLimitExceeded, DurationExceeded
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_functions.cache import Cache
from turnpike_functions.disk import disk_usage
from turnpike_functions.transcripts import homes
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.ending import ending_so_far
from turnpike_functions.turn.errands import watching
from turnpike_functions.turn.inbox import Fail
from turnpike_functions.turn.resolve import ResolvedTurn
from turnpike_functions.workspaces import Workspaces

_HELD_POLL_SECONDS = 0.1
_DISK_SECONDS = 1.0
_DISK_REST = 50  # The pause after a measurement is this multiple of its duration.


def limiting_duration(attempt: Attempt, turn: ResolvedTurn) -> AbstractAsyncContextManager[None]:
    if turn.max_duration_ms is None:
        return nullcontext()
    return watching("limiting a turn's duration", partial(_limit_duration, attempt, turn.max_duration_ms))


def limiting_disk(attempt: Attempt, workspaces: Workspaces) -> AbstractAsyncContextManager[None]:
    return watching("limiting a turn's disk", partial(_limit_disk, attempt, workspaces))


async def drop_oversized_workspace(attempt: Attempt, cache: Cache, workspaces: Workspaces) -> None:
    """The ignored files that failed this turn must not fail the session's next turn too."""
    report, cut = attempt.report, attempt.report.cut
    ended_check = report.check_is_due and isinstance(cut, Fail) and isinstance(cut.error, DiskLimitExceeded)
    if ended_check or ending_so_far(report).outcome.error_code == DiskLimitExceeded.code:
        with boundary("deleting a workspace that is past max_session_disk_bytes"):
            async with cache.using(attempt.claim.session, attempt.claim.incarnation):
                await workspaces.forget(attempt.claim.session)
                if attempt.grant.home:
                    attempt.save_again = None  # It would store that there is no transcript.
                    await in_thread(homes.delete, attempt.grant.home)


async def _limit_duration(attempt: Attempt, limit_ms: int) -> None:
    claim, held = attempt.claim, attempt.held
    deadline = time.monotonic() + (limit_ms - max(0, claim.running_ms - claim.held_ms)) / 1000
    while (left := deadline + held.seconds - time.monotonic()) > 0 or held.is_running:
        await asyncio.sleep(max(left, _HELD_POLL_SECONDS) if held.is_running else left)
    attempt.inbox.put(Fail(DurationExceeded(f"the turn ran for {limit_ms} ms, which is its max_duration_ms")))


async def _limit_disk(attempt: Attempt, workspaces: Workspaces) -> NoReturn:
    limit, pause = attempt.settings.max_session_disk_bytes, _DISK_SECONDS
    while True:
        await asyncio.sleep(pause)
        began = time.monotonic()
        with boundary("measuring a turn's disk"):
            used = await asyncio.shield(_disk_used(attempt, workspaces))  # The turn's end does not wait for `du`.
            if used > limit:
                message = (
                    f"the turn's workspace and temporary files take {used} bytes, and max_session_disk_bytes is "
                    f"{limit}; its ignored files are dropped. Have it write less, or raise the limit"
                )
                attempt.inbox.put(Fail(DiskLimitExceeded(message)))
        pause = max(_DISK_SECONDS, _DISK_REST * (time.monotonic() - began))


async def _disk_used(attempt: Attempt, workspaces: Workspaces) -> int:
    folders = [folder for folder in (attempt.grant.home, *(job.scratch for job in attempt.jobs)) if folder]
    return await in_thread(lambda: sum(map(disk_usage, folders))) + await workspaces.size(attempt.claim.session)
