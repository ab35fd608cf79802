"""The deployment as a whole: its leader, handlers, pools, counters and last good configuration."""

import logging
import time
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, Json, SecretStr
from redis.asyncio import Redis

from turnpike_core.config.settings import Settings
from turnpike_core.contract.accounts import Period
from turnpike_core.store.clock import Clock, ExpectedTime
from turnpike_core.store.database import Database
from turnpike_core.store.effects import Effects
from turnpike_core.store.encoding import each_readable, milliseconds, skipping_damaged
from turnpike_core.store.keys import FORMAT
from turnpike_core.store.scripts import LuaList, script
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.version import VERSION

log = logging.getLogger(__name__)

_LABELS = {"turns": 1, "cost": 0, "tokens": 1, "lost": 0, "phase": 2}
# The upper bounds, in seconds, that `lua/_turns.lua` counts phases under.
PHASE_BUCKETS = ("0.01", "0.05", "0.25", "1", "5", "30", "120", "600", "3600", "+Inf")


class Presence(BaseModel):
    """What a handler says of itself with each heartbeat."""

    id: str
    name: str
    pool: str
    slots: int
    running: int = 0
    warm: int = 0
    draining: bool = False
    can_drain: bool = False
    """Whether it obeys `turnpike::handlers::drain`. A handler of an earlier release does not."""
    agents: list[str] = []
    """The agents that the handler takes turns for."""
    problems: dict[str, str] = {}
    """Why the handler cannot run an agent. One of `agents` is here too if only some of its turns can run."""
    version: str = VERSION
    format: int = FORMAT


class PoolLoad(BaseModel):
    name: str
    queued: int = 0
    running: int = 0
    held: int = 0
    """Those of `queued` that wait for room under `max_running`."""
    oldest_queued_ms: int = 0
    max_running: int | None = None
    """0 while the pool is paused."""


class AccountLoad(BaseModel):
    name: str
    """Empty for the sessions that name no account."""
    listed: bool = False
    """Whether the live setting `accounts` names it."""
    running: int = 0
    queued: int = 0
    held: int = 0
    """The turns that it holds back. They count neither in `queued` nor in any pool."""
    max_running: int | None = None
    budget_usd: float | None = None
    per: Period | None = None
    spent_usd: float | None = None
    """In the present period, if it has a budget."""


class RunningTurn(BaseModel):
    turn_id: str
    session_id: str
    agent: str
    pool: str
    handler: str
    phase: str
    since_ms: int


class Overview(BaseModel):
    now_ms: int
    relay: str | None
    """The active relay."""
    pools: list[PoolLoad]
    handlers: list[Presence]
    turns: list[RunningTurn]
    accounts: list[AccountLoad] = []
    """Those that are listed, and up to 100 others that have turns queued or running."""
    needing_input: int = 0
    """The turns that have an open input."""
    delivery_lag_ms: int
    """How long the feed that has waited longest has made no progress."""


@dataclass(frozen=True)
class Standing:
    leading: bool
    leader: str
    now_ms: int
    step_ms: int
    """How far Redis's clock has stepped since this process last read it."""
    connection: SecretStr | None = None
    """The identity of the last leader's connection to the engine, with which its successor evicts it."""


@dataclass(frozen=True)
class Total:
    agent: str
    pool: str
    name: str
    """`turns`, `cost`, `tokens`, `lost` or `phase`."""
    labels: tuple[str, ...]
    value: float


@dataclass(frozen=True)
class AskedToDrain:
    effects: Effects
    handler: Json[Presence] | None = None
    has_left: bool = False


def _running_turn(found: JsonObject) -> RunningTurn:
    return RunningTurn(handler=found["handler_name"], since_ms=found["since"], **found)


class _OverviewReply(Overview):
    relay: str | None = None
    pools: Annotated[list[PoolLoad], skipping_damaged("a pool", PoolLoad.model_validate)]
    handlers: Annotated[list[Presence], skipping_damaged("a handler's presence", Presence.model_validate_json)]
    turns: Annotated[list[RunningTurn], skipping_damaged("a running turn", _running_turn)]
    accounts: Annotated[list[AccountLoad], skipping_damaged("an account", AccountLoad.model_validate)]
    asked_to_drain: LuaList[str] = Field([], exclude=True)


@script("overview.lua")
def _overview(*, turns: int, accounts: bool) -> _OverviewReply: ...


@script("drain.lua", reads="a handler's presence")
def _drain(*, handler: str) -> AskedToDrain: ...


@script("lead.lua")
def _lead(
    *,
    relay: str,
    name: str,
    lease_ms: int,
    may_depose: bool,
    yielding: bool,
    connection: str | None,
    clock: ExpectedTime | None,
) -> Standing: ...


class Fleet:
    def __init__(self, database: Database, settings: Settings, clock: Clock) -> None:
        self._db, self._clock = database, clock
        self._lease_ms = milliseconds(settings.lease_seconds)

    async def lead(
        self, relay: str, name: str, *, may_depose: bool, yielding: bool = False, connection: str | None = None
    ) -> Standing:
        self._db.relay = relay
        call = _lead(
            relay=relay,
            name=name,
            lease_ms=self._lease_ms,
            may_depose=may_depose,
            yielding=yielding,
            connection=connection,
            clock=self._clock.expected(),
        )
        asked_at = time.monotonic()
        standing = await self._db.run(call, patience=0, urgent=True)
        self._clock.note(standing.now_ms, asked_at)
        if step := standing.step_ms:
            log.warning("Redis stalled, or its clock stepped, by %+.0f s; every lease starts afresh", step / 1000)
        return standing

    async def overview(self, turns: int = 0, patience: float | None = None, *, accounts: bool = False) -> Overview:
        overview = await self._db.run(_overview(turns=turns, accounts=accounts), patience=patience)
        for handler in overview.handlers:
            handler.draining |= handler.id in overview.asked_to_drain  # It may not have heard yet.
        overview.pools.sort(key=lambda pool: pool.name)
        overview.accounts.sort(key=lambda account: account.name)
        overview.handlers.sort(key=lambda handler: handler.name)
        overview.turns.sort(key=lambda turn: turn.since_ms)
        return overview

    async def counts(self) -> list[Total]:
        """Totals that the scripts keep, so that they are exact and outlive handlers."""
        found = await self._db.command(lambda redis: redis.hgetall(self._db.key("stats")), patience=0)
        return each_readable("a counter", found.items(), _count)

    async def drain(self, handler: str) -> AskedToDrain:
        """`handler` is an id. One that was drained a short while ago, and has left, is also found by its name."""
        return await self._db.run(_drain(handler=handler))

    async def leave(self, handler: str) -> None:
        await self._db.command(lambda redis: redis.hdel(self._db.key("handlers"), handler), patience=0)

    async def set_paused(self, pool: str, paused: bool) -> None:
        await self._write("SADD" if paused else "SREM", "paused", pool)

    async def save_config(self, name: str, value: JsonObject) -> None:
        await self._write("HSET", "config", name, jsonio.dumps(value))

    async def saved_configs(self) -> dict[str, JsonObject]:
        found = await self._db.command(lambda redis: redis.hgetall(self._db.key("config")))
        return dict(each_readable("a saved configuration", found.items(), _saved_config))

    async def _write(self, command: str, name: str, *values: str | bytes) -> None:
        def write(redis: Redis) -> Any:
            return redis.execute_command(command, self._db.key(name), *values)  # type: ignore[no-untyped-call]

        await self._db.command(write, needs_room=True)


def _count(row: tuple[bytes | str, bytes | str]) -> Total:
    agent, pool, name, *labels = _text(row[0]).split("|")
    if len(labels) != _LABELS.get(name, len(labels)):
        raise ValueError("the counter has the wrong labels")
    return Total(agent, pool, name, tuple(labels), float(row[1]))


def _saved_config(row: tuple[bytes | str, bytes | str]) -> tuple[str, JsonObject]:
    return _text(row[0]), {**jsonio.loads(row[1])}


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
