"""Leases, leadership and queue time when a real Redis's clock steps."""

import time

import pytest

from tests.harness.clock import RedisClock
from tests.harness.store import claim, new_prefix, new_turn
from tests.harness.waiting import until
from turnpike_core.config.settings import Settings
from turnpike_core.store import Store
from turnpike_core.store.keys import turn_key
from turnpike_core.store.leases import Lease


@pytest.fixture(scope="module")
def server(servers):
    server = servers.add_redis("stepping-redis")
    server.wait_ready()
    server.clock = RedisClock(server)
    return server


async def overdue(store):
    return [turn.turn_id for turn in (await store.sweeps.look({})).overdue]


async def leads(store, relay):
    return (await store.fleet.lead(relay, relay, may_depose=True)).leading


async def test_a_step_forward_costs_no_lease_no_queue_time_and_no_leadership(server):
    settings = Settings(redis_url=server.url, prefix=new_prefix(), lease_seconds=45, queue_seconds=50)
    async with Store.open(settings) as active, Store.open(settings) as standby:
        assert (await leads(active, "active"), await leads(standby, "standby")) == (True, False)
        for turn_id in ("running", "queued"):
            await active.turns.admit(new_turn(turn_id))
        await claim(active, Lease(turn_key("claude", "running")))

        server.clock.step(60)
        assert await overdue(active) == []
        assert (await leads(standby, "standby"), await leads(active, "active")) == (False, True)
        assert await overdue(active) == []


@pytest.mark.parametrize("seconds", [3600, -3600])
async def test_a_dead_handler_and_a_dead_leader_are_still_found_a_lease_after_a_step(server, seconds):
    async with Store.open(Settings(redis_url=server.url, prefix=new_prefix(), lease_seconds=0.5)) as store:
        await leads(store, "dead")
        await store.turns.admit(new_turn("orphan"))
        await claim(store, Lease(turn_key("claude", "orphan")))

        server.clock.step(seconds)
        stepped_at = time.monotonic()
        await until(lambda: leads(store, "standby"))
        assert await until(lambda: overdue(store)) == ["orphan"]
        assert time.monotonic() - stepped_at >= 0.49


@pytest.mark.parametrize("seconds", [3600, -3600])
async def test_a_queued_turn_still_times_out_after_a_step_that_two_relays_see(server, seconds):
    settings = Settings(redis_url=server.url, prefix=new_prefix(), queue_seconds=0.5)
    async with Store.open(settings) as active, Store.open(settings) as standby:
        for relay in (active, standby):
            await leads(relay, "relay")
        await active.turns.admit(new_turn("unserved"))

        server.clock.step(seconds)
        for relay in (active, standby):
            await leads(relay, "relay")
        assert await until(lambda: overdue(active), timeout=5) == ["unserved"]
