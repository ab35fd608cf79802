"""Work that runs beside a turn's steps, and that the turn cannot do without."""

from collections.abc import Awaitable

from turnpike_core.errors import LeaseLost, TurnFailed
from turnpike_functions.turn.inbox import Fail, Inbox, LeaseRevoked
from turnpike_functions.turn.report import as_turn_failure


async def or_cut(errand: Awaitable[None], inbox: Inbox) -> TurnFailed | None:
    """An errand's failure ends the turn."""
    try:
        await errand
    except LeaseLost:
        inbox.put(LeaseRevoked())
    except Exception as error:
        inbox.put(Fail(failure := as_turn_failure(error)))
        return failure
    return None
