"""What a handler learns of a turn: a preview while it is queued, and the rest with its claim."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import BeforeValidator

from turnpike_core.contract.inputs import Answered
from turnpike_core.contract.turns import Outcome, Record, TurnSpec, TurnWarning
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import (
    NONE_IF_DAMAGED,
    StoredRecord,
    Traced,
)
from turnpike_core.store.keys import SessionKey, blob_prefix, is_blob_prefix
from turnpike_core.store.scripts import LuaList, stored_as
from turnpike_core.store.transcripts import Manifest, StoredManifest
from turnpike_core.telemetry.tracing import Trace
from turnpike_core.values import jsonio


def _json_or_none(data: bytes) -> object:
    try:
        return jsonio.loads(data)
    except (ValueError, RecursionError):
        return None


@dataclass(frozen=True, kw_only=True)
class Preview:
    """A queued turn as it is stored, for a handler to see whether it understands all of it."""

    format: int
    release: str = ""
    """The version of the relay that admitted the turn; empty for the first release, which did not note that."""
    spec: Annotated[object, BeforeValidator(_json_or_none), stored_as("attached")]
    """The `TurnSpec`, parsed but not validated; None if it is not JSON."""
    cwd: str | None = None
    workspace: str | None = None
    snapshot: str | None = None
    refused_by: Annotated[tuple[str, ...], BeforeValidator(lambda names: names.split())] = ()
    """The handlers whose login the model's API has refused in this turn, if that is why the turn is queued."""
    since: int
    size: int = 0
    """The bytes of the stored `spec`."""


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
    """Whether the session first ran under a release that kept the workspaces of all deployments in one folder."""
    format: int
    """The format that the session is stored in."""
    borrowed_id: str | None
    """For a fork that has no conversation of its own yet, the native id of the one that `manifest` names."""
    moved: bool
    """Whether the conversation began in another session, and the agent has not been told so."""
    manifest: Manifest
    snapshot: str | None
    workspace: WorkspaceSource | None
    """The workspace that the session's turns last asked for."""
    subdir: str
    continuing: bool
    success: Outcome | None
    """The agent's outcome, if it has succeeded on another handler, so that only the turn's check is left."""
    answered: Answered | None
    has_mail: bool
    turns_used: int
    running_ms: int
    held_ms: int
    """The part of `running_ms` that was spent waiting for a person."""
    feed_bytes: int
    warnings: list[TurnWarning]
    """These, like the totals above, come from the handlers that had this turn earlier."""
    refused_by: tuple[str, ...]
    trace: Trace


@dataclass(frozen=True, kw_only=True)
class _ClaimedTurn(Traced):
    turn_id: str
    session: SessionKey
    prompted: str | None = None
    success: Annotated[Outcome | None, BeforeValidator(jsonio.loads)] = None
    turns_used: int = 0
    running_ms: int = 0
    held_ms: int = 0
    feed_bytes: int = 0
    warnings: Annotated[LuaList[TurnWarning], BeforeValidator(jsonio.loads)] = field(default_factory=list)


@dataclass(frozen=True)
class _ClaimedSession:
    incarnation: Annotated[str, stored_as("life")]
    last_lease: Annotated[str | None, stored_as("version")] = None
    scoped: str | None = None
    format: int = 1
    borrowed_id: str | None = None
    moved: str | None = None
    subdir: str = ""


@dataclass(frozen=True)
class ClaimReply:
    """`turn` and `session` are None unless the turn was claimed, and also if they are damaged."""

    answer: Literal["claimed", "gone", "not_now"]
    effects: Effects
    turn: Annotated[_ClaimedTurn | None, NONE_IF_DAMAGED] = None
    session: Annotated[_ClaimedSession | None, NONE_IF_DAMAGED] = None
    record: StoredRecord | None = None
    manifest: StoredManifest = field(default_factory=dict)
    has_mail: bool = False
    answered: Annotated[bytes, stored_as("attached")] = b""


def claimed(preview: Preview, reply: ClaimReply) -> Claim:
    turn, session = reply.turn, reply.session
    # The session's key and incarnation become paths on the handler.
    if not (turn and session and reply.record and is_blob_prefix(blob_prefix(turn.session, session.incarnation))):
        raise ValueError("the turn or its session is damaged")
    return Claim(
        turn_id=turn.turn_id,
        session=turn.session,
        spec=TurnSpec.model_validate(preview.spec),
        record=reply.record,
        incarnation=session.incarnation,
        last_lease=session.last_lease,
        unscoped=session.last_lease is not None and session.scoped is None,
        format=session.format,
        borrowed_id=session.borrowed_id,
        moved=session.moved is not None,
        manifest=reply.manifest,
        snapshot=preview.snapshot,
        workspace=WorkspaceSource.model_validate_json(preview.workspace) if preview.workspace else None,
        subdir=session.subdir,
        continuing=turn.prompted is not None,
        success=turn.success,
        answered=Answered.model_validate(jsonio.loads(reply.answered)) if reply.answered else None,
        has_mail=reply.has_mail,
        turns_used=turn.turns_used,
        held_ms=turn.held_ms,
        running_ms=turn.running_ms,
        feed_bytes=turn.feed_bytes,
        warnings=turn.warnings,
        refused_by=preview.refused_by,
        trace=turn.trace,
    )
