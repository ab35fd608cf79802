"""What a turn needs besides, if its host is a sandbox. On the local host these steps do nothing."""

from pathlib import Path

from turnpike_core.errors import AgentCrashed, AgentIdle, AgentStartFailed, TranscriptNotSaved, TranscriptTooLarge
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import in_thread
from turnpike_functions.agents.driver import Driver
from turnpike_functions.transcripts import homes
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.ending import ending_so_far
from turnpike_functions.turn.report import Unforeseen

_MAY_COME_FROM_JUNK = (AgentStartFailed, AgentCrashed, AgentIdle, TranscriptNotSaved, TranscriptTooLarge, Unforeseen)


async def driver_on_host(attempt: Attempt, driver: Driver) -> Driver:
    if not attempt.host.isolates:
        return driver
    spec, home = attempt.claim.spec, attempt.settings.homes_dir / attempt.claim.session
    attempt.grant.home = home
    await in_thread(attempt.host.shield)  # If the cache was deleted, a restore would put links in an unshielded one.
    with boundary(f"deleting the home {home}"):
        await in_thread(homes.delete_if_spoilt, home)
    return await driver.granting(attempt.grant, home, driver.entry.contract.config_model.parse(spec.config), spec.live)


async def mark_spoilt_home(attempt: Attempt) -> None:
    """What a sandbox has left in its home must not fail the session's next turn too."""
    code = ending_so_far(attempt.report).outcome.error_code
    failed = isinstance(attempt.report.failure, _MAY_COME_FROM_JUNK)
    if attempt.grant.home and (failed or any(code == kind.code for kind in _MAY_COME_FROM_JUNK)):
        with boundary("marking a home to be replaced"):
            await in_thread(homes.mark_spoilt, attempt.grant.home)


async def mounted_directories(attempt: Attempt) -> tuple[object, ...]:
    """A sandbox keeps the directories and files that it began with, even if they have since been replaced.

    Its mounts keep their inodes' numbers from being used again.
    """
    grant = attempt.grant
    paths = (grant.home, grant.workspace, grant.set_aside, *grant.needs.programs)
    return await in_thread(lambda: tuple(map(_identity, paths))) if attempt.host.isolates else ()


def _identity(path: Path | None) -> tuple[int, int] | None:
    return ((status := path.stat()).st_dev, status.st_ino) if path and path.exists() else None
