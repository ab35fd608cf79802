"""What was spent, by day and account, against the budgets."""

import calendar
import sys
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from typing import get_args

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from turnpike_core.contract.queries import SpendKey, SpendQuery
from turnpike_core.contract.replies import SpendReply
from turnpike_core.queries.spend import read_spend
from turnpike_core.store.fleet import AccountLoad
from turnpike_core.values.tables import Cell, as_csv
from turnpike_web.chart import stacked
from turnpike_web.rendering import as_attachment, render
from turnpike_web.site import Fields, Site

_PERIODS = (7, 30, 90, 365)
_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class _Query(Fields, frozen=True):
    days: int = Field(30, ge=1, le=400)
    account: str | None = None
    """After an `=`, since the sessions that name none have the empty account."""

    @property
    def only(self) -> str | None:
        return self.account and self.account.removeprefix("=")


@dataclass(frozen=True)
class _Period:
    query: _Query
    today: date

    @property
    def days(self) -> list[date]:
        return [self.today - timedelta(ago) for ago in reversed(range(self.query.days))]

    async def spent(self, site: Site, keys: list[SpendKey], account: str | None) -> SpendReply:
        since_ms = calendar.timegm(self.days[0].timetuple()) * 1000
        query = SpendQuery.parse({"since_ms": since_ms, "account": account, "group_by": keys})
        return await read_spend(site.store, query, sys.maxsize)


async def show(site: Site, request: Request) -> Response:
    query, overview = _Query.of_query(request), await site.store.fleet.overview(accounts=True)
    period = _Period(query, _day(overview.now_ms))
    daily = await period.spent(site, ["day", "account"], query.only)
    by_day = defaultdict[str, dict[str, float]](dict)
    for row in daily["rows"]:
        by_day[row["day"]][row["account"]] = row["cost_usd"]
    accounts = (await period.spent(site, ["account"], None))["rows"]
    rows = [row for row in accounts if query.only in (None, row["account"])]
    budgets = [each for each in overview.accounts if each.budget_usd is not None and query.only in (None, each.name)]
    # A line across the bars means something only if every account in them has a budget.
    are_budgeted = {row["account"] for row in rows} <= {each.name for each in budgets}
    daily_budget = sum(_daily(each, period.today) for each in budgets) if are_budgeted else None
    names = {*(row["account"] for row in accounts), *(each.name for each in overview.accounts), query.only}
    return render(
        request,
        "spend.html",
        query=query,
        periods=sorted({*_PERIODS, query.days}),
        names=sorted(name for name in names if name is not None),
        total=daily["total_cost_usd"],
        chart=stacked([day.isoformat() for day in period.days], by_day, daily_budget),
        daily_budget=daily_budget,
        budgets=budgets,
        rows=sorted(rows, key=lambda row: -row["cost_usd"]),
    )


def _daily(account: AccountLoad, today: date) -> float:
    """An even share of the budget."""
    days = {"day": 1, "week": 7, "month": calendar.monthrange(today.year, today.month)[1]}
    return (account.budget_usd or 0) / days[account.per or "month"]


def _day(at_ms: int) -> date:
    return datetime.fromtimestamp(at_ms / 1000, UTC).date()


async def export(site: Site, request: Request) -> Response:
    query, keys = _Query.of_query(request), list(get_args(SpendKey))
    period = _Period(query, _day((await site.store.fleet.overview()).now_ms))
    rows: list[list[Cell]] = [[*keys, "cost_usd", "estimated", *_TOKENS]]
    for row in (await period.spent(site, keys, query.only))["rows"]:
        names = (str(row.get(key)) for key in keys)
        tokens = (row["usage"].get(kind, 0) for kind in _TOKENS)
        rows.append([*names, row["cost_usd"], "yes" if row["estimated"] else "no", *tokens])
    name = f"spend-{period.days[0]}-to-{period.today}.csv"
    return Response(as_csv(rows), headers=as_attachment(name), media_type="text/csv")
