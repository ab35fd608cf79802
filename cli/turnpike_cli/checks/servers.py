"""The engine, Redis, NATS and the blob store."""

import asyncio
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from nats.aio.client import Client
from redis.exceptions import ResponseError

from turnpike_cli.caller import CallFailed, open_bus
from turnpike_cli.checks.finding import Finding, fault, ok, warning
from turnpike_cli.servers import BrokerUnavailable, open_broker
from turnpike_core.agents import AGENTS
from turnpike_core.blobs import open_blobs
from turnpike_core.broker.queue import NATS_FAILURES
from turnpike_core.config.settings import Settings
from turnpike_core.engine import Disconnected, EngineError
from turnpike_core.errors import TurnpikeError
from turnpike_core.net.urls import without_credentials
from turnpike_core.store import Store
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import MiB

_ANSWER_SECONDS = 10
_NEARLY_FULL = 0.9


async def engine(settings: Settings) -> tuple[list[Finding], Collection[str]]:
    """The findings, and the ids of the functions in our namespace."""
    address = without_credentials(settings.engine_url)
    try:
        async with open_bus(settings, "start the engine or `turnpike dev`, or correct III_URL") as link:
            listing = await link.call("engine::functions::list", {"include_internal": True}, seconds=_ANSWER_SECONDS)
            features = link.features
    except (Disconnected, CallFailed) as error:
        return [fault("engine", str(error))], ()
    except (EngineError, TimeoutError) as error:
        cause = str(error) or "no answer"
        return [fault("engine", f"{address} does not list its functions: {cause}", "check what III_TOKEN may do")], ()
    return list(judge_engine(settings, features, listing["functions"])), _served(settings, listing["functions"])


def _served(settings: Settings, functions: list[JsonObject]) -> dict[str, JsonObject]:
    namespace = settings.namespace or "default"
    return {found["function_id"]: found for found in functions if found.get("namespace", "default") == namespace}


def judge_engine(settings: Settings, features: list[str], functions: list[JsonObject]) -> Iterator[Finding]:
    namespace = settings.namespace or "default"
    yield ok("engine", f"{without_credentials(settings.engine_url)}, namespace {namespace}")
    if "observe.v2" in features:
        problem = "it is 0.26 or later and has no trigger types, so bindings get no events"
        yield warning("engine", problem, "run 0.25 or earlier, or read streams or events::list")
    served = _served(settings, functions)
    runs = {agent: served.get(f"{agent}::run", {}) for agent in settings.agents}
    ours = {agent for agent, run in runs.items() if (run.get("metadata") or {}).get("turnpike") == settings.prefix}
    # The operator may mean to serve only some agents, so a missing agent is a fault only if the settings name it.
    level = warning if ours and "agents" not in settings.model_fields_set else fault
    for agent, function in runs.items():
        if not function:
            start = "start `turnpike relay` with this III_URL and III_NAMESPACE"
            yield level("engine", f"nobody serves {agent}::run", "add it to the relay's `agents`" if ours else start)
        elif agent not in ours:
            problem = f"{agent}::run belongs to {function.get('worker_name') or 'another worker'}"
            remedy = (
                f"stop that {AGENTS[agent].contract.worker} worker, or check TURNPIKE_PREFIX if it is a Turnpike relay"
            )
            yield level("engine", problem, remedy)


async def redis(settings: Settings, store: Store) -> list[Finding]:
    """Check Redis's version and settings. Raises `StoreUnavailable`."""
    try:
        info = await store.database.server_settings()
    except ResponseError as error:
        problem = f"{store.database.address} does not show its settings: {error}"
        return [warning("redis", problem, "allow INFO, or check noeviction and appendonly by hand")]
    return list(judge_redis(info, settings)) or [
        ok("redis", f"{store.database.address}, {info['redis_version']}, noeviction, append-only file")
    ]


def judge_redis(info: JsonObject, settings: Settings) -> Iterator[Finding]:
    if _version(info["redis_version"]) < (7, 0):
        yield fault(
            "redis", f"version {info['redis_version']} cannot run Turnpike's scripts", "upgrade to 7.0 or later"
        )
    if info.get("cluster_enabled"):
        yield fault("redis", "it is in cluster mode", "use one primary, with replicas or Sentinel")
    if info.get("role") != "master":
        yield fault("redis", "it is a replica", "point TURNPIKE_REDIS_URL at the primary, or at the sentinels")
    if (policy := info.get("maxmemory_policy")) != "noeviction":
        problem = f"maxmemory-policy is {policy}, so it may drop locks and transcripts"
        yield fault("redis", problem, "set `maxmemory-policy noeviction` in redis.conf")
    if not info.get("aof_enabled"):
        problem = "the append-only file is off, so a restart loses turns and sessions"
        yield fault("redis", problem, "run `CONFIG SET appendonly yes`, and then set it in redis.conf too")
    elif info.get("aof_last_write_status") != "ok":
        yield fault("redis", "it cannot write its append-only file", "free some space on its disk, and see its log")
    if (limit := info.get("maxmemory")) and (used := info["used_memory"]) > limit * _NEARLY_FULL:
        problem = f"it uses {used / MiB:,.0f} of {limit / MiB:,.0f} MiB, and refuses turns when it is full"
        yield (fault if used >= limit else warning)("redis", problem, "raise maxmemory, or delete sessions")
    if (replicas := info.get("connected_slaves", 0)) < settings.redis_replicas:
        problem = f"{replicas} of the {settings.redis_replicas} replicas that turns wait for are connected"
        yield fault("redis", problem, "bring them back, or lower redis_replicas")


async def nats(settings: Settings) -> list[Finding]:
    try:
        async with open_broker(settings) as broker:
            return await _jetstream(broker.client, broker.address)
    except BrokerUnavailable as error:
        return [fault("nats", str(error), "start nats-server with JetStream, or correct TURNPIKE_NATS_URL")]


async def _jetstream(client: Client, address: str) -> list[Finding]:
    server = client.connected_server_version
    version = f"{server.major}.{server.minor}.{server.patch}"
    if _version(version) < (2, 9):
        return [fault("nats", f"version {version} is too old", "upgrade to 2.9 or later")]
    try:
        account = await client.jetstream(timeout=_ANSWER_SECONDS).account_info()
    except NATS_FAILURES:
        remedy = "start it with `--jetstream --store_dir DIR`, and enable JetStream for the account"
        return [fault("nats", f"JetStream does not answer at {address}", remedy)]
    if 0 < (limit := account.limits.max_storage) * _NEARLY_FULL < account.storage:
        problem = f"JetStream uses {account.storage / MiB:,.0f} of the account's {limit / MiB:,.0f} MiB"
        return [warning("nats", problem, "raise the limit, or keep workspaces in S3 with blob_url")]
    return [ok("nats", f"{address}, {version}, JetStream")]


async def blobs(settings: Settings) -> list[Finding]:
    """Check S3, if it is configured. Otherwise the blobs are in NATS, which has its own check."""
    if not settings.blob_url:
        return []
    try:
        # This uses `get`, because `exists` gives the same answer for a missing bucket and a missing key.
        await asyncio.wait_for(open_blobs(settings, Client()).get("doctor", Path(os.devnull)), _ANSWER_SECONDS)
    except TurnpikeError as error:
        return [fault("blobs", str(error))]
    except TimeoutError:
        return [fault("blobs", f"{settings.blob_url} gave no answer in {_ANSWER_SECONDS} s", "check s3_endpoint")]
    return [ok("blobs", settings.blob_url)]


def _version(text: object) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", str(text))))
