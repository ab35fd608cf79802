"""What was spent, summed from the ledger."""

from datetime import date, timedelta
from typing import cast

from turnpike_core.contract.queries import SpendQuery
from turnpike_core.contract.replies import SpendReply, SpendRow
from turnpike_core.errors import InvalidRequest
from turnpike_core.store import Store
from turnpike_core.store.ledger import DOLLAR, Amounts

MAX_ROWS = 10_000
_DAY_MS = 86_400_000
_ROW_BYTES = 1536  # This is more than a row with the longest names takes in a reply.


async def read_spend(store: Store, query: SpendQuery, max_bytes: int) -> SpendReply:
    """The ledger is kept by day, so every day that the period touches counts in full."""
    keys, limit = list(dict.fromkeys(query.group_by)), min(MAX_ROWS, max(1, max_bytes // _ROW_BYTES))
    last = None if query.until_ms is None else (query.until_ms - 1) // _DAY_MS
    groups: dict[tuple[int | str, ...], Amounts] = {}
    async for row in store.ledger.rows(query.since_ms // _DAY_MS, last, query.account):
        group = tuple(getattr(row, key) for key in keys)
        groups[group] = groups[group] + row.amounts if group in groups else row.amounts
        if len(groups) > limit:
            raise InvalidRequest(
                f"the answer has more than {limit:,} rows; ask for a shorter period, one account or fewer group_by keys"
            )
    rows = [_shown(dict(zip(keys, group, strict=True)), groups[group]) for group in sorted(groups)]
    return SpendReply(total_cost_usd=sum(amounts.cost for amounts in groups.values()) / DOLLAR, rows=rows)


def _shown(keys: dict[str, int | str], amounts: Amounts) -> SpendRow:
    if isinstance(day := keys.get("day"), int):
        keys["day"] = (date(1970, 1, 1) + timedelta(day)).isoformat()
    figures = SpendRow(cost_usd=amounts.cost / DOLLAR, usage=amounts.tokens, estimated=amounts.estimated > 0)
    return cast("SpendRow", {**keys, **figures})
