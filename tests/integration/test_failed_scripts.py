"""A script that fails lets go of its arguments at once. The collector counts objects, so large ones do not wake it."""

import gc
import tracemalloc
from contextlib import closing, contextmanager

import pytest
import redis

from tests.harness.store import new_turn
from turnpike_core.config.settings import Settings
from turnpike_core.errors import StoreFull, StoreUnavailable
from turnpike_core.store import Store, database

PROMPT_BYTES = 2_000_000


@contextmanager
def no_collector():
    gc.disable()
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize("replicas", [0, 1])
async def test_a_redis_that_is_full_read_only_or_gone_costs_no_memory(local, monkeypatch, replicas):
    monkeypatch.setattr(database, "_REPLICATION_MS", 1)
    (server := local.add_redis("redis")).wait_ready()

    async def bytes_kept(expected):
        with no_collector():
            try:
                await store.turns.admit(new_turn("turn", prompt="x" * PROMPT_BYTES))
            except expected:  # `pytest.raises` would keep the traceback.
                pass
            else:
                pytest.fail("the turn was admitted")
            return tracemalloc.get_traced_memory()[0]

    async with Store.open(Settings(redis_url=server.url, redis_replicas=replicas)) as store:
        store.database.patience = 0
        with closing(redis.Redis("127.0.0.1", server.port)) as client:
            client.config_set("maxmemory", 1)
            kept = {"full": await bytes_kept(StoreFull)}
            client.config_set("maxmemory", 0)
            client.replicaof("127.0.0.1", server.port)
            kept["read-only"] = await bytes_kept(StoreUnavailable)
        server.kill()
        kept["gone"] = await bytes_kept(StoreUnavailable)
    assert {state: size for state, size in kept.items() if size > PROMPT_BYTES / 2} == {}
