"""The ledger, and the readings of a turn's meter that it is written from; see `_ledger.lua` and `_spending.lua`."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypedDict

from turnpike_core.contract.spending import KINDS, Usage, billed, summed
from turnpike_core.contract.turns import Outcome
from turnpike_core.store.database import Database
from turnpike_core.store.encoding import each_readable
from turnpike_core.store.scripts import LuaList, script
from turnpike_core.values import jsonio

DOLLAR = 10**9
_MAX_AMOUNT = 10**14 - 1  # Lua writes a larger number into JSON inexactly.
_ROWS_AT_A_STRETCH = 100


@dataclass(frozen=True)
class Amounts:
    cost: int = 0
    """In billionths of a dollar."""
    estimated: int = 0
    """How many of the tokens have a cost that no CLI gave."""
    tokens: Usage = field(default_factory=dict)
    """Counted in the common way."""

    def __add__(self, other: "Amounts") -> "Amounts":
        return Amounts(self.cost + other.cost, self.estimated + other.estimated, summed((self.tokens, other.tokens)))

    @classmethod
    def known(cls, cost_usd: float, tokens: Usage) -> Self:
        return cls(_billionths(cost_usd), 0, tokens)

    @classmethod
    def estimate(cls, cost_usd: float, tokens: Usage) -> Self:
        return cls(_billionths(cost_usd), billed(tokens), tokens)


def _billionths(cost_usd: float) -> int:
    return round(min(cost_usd * DOLLAR, _MAX_AMOUNT))


class ReadingArgs(TypedDict):
    number: int
    models: dict[str, list[int]]
    tokens: Usage


@dataclass(frozen=True)
class Reading:
    """All that one attempt at a turn has spent so far."""

    by_model: Mapping[str, Amounts]
    tokens: Usage
    """Counted in the agent's own way, for the turn's `usage`."""

    @classmethod
    def of(cls, outcome: Outcome) -> Self:
        """For an attempt that had no meter."""
        tokens = outcome.own_tokens
        return cls({"": Amounts.known(outcome.cost_usd, tokens)}, tokens)

    @property
    def cost_usd(self) -> float:
        return sum(amounts.cost for amounts in self.by_model.values()) / DOLLAR

    def args(self, number: int) -> ReadingArgs:
        models = {model: _listed(amounts) for model, amounts in self.by_model.items()}
        tokens = {kind: min(count, _MAX_AMOUNT) for kind, count in self.tokens.items()}
        return ReadingArgs(number=number, models=models, tokens=tokens)


def _listed(amounts: Amounts) -> list[int]:
    numbers = amounts.cost, amounts.estimated, *(amounts.tokens.get(kind, 0) for kind in KINDS)
    return [min(number, _MAX_AMOUNT) for number in numbers]


class Row(NamedTuple):
    day: int
    """Days since 1970, in UTC."""
    account: str
    pool: str
    agent: str
    model: str
    amounts: Amounts


def _row(stored: tuple[int, str, str]) -> Row:
    day, names, numbers = stored
    account, pool, agent, model = jsonio.loads(names)
    cost, estimated, *tokens = map(int, numbers.split())
    return Row(day, account, pool, agent, model, Amounts(cost, estimated, dict(zip(KINDS, tokens, strict=True))))


@dataclass(frozen=True)
class _Page:
    rows: LuaList[Any]
    next_day: int | None = None


@script("read_ledger.lua", reads="the ledger")
def _read_ledger(*, first: int, last: int | None, account: str | None) -> _Page: ...


class Ledger:
    def __init__(self, database: Database) -> None:
        self._db = database

    async def rows(self, first: int = 0, last: int | None = None, account: str | None = None) -> AsyncIterator[Row]:
        """The rows of these days, both included. A few thousand are read at a time, and other tasks run among them."""
        day: int | None = first
        while day is not None:
            page = await self._db.run(_read_ledger(first=day, last=last, account=account))
            for at in range(0, len(page.rows), _ROWS_AT_A_STRETCH):
                for row in each_readable("a row of the ledger", page.rows[at : at + _ROWS_AT_A_STRETCH], _row):
                    yield row
                await asyncio.sleep(0)
            day = page.next_day
