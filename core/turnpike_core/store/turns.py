"""Turns as callers meet them: admitting, reading and stopping."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from turnpike_core.config.settings import Settings
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.turns import Closing, TurnSpec, TurnState
from turnpike_core.errors import QueueFull, SessionExpired, TurnConflict, UnknownPool, UnknownTurn
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import (
    STOPPED,
    milliseconds,
    new_attempt_id,
    outcome_bytes,
    parse_closing,
    reading,
    summary,
)
from turnpike_core.store.keys import FORMAT, SessionKey, TurnKey, session_key, turn_key
from turnpike_core.telemetry.tracing import NO_TRACE, Trace
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted
from turnpike_core.version import VERSION

PHASES = ("waiting", "queued", "starting", "running")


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


@dataclass(frozen=True)
class Admission:
    answer: Literal["admitted", "joined", "busy"]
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
    phases_ms: dict[str, int]
    frames: tuple[int, int] | None
    """Where its frames lie in the agent feed, from the first `seq` to after the last, once it has settled."""
    closing: Closing | None


class Turns:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._db = database
        self._settings = settings

    async def admit(self, new: NewTurn) -> Admission:
        request, settings = new.request, self._settings
        fields = {
            "turn_id": new.turn_id,
            "release": VERSION,
            "on_crash": request.on_crash,
            "set_model": request.model or None,
            "set_workspace": request.workspace and request.workspace.model_dump_json(),
            "set_pool": request.pool,
            "set_parent_session_id": request.parent_session_id,
            "task": new.task,
            **new.trace.fields(),
            "queue_ms": milliseconds(settings.queue_seconds),
            "keep_session": milliseconds(settings.session_retention_seconds),
            "keep_turn": milliseconds(settings.turn_retention_seconds),
            "keep_feed": milliseconds(settings.feed_retention_seconds),
        }
        args = {
            "turn": turn_key(new.agent, new.turn_id),
            "session": session_key(new.agent, new.session_id),
            "session_id": new.session_id,
            "agent": new.agent,
            "fingerprint": new.fingerprint,
            "fields": {name: value for name, value in fields.items() if value is not None},
            "pool": request.pool,
            "pool_is_configured": request.pool == "default" or request.pool in new.spec.live.pools,
            "on_busy": request.on_busy,
            "new_conversation": request.new_conversation,
            "max_waiting": settings.max_waiting,
            "max_queued": settings.max_queued,
            "stopped": summary(STOPPED),
            "format": FORMAT,
            "attempt_id": new_attempt_id(),
        }
        # The request is not dumped with the rest, which would copy it.
        spec = jsonio.dumps(
            new.spec.model_dump(exclude={"request"}, exclude_defaults=True) | {"request": new.spec.request}
        )
        reply, _ = await self._db.run("admit", args, spec, outcome_bytes(STOPPED), replicated=True)
        self._raise_refusal(new, reply)
        return Admission(reply["answer"], reply.get("session_id", new.session_id), Effects.of(reply))

    def _raise_refusal(self, new: NewTurn, reply: JsonObject) -> None:
        match reply["answer"]:
            case "conflict":
                raise TurnConflict(
                    f"turn_id {quoted(new.turn_id)} belongs to a different request; "
                    "repeat that request exactly, or choose a new turn_id"
                )
            case "expired":
                raise expired(new.session_id, reply["at_ms"])
            case "unknown_pool":
                raise unknown_pool(new.request.pool or "", [*reply["pools"], *new.spec.live.pools])
            case "session_full":
                raise QueueFull(
                    f"session {quoted(new.session_id)} has {self._settings.max_waiting} turns waiting, "
                    "which is max_waiting; try again when one has settled"
                )
            case "pool_full":
                raise QueueFull(
                    f"pool {quoted(reply['pool'])} has {reply['limit']} turns queued, which is its max_queued; "
                    "try again later, or add handlers"
                )

    async def read(self, turn: TurnKey) -> TurnView | None:
        found, data = await self._db.run("read_turn", {"turn": turn})
        if "state" not in found:
            return None
        with reading("the turn"):
            return self._view(found, parse_closing(data) if data or found["state"] == "settled" else None)

    def _view(self, found: JsonObject, closing: Closing | None) -> TurnView:
        return TurnView(
            turn_id=found["turn_id"],
            session=found["session"],
            session_id=closing.record.session_id if closing else found["session_id"],
            fingerprint=found["fingerprint"],
            state=found["state"],
            pool=found["pool"],
            handler=found.get("handler_name"),
            admitted_at_ms=int(found["admitted_at"]),
            phases_ms={phase: int(found.get(f"{phase}_ms", 0)) for phase in PHASES},
            frames=(int(found["first"]), int(found["next"])) if "next" in found else None,
            closing=closing,
        )

    async def over(self, turns: Sequence[TurnKey]) -> list[TurnKey]:
        """Those of `turns` that have settled or are gone."""
        scores = await self._db.command(lambda redis: redis.zmscore(self._db.key("deadlines"), list(turns)))
        return [turn for turn, score in zip(turns, scores, strict=True) if score is None]

    async def stop(self, agent: str, session_id: str, turn_id: str | None = None) -> tuple[int, Effects]:
        """Stop one turn, or all of the session's. Returns how many there were."""
        args = {
            "session": session_key(agent, session_id),
            "turn": None if turn_id is None else turn_key(agent, turn_id),
            "stopped": summary(STOPPED),
            "attempt_id": new_attempt_id(),
        }
        reply, _ = await self._db.run("stop", args, outcome_bytes(STOPPED), replicated=True)
        if reply.get("unknown"):
            raise UnknownTurn(f"session {quoted(session_id)} has no turn {quoted(turn_id or '')}")
        return reply["stopped"], Effects.of(reply)


def expired(session_id: str, at_ms: int) -> SessionExpired:
    return SessionExpired(
        f"session {quoted(session_id)} expired on {datetime.fromtimestamp(at_ms / 1000, UTC):%Y-%m-%d %H:%M} UTC, "
        "with its transcript and workspace; send new_conversation: true to use its id afresh"
    )


def unknown_pool(pool: str, known: Sequence[str]) -> UnknownPool:
    return UnknownPool(
        f"there is no pool {quoted(pool)}; the pools are {', '.join(sorted({'default', *known}))}. "
        "List it under `pools`, or start a handler in it"
    )
