"""What `max_running` lets through to the handlers, and what the autoscaler is told, on a real Redis."""

import pytest

from tests.harness.store import claim, new_prefix, new_turn
from turnpike_core.config.settings import Settings
from turnpike_core.contract.live import PoolLimits
from turnpike_core.contract.turns import Outcome
from turnpike_core.store import Store
from turnpike_core.store.fleet import Presence
from turnpike_core.store.keys import turn_key
from turnpike_core.store.leases import Lease
from turnpike_relay.metrics import load


@pytest.fixture
async def store(redis_url, monkeypatch):
    monkeypatch.setattr("turnpike_core.store.sweeps._PATIENCE_MS", 0)
    async with Store.open(Settings(redis_url=redis_url, prefix=new_prefix())) as store:
        yield store


async def sweep(store, max_running):
    """The turns that it lets go to the handlers."""
    return dispatched((await store.sweeps.look({"default": PoolLimits(max_running=max_running)})).effects)


async def admit(store, *details, **fields):
    return dispatched((await store.turns.admit(new_turn(*details, **fields))).effects)


def dispatched(effects):
    return [invocation.turn for invocation in effects.invocations]


async def told(store):
    return load(await store.fleet.overview(), "default")


async def test_load_is_max_running_however_many_turns_wait_and_however_long(store):
    await sweep(store, 2)
    let_go = [turn for number in range(100) for turn in await admit(store, f"turn-{number}")]
    assert (len(let_go), await told(store)) == (2, {"queued": 2, "running": 0, "load": 2})
    assert [await sweep(store, 2) for _ in range(10)] == [[]] * 10

    leases = [Lease(turn) for turn in let_go]
    for lease in leases:
        await claim(store, lease)
    assert await told(store) == {"queued": 0, "running": 2, "load": 2}
    assert len(dispatched(await store.leases.settle(leases[0], Outcome()))) == 1
    assert await told(store) == {"queued": 1, "running": 1, "load": 2}


async def test_load_follows_a_limit_that_is_lowered_or_raised(store):
    for number in range(20):
        await admit(store, f"turn-{number}")
    for max_running in (3, 0, 5):
        await sweep(store, max_running)
        assert (await told(store))["load"] == max_running


async def test_a_turn_that_no_handler_can_run_does_not_keep_the_pools_room_from_the_others(store):
    await sweep(store, 1)
    await admit(store, "unserved", agent="codex")
    assert await admit(store, "served") == []
    await store.leases.renew([], Presence(id="h", name="h", pool="default", slots=1, agents=["claude"]))
    assert await sweep(store, 1) == [turn_key("claude", "served")]
    assert (await told(store))["load"] == 1


async def test_sessions_with_long_lines_of_turns_take_turns_with_a_newcomer(store):
    await sweep(store, 1)
    ready = [turn for n in range(20) for turn in await admit(store, f"busy-{n}", f"session-{n % 2}", on_busy="enqueue")]
    await admit(store, "newcomer")
    for _ in range(2):
        await claim(store, lease := Lease(ready.pop()))
        ready += dispatched(await store.leases.settle(lease, Outcome()))
    assert ready == [turn_key("claude", "newcomer")]
