"""Redis's version and settings, and whether it would take a turn."""

from collections.abc import Iterator

from redis.exceptions import ResponseError

from turnpike_core.queries.findings import NEARLY_FULL, Finding, fault, ok, version_of, warning
from turnpike_core.store import Store
from turnpike_core.store.condition import eviction_risk
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import MiB


async def check(store: Store) -> list[Finding]:
    """Raises `StoreUnavailable`."""
    try:
        info = await store.database.server_settings()
    except ResponseError:
        info = {}
    findings = list(judge(info))
    if info.get("role") == "slave" or _is_too_old(info):
        return findings
    if problem := await store.condition.look(store.database.patience):
        return [*findings, fault("redis", problem)]
    if info.get("maxmemory_policy") != "noeviction" and (await store.retention.adoption()).expiring:
        problem = "keys that an earlier release wrote have an expiry, so a full Redis may evict them"
        findings.append(warning("redis", problem, "upgrade every relay and handler"))
    return findings or [ok("redis", f"{store.database.address}, {_summary(info)}")]


def judge(info: JsonObject) -> Iterator[Finding]:
    """Managed services leave out parts of INFO, or refuse it."""
    if _is_too_old(info):
        problem = f"version {info['redis_version']} cannot run Turnpike's scripts"
        yield fault("redis", problem, "upgrade to 7.0 or later")
    if info.get("role") == "slave":
        yield fault("redis", "it is a replica", "point TURNPIKE_REDIS_URL at the primary, or at the sentinels")
    if risk := eviction_risk(info):
        yield fault("redis", risk)
    if "maxmemory_policy" not in info:
        yield warning("redis", "it does not show its eviction policy", "allow INFO, or check that it is no allkeys-*")
    yield from _judge_durability(info)
    if (limit := info.get("maxmemory")) and (used := info.get("used_memory", 0)) > limit * NEARLY_FULL:
        problem = f"it uses {used / MiB:,.0f} of {limit / MiB:,.0f} MiB, and refuses turns when it is full"
        yield warning("redis", problem, "raise maxmemory, or delete sessions")


def _judge_durability(info: JsonObject) -> Iterator[Finding]:
    turn_on = "set `appendonly yes`, or switch on your service's persistence"
    if info.get("aof_enabled"):
        if info.get("aof_last_write_status", "ok") != "ok":
            yield fault("redis", "it cannot write its append-only file", "free some space on its disk, and see its log")
    elif "aof_enabled" not in info:
        yield warning("redis", "it does not show whether it has an append-only file", "check that it has, or replicas")
    elif info.get("connected_slaves"):
        problem = "the append-only file is off, so turns and sessions last only while a replica does"
        yield warning("redis", problem, f"keep failover on and set redis_replicas; where you can, {turn_on}")
    else:
        problem = "there is no append-only file and no replica, so a restart loses turns and sessions"
        yield fault("redis", problem, f"add a replica, or {turn_on}")


def _is_too_old(info: JsonObject) -> bool:
    return "redis_version" in info and version_of(info["redis_version"]) < (7, 0)


def _summary(info: JsonObject) -> str:
    version = f"Valkey {info['valkey_version']}" if "valkey_version" in info else info.get("redis_version")
    facts = (version, info.get("cluster_enabled") and "cluster", info["maxmemory_policy"], "append-only file")
    return ", ".join(str(fact) for fact in facts if fact)
