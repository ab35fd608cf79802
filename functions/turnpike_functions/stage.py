"""All that a turn needs on this machine: its directory, its transcript and its agent's process."""

import asyncio
import os
import tempfile
from pathlib import Path

from turnpike_core.contract.turns import TurnWarning
from turnpike_core.errors import AgentStartFailed, CwdNotFound, DiskFull
from turnpike_core.snapshots import Snapshot
from turnpike_core.store.keys import agent_of, blob_prefix
from turnpike_core.store.leases import Claim, Lease
from turnpike_core.text import quoted
from turnpike_functions import transcripts
from turnpike_functions.agents.base import Launch, Process
from turnpike_functions.cache import Entry
from turnpike_functions.checkpoints import despite_blob_outage
from turnpike_functions.guard import Watch
from turnpike_functions.parts import Parts
from turnpike_functions.plan import Plan
from turnpike_functions.transcripts import Mirror
from turnpike_functions.warm import Started
from turnpike_functions.workspaces import Workspace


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
        self._setup: Watch | None = None

    async def set(self, plan: Plan, entry: Entry) -> tuple[Launch, Process, Mirror]:
        """Bring workspace and transcript up to date, and have an agent ready for its prompt."""
        self.started = await self._parts.warm.take(self._claim.session, self._claim.version)
        self.renewed()
        launch = plan.launch(await self._directory(plan))
        warm = self.started
        if warm and warm.process and warm.process.suits(launch) and warm.mirror.begin_turn():
            self.was_warm = True
            return launch, warm.process, warm.mirror
        await self.end_agent()
        entry.note(plan.native_id)
        mirror = await self._restore(plan.native_id)
        return launch, await self._start(launch, mirror), mirror

    def renewed(self) -> None:
        for watch in (self._setup, self.started.watch if self.started and not self._paused else None):
            if watch:
                watch.allow_until(self._lease.deadline)

    async def commands(self) -> list[str]:
        return await self.started.watch.commands() if self.started else []

    async def rest_agent(self, *, keep: bool) -> None:
        """Pause the agent if it is to be kept for the next turn, and else end it."""
        if keep and self.started and self._parts.warm.capacity:
            self._paused = True
            self.started.watch.park()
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
        if self.workspace:
            self.warnings += self.workspace.warnings
            self.workspace.release(clean=saved)
            self.workspace = None

    async def _directory(self, plan: Plan) -> Path:
        if plan.sticky_cwd:
            self._existing(Path(plan.sticky_cwd), plan.sticky_cwd)
        if plan.cwd:
            return self._existing(Path(plan.cwd), plan.cwd)
        claim = self._claim
        stored = Snapshot.model_validate_json(claim.snapshot) if claim.snapshot else None
        prefix, setup = blob_prefix(claim.session, claim.life), self._parts.guard.watch()
        self._setup = setup
        self.renewed()
        try:
            self.workspace = await despite_blob_outage(
                lambda: self._parts.workspaces.open(claim.session, prefix, plan.source, stored, setup)
            )
        except DiskFull:
            await self._parts.workspaces.forget(claim.session)  # half of a copy must not keep the disk full
            raise
        finally:
            self._setup = None
            await setup.end()
        if not (directory := self.workspace.path / plan.subdir).is_dir():
            raise CwdNotFound(f"the workspace that cwd is routed to has no directory {quoted(plan.subdir)}")
        return directory

    def _existing(self, path: Path, asked: str) -> Path:
        if not os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises for a name that is too long)
            raise CwdNotFound(
                f"cwd {quoted(asked, 1000)} does not exist on handler {self._parts.name} "
                f"(pool {self._parts.settings.pool}); mount it there, or omit cwd to use a workspace"
            )
        return path.absolute()

    async def _restore(self, native_id: str | None) -> Mirror:
        claim, limit = self._claim, self._parts.settings.max_transcript_bytes
        if native_id is None:
            return Mirror(self._agent, None, {}, limit)
        await transcripts.restore(self._agent, self._parts.store.transcripts, claim.session, native_id, claim.manifest)
        return await asyncio.to_thread(Mirror, self._agent, native_id, claim.manifest, limit)

    async def _start(self, launch: Launch, mirror: Mirror) -> Process:
        scratch = Path(tempfile.mkdtemp(prefix="", dir=self._parts.scratch))
        self.started = started = Started(self._parts.guard.watch(), scratch, mirror)
        self.renewed()
        seconds = self._parts.settings.idle_seconds
        try:
            async with asyncio.timeout(seconds):
                started.process = await self._agent.start(launch, started.watch, scratch)
        except TimeoutError:
            raise AgentStartFailed(f"{self._agent.contract.title} did not start within {seconds:g} s") from None
        return started.process
