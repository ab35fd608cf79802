"""Turns as handlers meet them. After the claim, every write is checked against the lease."""

import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Literal

from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import Outcome, Record, TurnSpec, TurnWarning
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import LeaseLost, StoredDataDamaged, StoreFull
from turnpike_core.runtime.boundaries import report
from turnpike_core.runtime.retries import FOREVER, Backoff
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import milliseconds, new_attempt_id, outcome_bytes, parse_record, reading, summary
from turnpike_core.store.fleet import Presence
from turnpike_core.store.keys import SessionKey, TurnKey, blob_prefix, is_blob_prefix
from turnpike_core.store.transcripts import Manifest, TranscriptChange, parse_manifest
from turnpike_core.telemetry.tracing import Trace
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject


@dataclass
class Lease:
    turn: TurnKey
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    deadline: float = 0
    """By `time.monotonic()`, and never later than the deadline in Redis."""
    batches: int = 0
    checkpoints: int = 0


@dataclass(frozen=True)
class Preview:
    """A queued turn as it is stored, for a handler to see whether it understands all of it."""

    format: int
    release: str
    """The version of the relay that admitted it; empty for the first release, which did not note that."""
    spec: object
    """The `TurnSpec` as JSON's values; None if it is not JSON."""
    workspace: str | None
    snapshot: str | None
    refused_by: tuple[str, ...]
    """The handlers whose login the model's API has refused in this turn, if that is why it is queued."""
    since: int


@dataclass(frozen=True)
class Offer:
    """What decides whether a handler may take a turn that was offered to it ahead of the work queue."""

    agents: list[str]
    spare_slots: int


@dataclass(frozen=True)
class Claim:
    """A turn and its session, as they were when the lease was given."""

    turn_id: str
    session: SessionKey
    spec: TurnSpec
    record: Record
    incarnation: str
    last_lease: str | None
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
    feed_bytes: int
    warnings: list[TurnWarning]
    """Like the three before it, from the handlers that had this turn earlier."""
    refused_by: tuple[str, ...]
    trace: Trace


class RolledBack(Exception):
    """Redis has lost a checkpoint that it had acknowledged. Store the whole transcript again."""


class Leases:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db = database
        self._seconds = settings.lease_seconds

    async def preview(self, turn: TurnKey) -> Preview | None:
        """None if the turn is not queued."""
        reply, spec = await self._db.run("preview", {"turn": turn})
        if reply["answer"] != "queued":
            return None
        stored = None
        with suppress(ValueError, RecursionError):
            stored = jsonio.loads(spec)
        return Preview(
            format=reply["format"],
            release=reply.get("release", ""),
            spec=stored,
            workspace=reply.get("workspace"),
            snapshot=reply.get("snapshot"),
            refused_by=tuple(reply.get("refused_by", "").split()),
            since=reply["since"],
        )

    async def claim(
        self, lease: Lease, preview: Preview, handler: str, name: str, offer: Offer | None = None
    ) -> tuple[Claim | Literal["gone", "not_now"], Effects]:
        """A turn whose stored data is damaged can never run, so it is settled here, and is then gone."""
        args = {
            "turn": lease.turn,
            "since": preview.since,
            "format": preview.format,
            "token": lease.token,
            "handler": handler,
            "handler_name": name,
            "lease_ms": milliseconds(self._seconds),
            "offer": offer and asdict(offer),
        }
        lease.deadline = time.monotonic() + self._seconds
        reply, _ = await self._db.run("claim", args)
        if reply["answer"] != "claimed":
            return reply["answer"], Effects.of(reply)
        try:
            with reading("the turn's request or its session"):
                return _claim(preview, reply), Effects.of(reply)
        except StoredDataDamaged as error:
            report(f"claiming turn {lease.turn}", error)
            return "gone", await self.settle(lease, Outcome().failed(error))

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
        args = {"batch": lease.batches + 1, "raw": len(raw), "attempt_id": new_attempt_id()}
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
        args = {
            "summary": summary(outcome),
            "batches": lease.batches,
            "checkpoints": checkpoints,
            "attempt_id": new_attempt_id(),
        }
        return Effects.of(await self._write("settle", lease, args, outcome_bytes(outcome), replicated=True))

    async def requeue(
        self, lease: Lease, spent: Outcome, refused_by: Sequence[str] = ()
    ) -> Effects | Literal["stopped", "not_resumable"]:
        """`refused_by` is given when the reason is that the model's API refused the login, as `spent` says."""
        carried = {"warnings": jsonio.dumps([dict(warning) for warning in spent.warnings]).decode()}
        carried |= {"refused_by": " ".join(refused_by), "refusal": spent.result[:2000]} if refused_by else {}
        args = {"summary": summary(spent), "carried": carried, "attempt_id": new_attempt_id()}
        reply = await self._write("requeue", lease, args, replicated=True)
        return Effects.of(reply) if reply["answer"] == "ok" else reply["answer"]

    async def _write(
        self, name: str, lease: Lease, args: JsonObject, *blobs: bytes, replicated: bool = False
    ) -> JsonObject:
        args = args | {"turn": lease.turn, "token": lease.token}
        # Work that has been paid for is worth waiting one lease for Redis to have room.
        reply, _ = await Backoff(0.1, 0.25, self._seconds).retry(
            lambda: self._db.run(name, args, *blobs, patience=FOREVER, replicated=replicated), StoreFull
        )
        if reply["answer"] == "lease_lost":
            raise LeaseLost(f"the lease of turn {lease.turn} was revoked")
        if reply["answer"] == "rolled_back":
            raise RolledBack
        return reply


def _claim(preview: Preview, reply: JsonObject) -> Claim:
    turn, session = reply["turn"], reply["session"]
    if not is_blob_prefix(blob_prefix(turn["session"], session["life"])):
        raise ValueError("the names that become paths are damaged")
    return Claim(
        turn_id=turn["turn_id"],
        session=turn["session"],
        spec=TurnSpec.model_validate(preview.spec),
        record=parse_record(reply["record"]),
        incarnation=session["life"],
        last_lease=session.get("version"),
        unscoped="version" in session and "scoped" not in session,
        manifest=parse_manifest(reply["manifest"]),
        snapshot=preview.snapshot,
        workspace=WorkspaceSource.model_validate_json(preview.workspace) if preview.workspace else None,
        subdir=session.get("subdir", ""),
        continuing="prompted" in turn,
        turns_used=int(turn.get("turns_used", 0)),
        running_ms=int(turn.get("running_ms", 0)),
        feed_bytes=int(turn.get("feed_bytes", 0)),
        warnings=[TurnWarning(**warning) for warning in jsonio.loads(turn.get("warnings", "[]"))],
        refused_by=preview.refused_by,
        trace=Trace.within(turn),
    )
