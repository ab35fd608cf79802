"""What is wrong with the relays, handlers and pools, as far as Redis knows."""

from collections import defaultdict
from collections.abc import Iterator

from turnpike_core.queries.findings import Finding, fault, ok, warning
from turnpike_core.store.fleet import Overview, PoolLoad, Presence
from turnpike_core.store.keys import FORMAT
from turnpike_core.values.amounts import counted, duration
from turnpike_core.values.text import joined

_LATE_MS = 60_000
_STARTING_MS = 60_000  # An autoscaler needs this long to bring up a pool's first handler.
_MAX_NAMES = 3


def judge(overview: Overview) -> Iterator[Finding]:
    if overview.relay:
        yield ok("relay", f"active, as {overview.relay}")
    else:
        yield fault("relay", "none is active", "start `turnpike relay` with this Redis and TURNPIKE_PREFIX")
    if overview.relay and overview.delivery_lag_ms > _LATE_MS:
        problem = f"events have waited {duration(overview.delivery_lag_ms)} to be delivered"
        yield warning("relay", problem, "see the relay's log, and the engine's stream worker")
    yield from _handlers(overview.handlers)
    for pool in overview.pools:
        yield from _pool(pool, [handler for handler in overview.handlers if handler.pool == pool.name])


def problems(handlers: list[Presence], agent: str | None = None) -> list[str]:
    """What these handlers say is wrong, for one agent or for all. Each problem is listed once, with its handlers."""
    affected: dict[str, list[tuple[str, Presence]]] = defaultdict(list)
    for handler in handlers:
        for name, problem in handler.problems.items():
            if agent in (None, name):
                affected[problem].append((name, handler))
    lines = []
    for problem, pairs in affected.items():
        agents = joined(dict.fromkeys(name for name, _ in pairs))
        names = list({handler.id: handler.name for _, handler in pairs}.values())
        lines.append(f"{agents} on {named(names)}: {problem}")
    return lines


def named(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMES]) + (f" and {len(names) - _MAX_NAMES} more" if names[_MAX_NAMES:] else "")


HELD_BY_ACCOUNT = "its account is at its max_running; wait, or raise that in the live setting `accounts`"


def why_queued(overview: Overview, pool: str, agent: str) -> str | None:
    """What keeps a queued turn of this pool and agent from starting, if the fleet shows anything."""
    load = next((load for load in overview.pools if load.name == pool), PoolLoad(name=pool))
    handlers = [handler for handler in overview.handlers if handler.pool == pool and not handler.draining]
    able = [handler for handler in handlers if agent in handler.agents]
    if load.max_running == 0:
        return f"the pool is paused; run `turnpike resume {pool}`, or raise its max_running"
    if not handlers:
        return f"the pool has no handler; start `turnpike handler --pool {pool}`, unless they scale from zero"
    if not able:
        return next(iter(problems(handlers, agent)), f"no handler takes {agent} turns; add it to a handler's `agents`")
    if load.max_running is not None and load.running >= load.max_running:
        return f"the pool is at its max_running, {load.max_running}"
    if all(handler.running >= handler.slots for handler in able):
        return "every slot is taken"
    return next(iter(problems(able, agent)), None)


def _handlers(handlers: list[Presence]) -> Iterator[Finding]:
    if not handlers:
        yield warning("handlers", "there are none", "start `turnpike handler`, unless they scale from zero")
    elif able := [handler for handler in handlers if handler.agents]:
        agents = joined(sorted({agent for handler in able for agent in handler.agents}))
        slots = counted(sum(handler.slots for handler in able), "slot")
        yield ok("handlers", f"{len(able)} with {slots}, taking {agents} turns")

    yield from (fault("handlers", problem) for problem in problems([h for h in handlers if not h.agents]))
    yield from (warning("handlers", problem) for problem in problems([h for h in handlers if h.agents]))
    if len(versions := sorted({handler.version for handler in handlers})) > 1:
        yield warning("handlers", f"they run versions {', '.join(versions)}", "finish the upgrade")
    if older := [handler.name for handler in handlers if handler.format < FORMAT]:
        problem = f"{named(older)} cannot run format {FORMAT}, so new sessions keep no restore points"
        yield warning("handlers", problem, "finish the upgrade")


def _pool(pool: PoolLoad, handlers: list[Presence]) -> Iterator[Finding]:
    queued = counted(pool.queued, "turn")
    if pool.max_running == 0:
        remedy = f"run `turnpike resume {pool.name}`, or raise pools.{pool.name}.max_running"
        yield warning("pools", f"{pool.name} is paused, with {queued} queued", remedy)
    elif pool.queued and not any(handler.agents and not handler.draining for handler in handlers):
        problem = f"{pool.name} has no handler, and {queued} queued for up to {duration(pool.oldest_queued_ms)}"
        level = fault if pool.oldest_queued_ms > _STARTING_MS else warning
        yield level("pools", problem, f"start `turnpike handler --pool {pool.name}`")
