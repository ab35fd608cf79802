"""Turns and sessions as the sweeper meets them: when their time has run out."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from turnpike_core.contract.live import PoolLimits
from turnpike_core.contract.turns import Outcome
from turnpike_core.store.clock import Clock
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import each_readable, new_attempt_id, outcome_bytes, summary
from turnpike_core.store.keys import SessionKey, TurnKey
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject

# A turn queued more recently than this may simply be on its way to a handler.
_PATIENCE_MS = 1000


class Overdue(BaseModel, frozen=True):
    key: TurnKey
    session_id: str = ""
    turn_id: str = ""
    state: Literal["queued", "running"]
    phase: str = ""
    agent: str
    pool: str
    waited_ms: int
    on_crash: str = "fail"
    token: str | None = None
    handler_name: str = ""
    stop: bool = False
    continuations: int = 0
    """Handlers that it has lost after they had prompted the agent."""
    refusal: str | None = None
    """What the model's API said of its last handler's login, if that is why it is queued."""


@dataclass(frozen=True)
class Findings:
    overdue: list[Overdue]
    queues: list[tuple[str, str]]
    """The pools and agents that have had turns queued for a while."""
    expired: list[SessionKey]
    trash: list[str]
    effects: Effects


class Sweeps:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._db, self._clock = database, clock

    async def look(self, limits: dict[str, PoolLimits]) -> Findings:
        encoded = jsonio.dumps({pool: limit.model_dump(exclude_none=True) for pool, limit in limits.items()})
        args = {"limits": encoded.decode(), "patience_ms": _PATIENCE_MS, "clock": self._clock.expected()}
        reply, _ = await self._db.run("sweep", args, patience=0)
        return Findings(
            each_readable("an overdue turn", reply["overdue"], Overdue.model_validate),
            [(queue["pool"], queue["agent"]) for queue in reply["queues"]],
            list(reply["expired"]),
            list(reply["trash"]),
            Effects.of(reply),
        )

    async def settle(self, turn: Overdue, outcome: Outcome) -> Effects | None:
        """None, with nothing changed, if the turn has been renewed or claimed since it was found."""
        args = _still_overdue(turn) | {"summary": summary(outcome)}
        reply, _ = await self._db.run("settle", args, outcome_bytes(outcome), patience=0, replicated=True)
        return Effects.of(reply) if reply["answer"] == "ok" else None

    async def requeue(self, turn: Overdue) -> Effects | None:
        """None, with nothing changed, if the turn cannot be continued or is no longer overdue."""
        reply, _ = await self._db.run("requeue", _still_overdue(turn), patience=0, replicated=True)
        return Effects.of(reply) if reply["answer"] == "ok" else None

    async def unclaimed(self, pool: str, agent: str, pending: int) -> Effects:
        """The invocations to publish again, for a consumer that has this many."""
        args = {"pool": pool, "agent": agent, "pending": pending, "patience_ms": _PATIENCE_MS}
        reply, _ = await self._db.run("unclaimed", args, patience=0)
        return Effects.of(reply)


def _still_overdue(turn: Overdue) -> JsonObject:
    return {"turn": turn.key, "token": turn.token, "overdue": turn.state, "attempt_id": new_attempt_id()}
