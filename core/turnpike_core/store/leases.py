"""Turns as handlers meet them. After the claim, every write carries the lease's fencing token."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, Literal, NotRequired, TypedDict, Unpack

from turnpike_core.config.settings import Settings
from turnpike_core.contract.accounts import SpentBudget
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import LeaseLost, StoreFull, StoreUnavailable
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.retries import FOREVER, Backoff
from turnpike_core.store.claims import Claim, ClaimReply, Offer, Preview, claimed
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import (
    PARSE_ERRORS,
    Summary,
    damaged,
    milliseconds,
    new_attempt_id,
    outcome_bytes,
    summary,
)
from turnpike_core.store.fleet import Presence
from turnpike_core.store.keys import TurnKey
from turnpike_core.store.ledger import Reading, ReadingArgs
from turnpike_core.store.scripts import ScriptCall, none_without, script
from turnpike_core.store.transcripts import TranscriptArgs, TranscriptChange
from turnpike_core.values import jsonio

Renewal = Literal["ok", "stop", "mail", "lost"] | SpentBudget

_LAST_PIN_SECONDS = 1


@dataclass
class Lease:
    turn: TurnKey
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The fencing token. Redis refuses a write whose token is no longer the turn's."""
    deadline: float = 0
    """By `time.monotonic()`, and never later than the deadline in Redis."""
    batches: int = 0
    checkpoints: int = 0
    """How many batches of events and checkpoints Redis has acknowledged, by which a script detects a rollback."""
    readings: int = 0
    """How many readings of the meter have been sent, by which a script knows one that comes late."""

    def numbered(self, reading: Reading) -> ReadingArgs:
        self.readings += 1
        return reading.args(self.readings)


class RolledBack(Exception):
    """Redis has lost a checkpoint that it had acknowledged. Store the whole transcript again."""


@dataclass(frozen=True)
class Heartbeat:
    answers: dict[str, Renewal]
    """These are by fencing token."""
    must_drain: bool


@dataclass(frozen=True)
class WriteReply:
    answer: Literal["ok", "stopped", "not_resumable", "lease_lost", "rolled_back"]
    effects: Effects
    budget: SpentBudget | None = None


class _Carried(TypedDict):
    """What a turn's next handler needs to know of this one's part."""

    warnings: str
    refused_by: NotRequired[str]
    refusal: NotRequired[str]


@script("preview.lua")
def _preview(*, turn: TurnKey) -> Annotated[Preview | None, none_without("since")]: ...


@script("claim.lua")
def _claim(
    *,
    turn: TurnKey,
    token: str,
    since: int,
    handler: str,
    handler_name: str,
    lease_ms: int,
    offer: Offer | None,
    attempt_id: str,
) -> ClaimReply: ...


@script("renew.lua")
def _renew(*, leases: dict[str, TurnKey], lease_ms: int, handler: str, pool: str, presence: str) -> Heartbeat: ...


@script("prompted.lua")
def _prompted(
    *, turn: TurnKey, token: str, model: str, cwd: str, subdir: str, new_conversation: bool
) -> WriteReply: ...


@script("append.lua")
def _append(*events: bytes, turn: TurnKey, token: str, batch: int, raw: int, attempt_id: str) -> WriteReply: ...


@script("checkpoint.lua")
def _checkpoint(
    *chunks: bytes,
    turn: TurnKey,
    token: str,
    number: int,
    snapshot: str | None,
    has_prompt: bool,
    delivered: Sequence[TurnKey],
    denied: str | None,
    attempt_id: str,
    **transcript: Unpack[TranscriptArgs],
) -> WriteReply: ...


@script("pin.lua")
def _pin(*, turn: TurnKey, token: str, blob: str) -> WriteReply: ...


@script("spend.lua")
def _spend(*, turn: TurnKey, token: str, reading: ReadingArgs) -> WriteReply: ...


@script("succeeded.lua")
def _succeeded(
    outcome: bytes,
    /,
    *,
    turn: TurnKey,
    token: str,
    summary: Summary,
    reading: ReadingArgs,
    checkpoints: int,
    attempt_id: str,
) -> WriteReply: ...


@script("settle.lua")
def _settle(
    outcome: bytes,
    /,
    *,
    turn: TurnKey,
    token: str,
    summary: Summary,
    reading: ReadingArgs,
    batches: int,
    checkpoints: int,
    attempt_id: str,
) -> WriteReply: ...


@script("requeue.lua")
def _requeue(
    *, turn: TurnKey, token: str, summary: Summary, reading: ReadingArgs, carried: _Carried, attempt_id: str
) -> WriteReply: ...


class Leases:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db = database
        self._seconds = settings.lease_seconds

    async def preview(self, turn: TurnKey) -> Preview | None:
        """None if the turn is not queued."""
        return await self._db.run(_preview(turn=turn))

    async def claim(
        self, lease: Lease, preview: Preview, handler: str, name: str, offer: Offer | None = None
    ) -> tuple[Claim | Literal["gone", "not_now"], Effects]:
        """A turn whose stored data is damaged can never run, so it is settled here, and is then gone."""
        call = _claim(
            turn=lease.turn,
            token=lease.token,
            since=preview.since,
            handler=handler,
            handler_name=name,
            lease_ms=milliseconds(self._seconds),
            offer=offer,
            attempt_id=new_attempt_id(),
        )
        lease.deadline = time.monotonic() + self._seconds
        reply = await self._db.run(call)
        if reply.answer != "claimed":
            return reply.answer, reply.effects
        try:
            return claimed(preview, reply), reply.effects
        except PARSE_ERRORS:
            error = damaged("the turn's request or its session")
            report(f"claiming turn {lease.turn}", error)
            return "gone", await self.settle(lease, Outcome().failed(error))

    async def renew(self, leases: Iterable[Lease], handler: Presence) -> Heartbeat:
        """Extend the leases, and record the handler's presence."""
        leases = list(leases)
        call = _renew(
            leases={lease.token: lease.turn for lease in leases},
            lease_ms=milliseconds(self._seconds),
            handler=handler.id,
            pool=handler.pool,
            presence=handler.model_dump_json(),
        )
        deadline = time.monotonic() + self._seconds
        reply = await self._db.run(call, patience=0, urgent=True)
        for lease in leases:
            if reply.answers[lease.token] != "lost":
                lease.deadline = deadline
        return reply

    async def prompted(self, lease: Lease, *, model: str, cwd: str, subdir: str, new_conversation: bool) -> bool:
        """Record that the agent is about to get the prompt. False if the turn was stopped, and must not get it."""
        call = _prompted(
            turn=lease.turn, token=lease.token, model=model, cwd=cwd, subdir=subdir, new_conversation=new_conversation
        )
        return (await self.write(lease, call, replicated=True)).answer == "ok"

    async def append(self, lease: Lease, raw: Sequence[bytes], frames: Sequence[bytes]) -> Effects:
        call = _append(
            *raw,
            *frames,
            turn=lease.turn,
            token=lease.token,
            batch=lease.batches + 1,
            raw=len(raw),
            attempt_id=new_attempt_id(),
        )
        reply = await self.write(lease, call)
        lease.batches += 1
        return reply.effects

    async def checkpoint(
        self,
        lease: Lease,
        change: TranscriptChange,
        snapshot: str | None,
        has_prompt: bool,
        delivered: Sequence[TurnKey] = (),
        denied: str | None = None,
    ) -> None:
        """`delivered` are the steering messages in this change, and `denied` the input whose denial is the prompt."""
        call = _checkpoint(
            *change.chunks,
            turn=lease.turn,
            token=lease.token,
            number=lease.checkpoints + 1,
            snapshot=snapshot,
            has_prompt=has_prompt,
            delivered=delivered,
            denied=denied,
            attempt_id=new_attempt_id(),
            **change.args(),
        )
        await self.write(lease, call)
        lease.checkpoints += 1

    @asynccontextmanager
    async def uploading(self, lease: Lease, blob: str) -> AsyncIterator[None]:
        """Upload a blob of format 2 in this block. Unless a checkpoint names it, it is deleted when the lease ends."""
        pin = _pin(turn=lease.turn, token=lease.token, blob=blob)
        await self.write(lease, pin)
        try:
            yield
        finally:  # If the lease was lost meanwhile, the upload may have ended after the deletion.
            with suppress(StoreUnavailable, TimeoutError):
                async with asyncio.timeout(_LAST_PIN_SECONDS):
                    await self._db.run(pin, patience=0)

    async def spend(self, lease: Lease, reading: Reading) -> tuple[SpentBudget | None, Effects]:
        """Returns the budget of the turn's account, if that is now spent."""
        reply = await self.write(lease, _spend(turn=lease.turn, token=lease.token, reading=lease.numbered(reading)))
        return reply.budget, reply.effects

    async def succeeded(self, lease: Lease, outcome: Outcome, reading: Reading) -> Outcome:
        """Store the agent's outcome ahead of the turn's check. Returns it without the turns that are now counted."""
        rest = outcome.replace(num_turns=0)
        call = _succeeded(
            outcome_bytes(rest),
            turn=lease.turn,
            token=lease.token,
            summary=summary(outcome),
            reading=lease.numbered(reading),
            checkpoints=lease.checkpoints,
            attempt_id=new_attempt_id(),
        )
        await self.write(lease, call, replicated=True)
        return rest

    async def settle(self, lease: Lease, outcome: Outcome, reading: Reading | None = None) -> Effects:
        """A turn whose stop has dropped a steering message is aborted, even if its agent finished first."""
        call = _settle(
            outcome_bytes(outcome),
            turn=lease.turn,
            token=lease.token,
            summary=summary(outcome),
            reading=lease.numbered(reading or Reading.of(outcome)),
            batches=lease.batches,
            checkpoints=0 if outcome.is_error else lease.checkpoints,  # Only a success depends on their survival.
            attempt_id=new_attempt_id(),
        )
        reply = await self.write(lease, call, replicated=True)
        return await self.settle(lease, outcome.aborted(), reading) if reply.answer == "stopped" else reply.effects

    async def requeue(
        self, lease: Lease, spent: Outcome, refused_by: Sequence[str] = (), reading: Reading | None = None
    ) -> Effects | Literal["stopped", "not_resumable"]:
        """If the model's API refused the login, `refused_by` names the handlers, and `spent.result` has its words."""
        carried = _Carried(warnings=jsonio.dumps([dict(warning) for warning in spent.warnings]).decode())
        if refused_by:
            carried["refused_by"], carried["refusal"] = " ".join(refused_by), spent.result[:2000]
        call = _requeue(
            turn=lease.turn,
            token=lease.token,
            summary=summary(spent),
            reading=lease.numbered(reading or Reading.of(spent)),
            carried=carried,
            attempt_id=new_attempt_id(),
        )
        reply = await self.write(lease, call, replicated=True)
        return reply.answer if reply.answer in ("stopped", "not_resumable") else reply.effects

    async def write(self, lease: Lease, call: ScriptCall[WriteReply], *, replicated: bool = False) -> WriteReply:
        """Run a script that needs the lease. Raises `LeaseLost` or `RolledBack` if that is its answer."""
        # Work that has been paid for is worth waiting one lease for Redis to have room.
        reply = await Backoff(0.1, 0.25, self._seconds).retry(
            lambda: self._db.run(call, patience=FOREVER, replicated=replicated), StoreFull
        )
        if reply.answer == "lease_lost":
            raise LeaseLost(f"the lease of turn {lease.turn} was revoked")
        if reply.answer == "rolled_back":
            raise RolledBack
        return reply
