"""Turns as handlers meet them. After the claim, every write is checked against the lease."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from turnpike_core import jsonio
from turnpike_core.contract.turns import Outcome, Record, TurnSpec
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import LeaseLost, StoreFull
from turnpike_core.jsonio import JsonObject
from turnpike_core.settings import Settings
from turnpike_core.store.database import FOREVER, Database
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import milliseconds, outcome_bytes, parse_record, seed, summary
from turnpike_core.store.fleet import Presence
from turnpike_core.store.keys import FORMAT, SessionKey, TurnKey
from turnpike_core.store.transcripts import Manifest, TranscriptChange, parse_manifest
from turnpike_core.tracing import Trace


@dataclass
class Lease:
    turn: TurnKey
    token: str = field(default_factory=seed)
    deadline: float = 0
    """By `time.monotonic()`, and never later than the deadline in Redis."""
    batches: int = 0
    checkpoints: int = 0


@dataclass(frozen=True)
class Claim:
    """A turn and its session, as they were when the lease was given."""

    turn_id: str
    session: SessionKey
    spec: TurnSpec
    record: Record
    life: str
    version: str | None
    """The lease that last prompted an agent for this session."""
    unscoped: bool
    """Whether it first ran under a release that kept the workspaces of all deployments in one folder."""
    manifest: Manifest
    snapshot: str | None
    workspace: WorkspaceSource | None
    """The last that any of the session's turns asked for."""
    subdir: str
    continuing: bool
    turns_used: int
    running_ms: int
    trace: Trace


class RolledBack(Exception):
    """Redis has lost a checkpoint that it had acknowledged. Store the whole transcript again."""


class Leases:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db = database
        self._seconds = settings.lease_seconds

    async def claim(self, lease: Lease, handler: str, name: str) -> tuple[Claim | Literal["gone", "too_new"], Effects]:
        args = {
            "turn": lease.turn,
            "token": lease.token,
            "handler": handler,
            "handler_name": name,
            "lease_ms": milliseconds(self._seconds),
            "format": FORMAT,
        }
        lease.deadline = time.monotonic() + self._seconds
        reply, spec = await self._db.run("claim", args)
        if reply["answer"] != "claimed":
            return reply["answer"], Effects.of(reply)
        turn, session = reply["turn"], reply["session"]
        claim = Claim(
            turn_id=turn["turn_id"],
            session=turn["session"],
            spec=TurnSpec.model_validate(jsonio.loads(spec)),
            record=parse_record(reply["record"]),
            life=session["life"],
            version=session.get("version"),
            unscoped="version" in session and "scoped" not in session,
            manifest=parse_manifest(reply["manifest"]),
            snapshot=session.get("snapshot"),
            workspace=WorkspaceSource.model_validate_json(session["workspace"]) if "workspace" in session else None,
            subdir=session.get("subdir", ""),
            continuing="prompted" in turn,
            turns_used=int(turn.get("turns_used", 0)),
            running_ms=int(turn.get("running_ms", 0)),
            trace=Trace.within(turn),
        )
        return claim, Effects.of(reply)

    async def renew(self, leases: Iterable[Lease], handler: Presence) -> dict[str, Literal["ok", "stop", "lost"]]:
        """Extend the leases, and say that the handler is there. The answers are by token."""
        leases = list(leases)
        args = {
            "leases": {lease.token: lease.turn for lease in leases},
            "lease_ms": milliseconds(self._seconds),
            "handler": handler.id,
            "pool": handler.pool,
            "presence": handler.model_dump_json(),
        }
        deadline = time.monotonic() + self._seconds
        reply, _ = await self._db.run("renew", args, patience=0, urgent=True)
        for lease in leases:
            if reply["answers"][lease.token] != "lost":
                lease.deadline = deadline
        return dict(reply["answers"])

    async def prompted(self, lease: Lease, *, model: str, cwd: str, subdir: str, new_conversation: bool) -> bool:
        """Whether the agent may now be given the prompt; it may not if the turn was stopped."""
        args = {"model": model, "cwd": cwd, "subdir": subdir, "new_conversation": new_conversation}
        reply = await self._write("prompted", lease, args, replicated=True)
        return bool(reply["answer"] == "ok")

    async def append(self, lease: Lease, raw: Sequence[bytes], frames: Sequence[bytes]) -> Effects:
        args = {"batch": lease.batches + 1, "raw": len(raw), "seed": seed()}
        reply = await self._write("append", lease, args, *raw, *frames)
        lease.batches += 1
        return Effects.of(reply)

    async def checkpoint(self, lease: Lease, change: TranscriptChange, snapshot: str | None, has_prompt: bool) -> None:
        args = change.args() | {"number": lease.checkpoints + 1, "snapshot": snapshot, "has_prompt": has_prompt}
        await self._write("checkpoint", lease, args, *change.chunks)
        lease.checkpoints += 1

    async def settle(self, lease: Lease, outcome: Outcome) -> Effects:
        # Only a success depends on its checkpoints having survived.
        checkpoints = 0 if outcome.is_error else lease.checkpoints
        args = {"summary": summary(outcome), "batches": lease.batches, "checkpoints": checkpoints, "seed": seed()}
        return Effects.of(await self._write("settle", lease, args, outcome_bytes(outcome), replicated=True))

    async def requeue(self, lease: Lease, spent: Outcome) -> Effects | Literal["stopped", "not_resumable"]:
        reply = await self._write("requeue", lease, {"summary": summary(spent), "seed": seed()}, replicated=True)
        return Effects.of(reply) if reply["answer"] == "ok" else reply["answer"]

    async def _write(
        self, name: str, lease: Lease, args: JsonObject, *blobs: bytes, replicated: bool = False
    ) -> JsonObject:
        args = args | {"turn": lease.turn, "token": lease.token}
        give_up = time.monotonic() + self._seconds
        while True:
            try:
                reply, _ = await self._db.run(name, args, *blobs, patience=FOREVER, replicated=replicated)
                break
            except StoreFull:  # paid work is worth waiting one lease for room
                if time.monotonic() > give_up:
                    raise
                await asyncio.sleep(0.25)
        if reply["answer"] == "lease_lost":
            raise LeaseLost(f"the lease of turn {lease.turn} was revoked")
        if reply["answer"] == "rolled_back":
            raise RolledBack
        return reply
