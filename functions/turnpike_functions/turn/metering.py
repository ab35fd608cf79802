"""Storing what a turn spends as it happens, and holding the turn to its session's cost cap and its account's budget."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

from turnpike_core.errors import BudgetExceeded, CostExceeded
from turnpike_core.runtime.tasks import Background
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.errands import or_cut
from turnpike_functions.turn.inbox import Fail
from turnpike_functions.turn.resolve import ResolvedTurn

_CAP_SECONDS = 1.0  # This lets an agent finish if its last call reached the cap, and a CLI correct an estimate.


@asynccontextmanager
async def metering(attempt: Attempt, turn: ResolvedTurn) -> AsyncIterator[None]:
    """Whatever is not stored when the block ends goes with the turn's ending."""
    errands = Background()
    errands.start("storing a turn's spending", or_cut(_store(attempt), attempt.inbox))
    if turn.budget_usd is not None:
        errands.start("limiting a session's cost", _limit_cost(attempt, turn.budget_usd))
    try:
        yield
    finally:
        await errands.cancel()


async def _store(attempt: Attempt) -> NoReturn:
    meter = attempt.meter
    while True:
        await meter.changed.wait()
        meter.changed.clear()
        spent, effects = await attempt.store.leases.spend(attempt.lease, meter.reading())
        if spent:
            attempt.inbox.put(Fail(BudgetExceeded(spent.message)))
            await attempt.broker.announce(effects)


async def _limit_cost(attempt: Attempt, budget_usd: float) -> None:
    """A CLI that knows its cost keeps the cap itself, between two tool calls. This is for what it does not know of."""
    meter, was_over = attempt.meter, False
    while True:
        await asyncio.sleep(_CAP_SECONDS)
        cost_usd = meter.reading().cost_usd
        is_over = cost_usd >= budget_usd and cost_usd > meter.cli_cost_usd
        if was_over and is_over:
            said = "the session has reached max_session_cost_usd by the configured prices, so the turn was ended"
            return attempt.inbox.put(Fail(CostExceeded(said)))
        was_over = is_over
