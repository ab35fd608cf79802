"""NATS and its JetStream. This check only reads, and learns from the services what NATS refuses them."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator

from nats.js.api import AccountInfo

from turnpike_cli.messaging import BrokerUnavailable, open_broker
from turnpike_core.broker import Broker, refusals
from turnpike_core.broker.jetstream import RemoteStream
from turnpike_core.broker.refusals import NATS_FAILURES, code_of, explained, remedy_for
from turnpike_core.broker.streams import Stream, blob_stream, queue_stream, tier_of
from turnpike_core.config.settings import Settings
from turnpike_core.queries.diagnosis import named
from turnpike_core.queries.findings import NEARLY_FULL, Finding, fault, ok, version_of, warning
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import MiB

_API_SECONDS = 5
_SERVICES_SECONDS = 1


async def check(settings: Settings) -> list[Finding]:
    try:
        async with open_broker(settings) as broker:
            server = broker.client.connected_server_version
            version = f"{server.major}.{server.minor}.{server.patch}"
            if version_of(version) < (2, 9):
                return [fault("nats", f"version {version} is too old", "upgrade to 2.9 or later")]
            seen, reported = await asyncio.gather(_jetstream(broker, settings), _reported(broker))
            if broker.problem:  # What NATS has denied got no answer, which says nothing of JetStream.
                seen = [fault("nats", broker.problem)]
            seen += judge_replicas(version, settings)
            return seen + reported or [ok("nats", f"{broker.address}, {version}, JetStream")]
    except BrokerUnavailable as error:
        remedy = "" if "; " in str(error) else "start nats-server with JetStream, or correct TURNPIKE_NATS_URL"
        return [fault("nats", str(error), remedy)]


async def _reported(broker: Broker) -> list[Finding]:
    """The services' own problems with NATS and S3. Their settings and their rights may differ from this machine's."""
    names: dict[tuple[str, str], set[str]] = defaultdict(set)
    for name, problems in await broker.ask_for_problems(_SERVICES_SECONDS):
        for server, texts in problems.items():
            for text in texts:
                names[server, text].add(name)
    return [fault(server, f"on {named(sorted(found))}: {text}") for (server, text), found in sorted(names.items())]


async def _jetstream(broker: Broker, settings: Settings) -> list[Finding]:
    streams = [queue_stream(settings), *([] if settings.blob_url else [blob_stream(settings)])]
    remotes = [RemoteStream(broker.client, stream, settings.nats_domain, _API_SECONDS) for stream in streams]
    try:
        account = await remotes[0].account()
    except NATS_FAILURES as error:
        return [fault("nats", f"at {broker.address}: {explained(error, streams[0])}")]
    findings: list[Finding] = []
    missing = []
    for remote in remotes:
        try:
            await remote.listens()  # This uses the right to publish to the stream.
            findings += judge_stream(remote.stream, await remote.call("INFO"))
        except NATS_FAILURES as error:
            if code_of(error) == refusals.NO_STREAM:
                missing.append(remote.stream)
            else:
                findings.append(fault("nats", f'the stream "{remote.stream.name}": {explained(error, remote.stream)}'))
    # The client has no public name for the server's greeting. Behind a leaf node, that is not JetStream's server.
    server = broker.client._server_info
    is_alone = bool(server.get("jetstream")) and not (server.get("cluster") or settings.nats_domain)
    return [*findings, *judge_account(account, settings.nats_replicas, missing, is_alone=is_alone)]


def judge_replicas(version: str, settings: Settings) -> Iterator[Finding]:
    """As it restarts, a replica on NATS 2.9.10 replays the deletion of one blob as that of all earlier ones."""
    if version_of(version) < (2, 10) and settings.nats_replicas > 1 and not settings.blob_url:
        problem = f"version {version} can lose a replicated object store's workspaces when a node restarts"
        yield fault("nats", problem, "upgrade NATS, or keep workspaces in S3 with blob_url")


def judge_stream(stream: Stream, info: JsonObject) -> Iterator[Finding]:
    name, config, cluster = f'the stream "{stream.name}"', info["config"], info.get("cluster", {})
    for change in stream.raises(config):
        for field, value in change.items():
            remedy = "start a relay or a handler with these settings, which changes it or says why it cannot"
            yield fault("nats", f"{name} has {field} {config[field]}, where the settings ask for {value}", remedy)
    if behind := [peer["name"] for peer in cluster.get("replicas", ()) if peer.get("offline") or not peer["current"]]:
        yield warning("nats", f"{name} has no current copy on {named(behind)}", "bring those servers back")
    if config["max_age"] and "max_age" not in stream.options:
        yield fault("nats", f"{name} has a max_age, so it drops workspaces", "remove it with `nats stream edit`")
    if 0 < (size := config["max_bytes"]) * NEARLY_FULL < (used := info["state"]["bytes"]):
        problem = f"{name} holds {used / MiB:,.0f} of its {size / MiB:,.0f} MiB, and takes no more when it is full"
        yield warning("nats", problem, f"raise {stream.size_setting}")


def judge_account(account: AccountInfo, replicas: int, missing: list[Stream], *, is_alone: bool) -> Iterator[Finding]:
    """Judge the account's room, and foresee what it will refuse when a service creates the `missing` streams."""
    tier = tier_of(account, replicas)
    limits = tier.limits

    def refusal(problem: str, code: int, stream: Stream | None = None) -> Finding:
        return fault("nats", problem, remedy_for(code, stream))

    if is_alone and replicas > 1:
        yield refusal(f"a single server cannot keep {replicas} copies", refusals.NOT_CLUSTERED)
    if account.tiers and tier is account:
        yield refusal(f"the account has only the tiers {', '.join(sorted(account.tiers))}", refusals.NO_TIER)
    if missing and 0 < limits.max_streams < tier.streams + len(missing):
        problem = f"the account has {tier.streams} of its {limits.max_streams} streams, and {len(missing)} are to come"
        yield refusal(problem, refusals.TOO_MANY_STREAMS)
    for stream in missing:
        if any(0 < limit < (stream.size or 0) for limit in (limits.storage_max_stream_bytes, limits.max_storage)):
            yield refusal(f"{stream.size_setting} is more than the account allows", refusals.SIZE_TOO_LARGE, stream)
        remedy = "start a relay or a handler with these settings, which creates it or says why it cannot"
        yield warning("nats", f'the stream "{stream.name}" does not exist', remedy)
    used = tier.storage if tier is account else tier.storage / replicas  # A tier's limit counts one copy.
    if 0 < limits.max_storage * NEARLY_FULL < used:
        problem = f"JetStream uses {used / MiB:,.0f} of the account's {limits.max_storage / MiB:,.0f} MiB"
        yield warning("nats", problem, "raise the limit, or keep workspaces in S3 with blob_url")
