"""Turns as callers meet them: admitting, reading and stopping."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypedDict, cast

import zstandard

from turnpike_core.config.settings import Settings
from turnpike_core.contract.accounts import SpentBudget, named
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.turns import Closing, HeldBy, Outcome, Phases, TurnSpec, TurnState
from turnpike_core.errors import (
    AccountConflict,
    OverBudget,
    QueueFull,
    TurnConflict,
    UnknownTurn,
)
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import (
    Summary,
    brief,
    damaged,
    milliseconds,
    new_attempt_id,
    outcome_bytes,
    parse_closing,
    summary,
)
from turnpike_core.store.keys import SessionKey, TurnKey, session_key, turn_key
from turnpike_core.store.missing import expired, unknown_pool
from turnpike_core.store.scripts import LuaList, none_without, script, stored_as
from turnpike_core.telemetry.tracing import NO_TRACE, Trace
from turnpike_core.values import jsonio
from turnpike_core.values.text import quoted
from turnpike_core.values.units import KiB
from turnpike_core.version import VERSION

_EXCERPT = 200  # So many characters of a session's last prompt are kept uncompressed, to be listed and searched.
_SMALL_BYTES = 32 * KiB  # No room is made for a turn of this size.
_STOPPED, _STOPPED_SUMMARY = outcome_bytes(Outcome().aborted()), summary(Outcome().aborted())


@dataclass(frozen=True)
class NewTurn:
    agent: str
    session_id: str
    turn_id: str
    fingerprint: str
    """Equal for two calls that ask the same thing."""
    request: RunRequest
    spec: TurnSpec
    task: str | None = None
    trace: Trace = NO_TRACE
    format: int = 1
    """The oldest format whose handlers would run this turn as it was asked."""
    permission: str | None = None
    """The mode that it asks for. The web page offers this for the next turn, to which it does not apply by itself."""
    only_if_live: bool = False
    """For a steering message that is not to begin a turn."""
    at_end: bool = False
    """For a steering message that the model is to get when it would otherwise stop."""


@dataclass(frozen=True)
class Admission:
    answer: Literal["admitted", "joined", "busy", "idle"]
    session_id: str
    effects: Effects


@dataclass(frozen=True)
class TurnView:
    turn_id: str
    session: SessionKey
    session_id: str
    fingerprint: str
    state: TurnState
    pool: str
    handler: str | None
    admitted_at_ms: int
    phases_ms: Phases
    cost_usd: float
    frames: tuple[int, int] | None
    """For a settled turn, the `seq` of its first frame in the agent feed, and the `seq` after its last."""
    closing: Closing | None
    held_by: HeldBy | None = None


class _TurnFields(TypedDict, total=False):
    """What a new turn's hash begins with. Each `set_` field sticks to the session when the turn takes the lock."""

    turn_id: str
    release: str
    on_crash: str
    at_end: int | None
    set_model: str | None
    set_workspace: str | None
    set_pool: str | None
    set_parent_session_id: str | None
    task: str | None
    traceparent: str | None
    baggage: str | None
    queue_ms: int
    keep_session: int
    keep_turn: int
    keep_feed: int
    keep_points: int
    max_format: int
    prompt_bytes: int


@dataclass(frozen=True)
class _AdmitReply:
    answer: Literal[
        "admitted",
        "joined",
        "busy",
        "idle",
        "conflict",
        "expired",
        "unknown_pool",
        "other_account",
        "over_budget",
        "session_full",
        "turn_full",
        "pool_full",
        "account_full",
    ]
    effects: Effects
    session_id: str | None = None
    at_ms: int = 0
    pools: LuaList[str] = field(default_factory=list)
    pool: str = ""
    account: str = ""
    budget: SpentBudget | None = None
    limit: int | float = 0


@script("admit.lua")
def _admit(
    spec: bytes,
    stopped_outcome: bytes,
    prompt: bytes,
    /,
    *,
    turn: TurnKey,
    session: SessionKey,
    session_id: str,
    agent: str,
    fingerprint: str,
    fields: _TurnFields,
    excerpt: str,
    permission: str | None,
    pool: str | None,
    pool_is_configured: bool,
    account: str | None,
    relay: str | None,
    on_busy: str,
    only_if_live: bool,
    new_conversation: bool,
    max_waiting: int,
    max_queued: int,
    stopped: Summary,
    format: int,
    attempt_id: str,
) -> _AdmitReply: ...


@dataclass(frozen=True, kw_only=True)
class TurnProgress:
    """What both a turn's hash and its entry in the history say of it."""

    turn_id: str
    state: TurnState
    handler_name: str | None = None
    admitted_at: int
    waiting_ms: int = 0
    queued_ms: int = 0
    starting_ms: int = 0
    running_ms: int = 0
    needs_input_ms: int = 0
    cost_usd: float | None = None
    first: int | None = None
    next: int | None = None

    @property
    def phases(self) -> Phases:
        phases = Phases(
            waiting=self.waiting_ms, queued=self.queued_ms, starting=self.starting_ms, running=self.running_ms
        )
        if self.needs_input_ms:
            phases["needs_input"] = self.needs_input_ms
        return phases


@dataclass(frozen=True, kw_only=True)
class _StoredTurn(TurnProgress):
    session: SessionKey
    session_id: str | None = None
    """A settled turn has this in its closing instead."""
    fingerprint: str
    pool: str
    held_by: HeldBy | None = None
    closing: Annotated[bytes, stored_as("attached")]


@dataclass(frozen=True)
class _LargeTurn:
    needs_bytes: int


@script("read_turn.lua", reads="the turn")
def _read_turn(
    *, turn: TurnKey, max_bytes: int | None
) -> Annotated[_StoredTurn | _LargeTurn | None, none_without("state", "needs_bytes")]: ...


@dataclass(frozen=True)
class _StopReply:
    stopped: int
    effects: Effects
    unknown: bool = False


@script("stop.lua")
def _stop(
    stopped_outcome: bytes, /, *, session: SessionKey, turn: TurnKey | None, stopped: Summary, attempt_id: str
) -> _StopReply: ...


class Turns:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db = database
        self._settings = settings

    async def admit(self, new: NewTurn) -> Admission:
        request = new.request
        # The request is added after the dump, which would copy it.
        spec = new.spec.model_dump(exclude={"request"}, exclude_defaults=True) | {"request": new.spec.request}
        prompt = jsonio.dumps(new.spec.prompt)
        call = _admit(
            jsonio.dumps(spec),
            _STOPPED,
            zstandard.compress(prompt, 1),
            turn=turn_key(new.agent, new.turn_id),
            session=session_key(new.agent, new.session_id),
            session_id=new.session_id,
            relay=self._db.relay,
            agent=new.agent,
            fingerprint=new.fingerprint,
            fields=self._fields(new, len(prompt)),
            excerpt=brief(" ".join(new.spec.prompt[:1000].split()), _EXCERPT),
            permission=new.permission,
            pool=request.pool,
            pool_is_configured=request.pool == "default" or request.pool in new.spec.live.pools,
            account=request.account,
            on_busy=request.on_busy,
            only_if_live=new.only_if_live,
            new_conversation=request.new_conversation,
            max_waiting=self._settings.max_waiting,
            max_queued=self._settings.max_queued,
            stopped=_STOPPED_SUMMARY,
            format=new.format,
            attempt_id=new_attempt_id(),
        )
        return self._admission(new, await self._db.run(call, replicated=True))

    def _fields(self, new: NewTurn, prompt_bytes: int) -> _TurnFields:
        request, settings = new.request, self._settings
        fields = _TurnFields(
            turn_id=new.turn_id,
            release=VERSION,
            on_crash=request.on_crash,
            at_end=1 if new.at_end else None,
            set_model=request.model or None,
            set_workspace=request.workspace.model_dump_json() if request.workspace else None,
            set_pool=request.pool,
            set_parent_session_id=request.parent_session_id,
            task=new.task,
            traceparent=new.trace.traceparent,
            baggage=new.trace.baggage,
            queue_ms=milliseconds(settings.queue_seconds),
            keep_session=milliseconds(settings.session_retention_seconds),
            keep_turn=milliseconds(settings.turn_retention_seconds),
            keep_feed=milliseconds(settings.feed_retention_seconds),
            keep_points=settings.max_restore_points,
            max_format=settings.max_format,
            prompt_bytes=prompt_bytes,
        )
        return cast("_TurnFields", {name: value for name, value in fields.items() if value is not None})

    def _admission(self, new: NewTurn, reply: _AdmitReply) -> Admission:
        match answer := reply.answer:
            case "admitted" | "joined" | "busy" | "idle":
                session_id = new.session_id if reply.session_id is None else reply.session_id
                return Admission(answer, session_id, reply.effects)
            case "conflict":
                raise TurnConflict(
                    f"turn_id {quoted(new.turn_id)} belongs to a different request; "
                    "repeat that request exactly, or choose a new turn_id"
                )
            case "expired":
                raise expired(new.session_id, reply.at_ms)
            case "unknown_pool":
                raise unknown_pool(new.request.pool or "", [*reply.pools, *new.spec.live.pools])
            case "other_account":
                has = f"belongs to account {quoted(reply.account)}" if reply.account else "has no account"
                raise AccountConflict(
                    f"session {quoted(new.session_id)} {has}, as its first turn fixed; "
                    f"omit account, or begin a new session for {quoted(new.request.account or '')}"
                )
            case "over_budget":
                assert reply.budget
                raise OverBudget(reply.budget.message)
            case "session_full":
                raise QueueFull(
                    f"session {quoted(new.session_id)} has {self._settings.max_waiting} turns waiting, "
                    "which is max_waiting; try again when one has settled"
                )
            case "turn_full":
                raise QueueFull(
                    f"the live turn of session {quoted(new.session_id)} has been steered {reply.limit} times, "
                    'which is the most; send on_busy: "enqueue"'
                )
            case "pool_full":
                raise QueueFull(
                    f"pool {quoted(reply.pool)} has {reply.limit} turns queued, which is its max_queued; "
                    "try again later, or add handlers"
                )
            case "account_full":
                raise QueueFull(
                    f"{named(reply.account)} has {reply.limit} turns held for pool {quoted(reply.pool)}, which is "
                    "max_queued; try again later, or raise the account's max_running"
                )

    async def read(self, turn: TurnKey, make_room: Callable[[int], Awaitable[None]] | None = None) -> TurnView | None:
        """Before a large turn is read, `make_room` is given its size."""
        stored = await self._db.run(_read_turn(turn=turn, max_bytes=_SMALL_BYTES if make_room else None))
        while isinstance(stored, _LargeTurn):
            assert make_room
            await make_room(stored.needs_bytes)
            stored = await self._db.run(_read_turn(turn=turn, max_bytes=stored.needs_bytes))
        if stored is None:
            return None
        closing = parse_closing(stored.closing) if stored.closing or stored.state == "settled" else None
        if (session_id := closing.record.session_id if closing else stored.session_id) is None:
            raise damaged("the turn")
        return TurnView(
            turn_id=stored.turn_id,
            session=stored.session,
            session_id=session_id,
            fingerprint=stored.fingerprint,
            state=stored.state,
            pool=stored.pool,
            handler=stored.handler_name,
            admitted_at_ms=stored.admitted_at,
            phases_ms=stored.phases,
            cost_usd=stored.cost_usd or (closing.outcome.cost_usd if closing else 0),
            frames=None if stored.first is None or stored.next is None else (stored.first, stored.next),
            closing=closing,
            held_by=stored.held_by,
        )

    async def over(self, turns: Sequence[TurnKey]) -> list[TurnKey]:
        """Those of `turns` that have settled or are gone."""
        scores = await self._db.command(lambda redis: redis.zmscore(self._db.key("deadlines"), list(turns)))
        return [turn for turn, score in zip(turns, scores, strict=True) if score is None]

    async def stop(self, agent: str, session_id: str, turn_id: str | None = None) -> tuple[int, Effects]:
        """Stop one turn, or all of the session's. Returns how many there were."""
        call = _stop(
            _STOPPED,
            session=session_key(agent, session_id),
            turn=None if turn_id is None else turn_key(agent, turn_id),
            stopped=_STOPPED_SUMMARY,
            attempt_id=new_attempt_id(),
        )
        reply = await self._db.run(call, replicated=True)
        if reply.unknown:
            raise UnknownTurn(f"session {quoted(session_id)} has no turn {quoted(turn_id or '')}")
        return reply.stopped, reply.effects
