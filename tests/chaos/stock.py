"""Taking stock of Redis, the blob store and the services' disks. This alone looks inside Turnpike's storage."""

import asyncio
import contextlib
import json
import os
import re
import time
from base64 import urlsafe_b64decode
from pathlib import Path

import nats
import redis

from tests.chaos import witness
from tests.chaos.history import Stock
from tests.chaos.history_checks import stock_faults
from tests.harness import eventually, scaled
from tests.harness.faults import redis_contents
from tests.harness.parts import audit
from tests.harness.redis_cluster import client
from turnpike_core.blobs import open_blobs
from turnpike_core.broker.streams import blob_stream
from turnpike_core.config.settings import Settings
from turnpike_core.snapshots.format import Snapshot, damage_report, stored_index

_STREAM = blob_stream(Settings())
_META, _CHUNKS = "$O.turnpike-blobs.M.", "$O.turnpike-blobs.C."
_UNFINISHED = re.compile(r":(pinned:.*|unheld|trash|trash:blobs)$")
_OF_A_SESSION = re.compile(r":part:|-[0-9a-f]{32}")
_SWEEPING_SECONDS = 20


def take_stock(deployment, history, *, emptied):
    """The services clear up in the background, so a stock with faults counts only when they have had time to."""
    give_up, whole = time.monotonic() + scaled(_SWEEPING_SECONDS), set()
    while True:
        stock = Stock(emptied=emptied, whole=whole)
        _look_in_redis(deployment, stock)
        asyncio.run(_look_in_blobs(deployment.nats.url, stock, deployment.fleet.settings.get("nats_replicas", 1)))
        if emptied:
            stock.traces += _traces_on_disks(deployment.fleet)
        if not any(stock_faults(stock, history)) or time.monotonic() > give_up:
            return history.stocks.append(stock)
        whole = stock.whole
        time.sleep(0.5)


def blobs_in_use(deployment):
    """It waits for a Redis that another fault has taken away."""

    def look():
        with contextlib.suppress(redis.RedisError), client(deployment.redis) as connection:
            return audit(connection, f"{deployment.key_root}:")

    return eventually(look, "Redis to answer").blobs


def _look_in_redis(deployment, stock):
    with client(deployment.redis) as connection:
        found = audit(connection, f"{deployment.key_root}:")
        stock.miscounted, stock.used = dict(found.wrong), found.blobs
        keys = sorted(key.decode() for key in connection.scan_iter(count=1000))
        stock.keys = [key for key in keys if _UNFINISHED.search(key) or (stock.emptied and _OF_A_SESSION.search(key))]
        stock.first_packs = dict(_first_packs(connection, [key for key in keys if ":session:" in key]))
        if stock.emptied:
            contents = redis_contents(connection).items()
            stock.traces += [key.decode() for key, value in contents if witness.has_trace(repr(value))]


def _first_packs(connection, sessions):
    for session_id, snapshot in (connection.hmget(session, "session_id", "snapshot") for session in sessions):
        if snapshot:
            yield session_id.decode(), Snapshot.decode(snapshot.decode()).packs[0].blob


async def _look_in_blobs(url, stock, replicas):
    async with await nats.connect(url) as connection:
        stream, blobs = connection.jetstream(), open_blobs(Settings(nats_replicas=replicas), connection)
        for name in stock.used - stock.whole:
            if await blobs.get(name, Path(os.devnull)):
                stock.whole.add(name)
        subjects = set((await stream.stream_info(_STREAM.name, subjects_filter=">")).state.subjects or ())
        subjects.discard(_STREAM.probe_subject)  # What a killed probe leaves goes with later ones, minutes apart.
        chunks = {subject for subject in subjects if subject.startswith(_CHUNKS)}
        companions = {*map(damage_report, stock.used), *map(stored_index, stock.used)}  # They go with their blob.
        for subject in subjects - chunks:
            with contextlib.suppress(nats.js.errors.NotFoundError):
                chunks.discard(_CHUNKS + json.loads((await stream.get_last_msg(_STREAM.name, subject)).data)["nuid"])
                stock.stored |= {urlsafe_b64decode(subject.removeprefix(_META)).decode()} - companions
        stock.stray_chunks = sorted(chunks)


def _traces_on_disks(fleet):
    for service in (*fleet.relays, *fleet.handlers.values()):
        for folder, _, names in os.walk(service.directory):
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    is_searched = path.is_file() and not path.is_symlink() and path != service.log_path
                    if is_searched and witness.has_trace(path.read_text("latin-1")):
                        yield str(path.relative_to(fleet.directory))
