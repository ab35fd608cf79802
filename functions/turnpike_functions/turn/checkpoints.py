"""Saving a turn as it goes: its transcript and its workspace, always together."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import TypeVar

from turnpike_core.contract.inputs import Answered
from turnpike_core.errors import BlobsUnavailable, LeaseLost, TranscriptNotSaved, WorkspaceFailed, WorkspaceTooLarge
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.retries import Backoff
from turnpike_core.runtime.tasks import within
from turnpike_core.runtime.threads import in_thread
from turnpike_core.snapshots import Snapshot
from turnpike_core.store.keys import TurnKey
from turnpike_core.store.leases import Lease, Leases, RolledBack
from turnpike_core.store.transcripts import TranscriptChange
from turnpike_functions.agents.protocol import AgentProtocol
from turnpike_functions.transcripts.mirror import Mirror, TranscriptGrowth
from turnpike_functions.workspaces import Workspace

log = logging.getLogger(__name__)
T = TypeVar("T")

_FIRST_SECONDS = 0.25  # Checkpoints come this often until one has the prompt, as only then can the turn be continued.
_INTERVAL = 1.0
_AWAITED_SECONDS = 0.1
_MARK_SECONDS = 3  # An agent writes a message to its transcript a moment after it prints it.
_SLOW_SAVE_SECONDS = 20
_BLOB_SECONDS = 300
_CHECK_SECONDS = 2


@dataclass
class _Awaited:
    mark: bytes
    since: float = field(default_factory=time.monotonic)
    is_stored: bool = False
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class Checkpoints:
    def __init__(
        self,
        leases: Leases,
        lease: Lease,
        agent: AgentProtocol,
        mirror: Mirror,
        workspace: Workspace | None,
        may_have_acted: Callable[[], bool],
        answered: Answered | None,
    ) -> None:
        self._leases, self._lease, self._agent = leases, lease, agent
        self._mirror, self._workspace, self._may_have_acted = mirror, workspace, may_have_acted
        self._has_prompt = False
        self._denied = answered.input.input_id if answered and answered.answer.decision == "deny" else None
        self._snapshot: Snapshot | None = None
        self._marks: dict[TurnKey, tuple[bytes, ...]] = {}
        self._delivered: set[TurnKey] = set()
        self._awaited: _Awaited | None = None
        self._woken, self._is_stopped = asyncio.Event(), False

    async def run(self) -> None:
        """Save every so often, until `stop`. A cancellation would leave a write's outcome unknown."""
        await self._check_blobs()
        pause, said = _FIRST_SECONDS, ""
        while True:
            await within(pause, self._woken)
            if self._is_stopped:
                return
            self._woken.clear()
            started = time.monotonic()
            try:
                await self._save_so_far()
            except WorkspaceFailed as error:  # The cause may pass, as when a large download is deleted again.
                if error.code != said:
                    log.warning("a checkpoint was skipped: %s", said := error.code)
            usual = _INTERVAL if self._has_prompt else _FIRST_SECONDS
            pause = max(_AWAITED_SECONDS if self._awaited else usual, time.monotonic() - started)

    def stop(self) -> None:
        self._is_stopped = True
        self._woken.set()

    def look_for(self, message: TurnKey, marks: tuple[bytes, ...]) -> None:
        """The checkpoint that gains one of the marks counts this steering message as delivered."""
        self._marks[message] = marks

    async def up_to(self, mark: bytes) -> bool:
        """Save now, and again until a checkpoint has the mark. False if the mark does not come, or saving fails."""
        self._awaited = awaited = _Awaited(mark)
        self._woken.set()
        try:
            await within(_SLOW_SAVE_SECONDS, awaited.is_over)
        finally:
            self._awaited = None
        return awaited.is_stored

    async def growth(self) -> TranscriptGrowth:
        """The transcript's growth, for the last save of a turn that did not succeed."""
        async with self._or_files_alone():
            return await self._growth()

    async def growth_up_to(self, mark: bytes | None) -> TranscriptGrowth:
        """The transcript's growth, once it has a successful turn's last message."""
        give_up = time.monotonic() + _MARK_SECONDS
        async with self._or_files_alone():
            while True:
                growth = await self._growth(final=True)
                if mark is None or await in_thread(self._mirror.has, mark, growth):
                    return growth
                if time.monotonic() > give_up:
                    raise TranscriptNotSaved(
                        "the agent finished, but its last message never reached its transcript, so the next turn would "
                        "not know of it; check the free space and the permissions of the handler's agent home"
                    )
                await asyncio.sleep(0.01)

    async def save(self, growth: TranscriptGrowth) -> None:
        """The turn's last save. If it fails, what fits has been stored, and the rest is kept on this machine."""
        try:
            await self._save(growth)
        except LeaseLost:
            raise
        except Exception as error:
            if isinstance(error, WorkspaceTooLarge):
                await self._salvage(growth)
            if self._workspace:
                await self._workspace.keep_unsaved(error)
            raise

    @asynccontextmanager
    async def _or_files_alone(self) -> AsyncIterator[None]:
        """A transcript that cannot be stored does not cost the files too."""
        try:
            yield
        except Exception as error:
            if self._workspace:
                await self._salvage(TranscriptGrowth(TranscriptChange()))
                await self._workspace.keep_unsaved(error)
            raise

    async def _salvage(self, growth: TranscriptGrowth) -> None:
        with boundary("saving what fits of a turn"):  # The caller is told of the failure that led here.
            await self._save(growth, what_fits=True)

    async def _check_blobs(self) -> None:
        """A store that is slow to answer must not hold up the first checkpoint; the next snapshot asks again."""
        if self._workspace:
            with suppress(BlobsUnavailable, TimeoutError):
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._workspace.check_blobs()

    async def _growth(self, *, whole: bool = False, final: bool = False) -> TranscriptGrowth:
        growth = await in_thread(self._mirror.growth, self._agent.native_id, whole=whole, final=final)
        # An agent makes a new conversation's file before it writes any message to it, and cannot resume from that.
        if growth.change.replace and not (whole or final or await self._holds_prompt(growth)):
            return TranscriptGrowth(TranscriptChange())
        return growth

    async def _save_so_far(self) -> None:
        awaited, began = self._awaited, time.monotonic()
        growth = await self._growth()
        if not awaited:
            return await self._save(growth)
        has_mark = await in_thread(self._mirror.has, awaited.mark, growth)
        try:
            await self._save(growth)
            awaited.is_stored = has_mark and self._has_prompt
        finally:
            if has_mark or began > awaited.since + _MARK_SECONDS:
                awaited.is_over.set()

    async def _save(self, growth: TranscriptGrowth, *, what_fits: bool = False) -> None:
        """`growth` is read before the snapshot, so the conversation never tells of work that the files lack."""
        workspace, snapshot = self._workspace, None
        if workspace and (workspace.unsaved or self._may_have_acted()):
            snapshot = await workspace.snapshot(what_fits=what_fits)
        if not growth and not snapshot:
            self._mirror.stored(growth)
            return
        self._snapshot = snapshot or self._snapshot
        try:
            await self._write(growth, snapshot)
        except RolledBack:
            await self.save_whole()
        if workspace and snapshot:
            await workspace.stored(snapshot)

    async def save_whole(self) -> None:
        log.warning("Redis has lost a checkpoint; storing the whole transcript again")
        growth = await self._growth(whole=True)
        growth.change.replace = True
        await self._write(growth, self._snapshot)

    async def _write(self, growth: TranscriptGrowth, snapshot: Snapshot | None) -> None:
        self._has_prompt = self._has_prompt or await self._holds_prompt(growth)
        # A whole transcript follows a rollback of Redis, which may have lost deliveries too.
        sought = [item for item in self._marks.items() if growth.change.replace or item[0] not in self._delivered]
        delivered = await in_thread(self._gained, sought, growth) if sought else []
        files = snapshot.model_dump_json() if snapshot else None
        await self._leases.checkpoint(self._lease, growth.change, files, self._has_prompt, delivered, self._denied)
        self._mirror.stored(growth)
        self._delivered.update(delivered)

    def _gained(self, messages: list[tuple[TurnKey, tuple[bytes, ...]]], growth: TranscriptGrowth) -> list[TurnKey]:
        return [message for message, marks in messages if any(self._mirror.gains(mark, growth) for mark in marks)]

    async def _holds_prompt(self, growth: TranscriptGrowth) -> bool:
        mark = self._agent.prompt_mark
        return mark is not None and await in_thread(self._mirror.has, mark, growth)


async def despite_blob_outage(attempt: Callable[[], Awaitable[T]]) -> T:
    """Sit out a restart of NATS or a bad minute of S3, which would otherwise cost a turn its work."""
    return await Backoff(0.25, 5, _BLOB_SECONDS).retry(
        attempt, BlobsUnavailable, lambda error: log.warning("waiting for the blob store: %s", error)
    )
