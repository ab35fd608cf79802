"""The list of sessions."""

import time

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from turnpike_core.agents import AGENTS
from turnpike_core.store.catalog import Filter, Place, SessionState
from turnpike_web.rendering import address, render
from turnpike_web.site import Fields, Site

_ROWS = 50
_SEARCH_SECONDS = 3
_REFRESH_SECONDS = 2
_IDLE_SHARE = 50  # A list that is left open keeps Redis busy for no more than one part in so many.


class _Query(Fields, frozen=True):
    q: str = Field("", max_length=1000)
    state: SessionState | None = None
    agent: str | None = None
    account: str | None = None
    pool: str | None = None
    after: str | None = Field(None, pattern=r"^[0-9]{1,14}\.[a-z0-9]+-[0-9a-f]{32}$")

    @property
    def place(self) -> Place | None:
        at_ms, _, key = (self.after or "").partition(".")
        return Place(key, int(at_ms)) if key else None


async def show(site: Site, request: Request) -> Response:
    query, began = _Query.of_query(request), time.monotonic()
    wanted = Filter(" ".join(query.q.split()), query.agent, query.state, query.account, query.pool)
    found = await site.store.catalog.find(wanted, query.place, _ROWS, _SEARCH_SECONDS)
    refresh = max(_REFRESH_SECONDS, _IDLE_SHARE * (time.monotonic() - began))
    overview, filters = await site.store.fleet.overview(accounts=True), query.model_dump(exclude={"after"})
    return render(
        request,
        "sessions.html",
        query=query,
        found=found,
        is_filtered=wanted != Filter(),
        is_cut_short=found.next is not None and len(found.rows) < _ROWS,
        newest=address("/", **filters),
        older=found.next and address("/", **filters, after=f"{found.next.at_ms}.{found.next.key}"),
        agents=list(AGENTS),
        overview=overview,
        refresh_seconds=refresh,
    )
