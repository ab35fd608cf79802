"""All that a turn needs on this machine: its directory, its transcript and its agent's process."""

import asyncio
import os
import tempfile
from pathlib import Path

from turnpike_core.contract.turns import TurnWarning
from turnpike_core.errors import AgentStartFailed, CwdNotFound, DiskFull
from turnpike_core.runtime.threads import detached, in_thread
from turnpike_core.snapshots import Snapshot
from turnpike_core.store.keys import agent_of, blob_prefix
from turnpike_core.store.leases import Claim, Lease
from turnpike_core.values.text import quoted
from turnpike_functions import transcripts
from turnpike_functions.agents.base import Launch, Process
from turnpike_functions.cache import CacheEntry
from turnpike_functions.checkpoints import despite_blob_outage
from turnpike_functions.guard import ProcessTree
from turnpike_functions.parts import Parts
from turnpike_functions.plan import Plan
from turnpike_functions.transcripts import Mirror
from turnpike_functions.warm import Started
from turnpike_functions.workspaces import Workspace

_MOUNT_SECONDS = 60


class Stage:
    """`set` may be cancelled or fail at any point; `strike` clears away whatever it got to."""

    def __init__(self, parts: Parts, lease: Lease, claim: Claim) -> None:
        self.workspace: Workspace | None = None
        self.started: Started | None = None
        self.was_warm = False
        self.warnings: list[TurnWarning] = []
        """For the turn's reply. It is complete once the stage has been struck."""
        self._paused = False
        self._parts, self._lease, self._claim = parts, lease, claim
        self._agent = parts.agents[agent_of(claim.session)]
        self._setup: ProcessTree | None = None

    async def set(self, plan: Plan, entry: CacheEntry) -> tuple[Launch, Process, Mirror]:
        """Bring workspace and transcript up to date, and have an agent ready for its prompt."""
        self.started = await self._parts.warm.take(self._claim.session, self._claim.last_lease)
        self.renewed()
        launch = plan.launch(await self._directory(plan))
        warm = self.started
        if warm and warm.process and warm.process.suits(launch) and await in_thread(warm.mirror.begin_turn):
            self.was_warm = True
            return launch, warm.process, warm.mirror
        await self.end_agent()
        entry.note(plan.native_id)
        mirror = await self._restore(plan.native_id)
        return launch, await self._start(launch, mirror), mirror

    def renewed(self) -> None:
        for tree in (self._setup, self.started.tree if self.started and not self._paused else None):
            if tree:
                tree.allow_until(self._lease.deadline)

    async def commands(self) -> list[str]:
        return await self.started.tree.commands() if self.started else []

    async def rest_agent(self, *, keep: bool) -> None:
        """Pause the agent if it is to be kept for the next turn, and else end it."""
        if keep and self.started and self._parts.warm.capacity:
            self._paused = True
            self.started.tree.park()
        else:
            await self.end_agent()

    async def end_agent(self) -> None:
        if self.started:
            await self.started.end()
            self.started = None

    async def strike(self, *, saved: bool) -> None:
        """After a saved turn, an agent that was not ended is kept for the next."""
        if saved and self.started:
            self._parts.warm.park(self._claim.session, self._lease.token, self.started)
            self.started = None
        await self.end_agent()
        if workspace := self.workspace:
            self.workspace = None
            if workspace.not_saved:
                moved = await in_thread(workspace.set_aside_if_over, self._parts.settings.max_session_disk_bytes)
                self.warnings.append(_not_saved(self._parts.name, workspace.not_saved, moved))
            await in_thread(workspace.release, saved)

    async def _directory(self, plan: Plan) -> Path:
        if plan.sticky_cwd and plan.sticky_cwd != plan.cwd:
            await self._existing(plan.sticky_cwd)
        if plan.cwd:
            return await self._existing(plan.cwd)
        claim, workspaces = self._claim, self._parts.workspaces
        stored = Snapshot.decode(claim.snapshot) if claim.snapshot else None
        prefix, setup = blob_prefix(claim.session, claim.incarnation), self._parts.guard.new_tree()
        self._setup = setup
        self.renewed()
        try:
            self.workspace = await despite_blob_outage(
                lambda: workspaces.open(
                    claim.session, prefix, plan.source, stored, setup, unscoped=claim.unscoped, warnings=self.warnings
                )
            )
        except DiskFull:
            await workspaces.forget(claim.session)  # half of a copy must not keep the disk full
            raise
        finally:
            self._setup = None
            await setup.end()
        if not await in_thread(os.path.isdir, directory := self.workspace.path / plan.subdir):
            raise CwdNotFound(f"the workspace that cwd is routed to has no directory {quoted(plan.subdir)}")
        return directory

    async def _existing(self, cwd: str) -> Path:
        where = f"on handler {self._parts.name} (pool {self._parts.settings.pool})"
        try:
            async with asyncio.timeout(_MOUNT_SECONDS):
                exists = await detached(lambda: os.path.isdir(cwd))  # noqa: PTH112 (`Path` raises for a long name)
        except TimeoutError:
            raise CwdNotFound(
                f"cwd {quoted(cwd, 1000)} did not answer within {_MOUNT_SECONDS:g} s {where}; check its mount"
            ) from None
        if not exists:
            raise CwdNotFound(
                f"cwd {quoted(cwd, 1000)} does not exist {where}; mount it there, or omit cwd to use a workspace"
            )
        return Path(cwd).absolute()

    async def _restore(self, native_id: str | None) -> Mirror:
        claim, limit = self._claim, self._parts.settings.max_transcript_bytes
        if native_id is None:
            return Mirror(self._agent, None, {}, limit)
        await transcripts.restore(self._agent, self._parts.store.transcripts, claim.session, native_id, claim.manifest)
        return await in_thread(Mirror, self._agent, native_id, claim.manifest, limit)

    async def _start(self, launch: Launch, mirror: Mirror) -> Process:
        scratch = Path(await in_thread(lambda: tempfile.mkdtemp(prefix="", dir=self._parts.scratch)))
        self.started = started = Started(self._parts.guard.new_tree(), scratch, mirror)
        self.renewed()
        seconds = self._parts.settings.idle_seconds
        try:
            async with asyncio.timeout(seconds):
                started.process = await self._agent.start(launch, started.tree, scratch)
        except TimeoutError:
            raise AgentStartFailed(f"{self._agent.contract.title} did not start within {seconds:g} s") from None
        return started.process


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
