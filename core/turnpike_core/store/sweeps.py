"""Turns and sessions as the sweeper meets them: when their time has run out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel

from turnpike_core.contract.accounts import AccountLimits, SpentBudget
from turnpike_core.contract.live import PoolLimits
from turnpike_core.contract.turns import Outcome, TurnState
from turnpike_core.store.clock import Clock, ExpectedTime
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Changed, Effects
from turnpike_core.store.encoding import Summary, new_attempt_id, outcome_bytes, skipping_damaged, summary
from turnpike_core.store.keys import SessionKey, TurnKey
from turnpike_core.store.leases import WriteReply
from turnpike_core.store.scripts import LuaList, ScriptCall, script
from turnpike_core.values import jsonio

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
    at_rest: bool = False
    """Whether it was waiting for a person, with all its work saved."""
    token: str | None = None
    handler_name: str = ""
    stop: bool = False
    continuations: int = 0
    """How many handlers the turn has lost after they had prompted the agent."""
    refusal: str | None = None
    """What the model's API said of the last handler's login, if that is why the turn is queued."""
    budget: SpentBudget | None = None
    """Set if the turn is to end because its account has spent this, whatever its deadline."""


class Queue(NamedTuple):
    pool: str
    agent: str


@dataclass(frozen=True)
class Findings:
    overdue: Annotated[list[Overdue], skipping_damaged("an overdue turn", Overdue.model_validate)]
    queues: LuaList[Queue]
    """The queues whose turns have waited for a while."""
    expired: LuaList[SessionKey]
    effects: Effects
    unfinished: bool = False
    """Whether the accounts had more turns to deal with than one sweep takes on."""


@script("sweep.lua")
def _sweep(
    *, limits: str, accounts: str, patience_ms: int, clock: ExpectedTime | None, attempt_id: str
) -> Findings: ...


@script("settle.lua")
def _settle(
    outcome: bytes,
    /,
    *,
    turn: TurnKey,
    token: str | None,
    overdue: TurnState,
    over_budget: bool,
    summary: Summary,
    attempt_id: str,
) -> WriteReply: ...


@script("requeue.lua")
def _requeue(*, turn: TurnKey, token: str | None, overdue: TurnState, attempt_id: str) -> WriteReply: ...


@script("unclaimed.lua")
def _unclaimed(*, pool: str, agent: str, pending: int, patience_ms: int) -> Changed: ...


class Sweeps:
    def __init__(self, database: Database, clock: Clock, affinity_seconds: float) -> None:
        self._db, self._clock = database, clock
        self._offer_ms = round(1000 * affinity_seconds)  # A turn that is on offer is not in the work queue yet.

    async def look(
        self, pools: Mapping[str, PoolLimits], accounts: Mapping[str, AccountLimits] | None = None
    ) -> Findings:
        call = _sweep(
            limits=_encoded(pools),
            accounts=_encoded(accounts or {}),
            patience_ms=_PATIENCE_MS,
            clock=self._clock.expected(),
            attempt_id=new_attempt_id(),
        )
        return await self._db.run(call, patience=0)

    async def settle(self, turn: Overdue, outcome: Outcome) -> Effects | None:
        """None, with nothing changed, if the turn has been renewed, claimed or given a budget since it was found."""
        call = _settle(
            outcome_bytes(outcome),
            turn=turn.key,
            token=turn.token,
            overdue=turn.state,
            over_budget=turn.budget is not None,
            summary=summary(outcome),
            attempt_id=new_attempt_id(),
        )
        return await self._write(call)

    async def requeue(self, turn: Overdue) -> Effects | None:
        """None, with nothing changed, if the turn cannot be continued or is no longer overdue."""
        call = _requeue(turn=turn.key, token=turn.token, overdue=turn.state, attempt_id=new_attempt_id())
        return await self._write(call)

    async def unclaimed(self, pool: str, agent: str, pending: int) -> Effects:
        """The invocations to publish again, given that the queue's consumer has `pending` of them."""
        call = _unclaimed(pool=pool, agent=agent, pending=pending, patience_ms=self._offer_ms + _PATIENCE_MS)
        return (await self._db.run(call, patience=0)).effects

    async def _write(self, call: ScriptCall[WriteReply]) -> Effects | None:
        reply = await self._db.run(call, patience=0, replicated=True)
        return reply.effects if reply.answer == "ok" else None


def _encoded(limits: Mapping[str, BaseModel]) -> str:
    return jsonio.dumps({name: entry.model_dump(exclude_none=True) for name, entry in limits.items()}).decode()
