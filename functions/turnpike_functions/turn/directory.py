"""The directory that a turn works in: one that its caller named, or the session's workspace."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from turnpike_core.contract.turns import TurnWarning
from turnpike_core.errors import CwdNotFound, DiskFull
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.threads import detached, in_thread
from turnpike_core.snapshots import Snapshot
from turnpike_core.store.keys import blob_prefix
from turnpike_core.values.text import quoted
from turnpike_functions.hosts.base import Job
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.checkpoints import despite_blob_outage
from turnpike_functions.turn.files import sent_files
from turnpike_functions.turn.resolve import ResolvedTurn
from turnpike_functions.warm import WarmPool
from turnpike_functions.workspaces import Workspace, Workspaces

_MOUNT_SECONDS = 60


class Directory(NamedTuple):
    path: Path
    workspace: Workspace | None = None


@asynccontextmanager
async def working_directory(
    attempt: Attempt, turn: ResolvedTurn, workspaces: Workspaces, warm: WarmPool
) -> AsyncIterator[Directory]:
    """A workspace is brought up to date, set up and given the request's files on entry, and released on exit."""
    if turn.sticky_cwd and turn.sticky_cwd != turn.named_cwd:
        await _existing(turn.sticky_cwd, attempt)
    if turn.named_cwd:
        yield Directory(await _existing(turn.named_cwd, attempt))
        return
    warnings: list[TurnWarning] = []
    async with AsyncExitStack() as on_exit:
        on_exit.callback(attempt.report.warnings.extend, warnings)
        try:
            workspace = await _open(attempt, turn, workspaces, warnings)
            on_exit.push_async_callback(_release, attempt, workspace)
            if not (path := await in_thread(workspace.directory, turn.subdir)):
                raise CwdNotFound(f"the workspace that cwd is routed to has no directory {quoted(turn.subdir)}")
            if turn.spec.files:
                await on_exit.enter_async_context(sent_files(attempt, turn, workspace, warm))
        except BaseException:
            await warm.discard(attempt.claim.session)  # The next turn may replace the directory under a warm agent.
            raise
        yield Directory(path, workspace)


async def _existing(cwd: str, attempt: Attempt) -> Path:
    where = f"on handler {attempt.settings.process_name} (pool {attempt.settings.pool})"
    job = Job(attempt.host)  # A `cwd` must lie in what every job sees.
    try:
        async with asyncio.timeout(_MOUNT_SECONDS):
            exists = await detached(lambda: os.path.isdir(job.shown(Path(cwd))))  # noqa: PTH112 (long names raise)
    except TimeoutError:
        raise CwdNotFound(
            f"cwd {quoted(cwd, 1000)} did not answer within {_MOUNT_SECONDS:g} s {where}; check its mount"
        ) from None
    except OSError:
        raise CwdNotFound(
            f"cwd {quoted(cwd, 1000)} is outside the sandbox {where}; the operator can add it to sandbox_mounts, "
            "or omit cwd to use a workspace"
        ) from None
    if not exists:
        raise CwdNotFound(
            f"cwd {quoted(cwd, 1000)} does not exist {where}; mount it there, or omit cwd to use a workspace"
        )
    return Path(cwd).absolute()


async def _open(attempt: Attempt, turn: ResolvedTurn, workspaces: Workspaces, warnings: list[TurnWarning]) -> Workspace:
    claim = attempt.claim
    stored = Snapshot.decode(claim.snapshot) if claim.snapshot else None
    prefix = blob_prefix(claim.session, claim.incarnation)
    held_in = (attempt.store, attempt.lease) if claim.format >= 2 else None
    try:
        async with attempt.new_job() as job:
            return await despite_blob_outage(
                lambda: workspaces.open(
                    claim.session,
                    prefix,
                    turn.source,
                    stored,
                    job,
                    held_in=held_in,
                    unscoped=claim.unscoped,
                    warnings=warnings,
                )
            )
    except DiskFull:
        await workspaces.forget(claim.session)  # Half of a copy must not keep the disk full.
        raise


async def _release(attempt: Attempt, workspace: Workspace) -> None:
    settings = attempt.settings
    with boundary("releasing a workspace"):
        if workspace.not_saved:
            moved = await in_thread(workspace.set_aside_if_over, settings.max_session_disk_bytes)
            workspace.warnings.append(_not_saved(settings.process_name, workspace.not_saved, moved))
        # What a check has written is in no snapshot, so the session's next turn here begins with a restore.
        await in_thread(workspace.release, attempt.report.saved and not attempt.report.check_is_due)


def _not_saved(handler: str, why: str, moved: Path | None) -> TurnWarning:
    advice = (
        f'it is over max_session_disk_bytes, so it was moved to "{moved}"; have the agent take from it what you need'
        if moved
        else "remove the cause, and the session's next turn there saves them"
    )
    return TurnWarning(
        code="work_not_saved",
        message=f"handler {handler} has the only copy of the latest changes to the workspace ({why}); {advice}",
    )
