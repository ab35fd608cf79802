"""Pools, handlers and running turns, and pausing, resuming and draining."""

from starlette.requests import Request
from starlette.responses import Response

from turnpike_core.errors import InvalidRequest
from turnpike_core.queries import handlers
from turnpike_core.queries.diagnosis import judge
from turnpike_core.queries.findings import warning
from turnpike_core.store.fleet import PoolLoad
from turnpike_core.store.missing import unknown_pool
from turnpike_web.rendering import done, render
from turnpike_web.site import Fields, Site

_TURNS = 200


class _Handler(Fields, frozen=True):
    handler: str


async def show(site: Site, request: Request) -> Response:
    overview = await site.store.fleet.overview(turns=_TURNS)
    # A handler's own problems stand in its row.
    others = overview.model_copy(
        update={"handlers": [h.model_copy(update={"problems": {}}) for h in overview.handlers]}
    )
    findings = [finding for finding in judge(others) if finding.status != "ok"]
    if problem := site.broker.problem:
        findings.append(warning("nats", f"this page is {problem}", "check NATS; turns start late without it"))
    return render(request, "fleet.html", overview=overview, findings=findings)


async def pause(site: Site, request: Request) -> Response:
    await site.store.fleet.set_paused((await _pool(site, request)).name, True)
    return done()


async def resume(site: Site, request: Request) -> Response:
    await site.store.fleet.set_paused(name := (await _pool(site, request)).name, False)
    if (await _pool(site, request)).max_running == 0:
        raise InvalidRequest(f"the pool stays paused, as pools.{name}.max_running is 0 in the live settings; raise it")
    return done()


async def _pool(site: Site, request: Request) -> PoolLoad:
    pools = {pool.name: pool for pool in (await site.store.fleet.overview()).pools}
    if (name := request.path_params["pool"]) not in pools:
        raise unknown_pool(name, list(pools))
    return pools[name]


async def drain(site: Site, request: Request) -> Response:
    drained = await handlers.drain(site.store, _Handler.of_query(request).handler)
    await site.broker.announce(drained.effects)
    return done()
