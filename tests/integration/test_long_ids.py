"""A script that reads many sessions brings a bounded reply, however long their ids are."""

import pytest

from tests.harness.store import claim, new_prefix, new_turn
from tests.harness.waiting import until
from turnpike_core.config.settings import Settings
from turnpike_core.store import Store
from turnpike_core.store.keys import turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.values.units import MiB

COUNT = 12


@pytest.fixture
async def store(redis_url, monkeypatch):
    async def command(*args, **options):
        reply = await real(*args, **options)
        assert len(reply[0]) < 6 * MiB
        return reply

    async with Store.open(Settings(redis_url=redis_url, prefix=new_prefix(), queue_seconds=0.001)) as store:
        for number in range(COUNT):
            await store.turns.admit(new_turn(str(number), f"{number}{'x' * MiB}"))
        real = store.database.command
        monkeypatch.setattr(store.database, "command", command)
        yield store


async def test_a_scan_reads_a_few_long_records_at_a_time_and_skips_none(store):
    assert len([serial async for serial, _ in store.sessions.scan("claude")]) == COUNT


async def test_a_sweep_finds_every_overdue_turn(store):
    async def all_overdue():
        return len((await store.sweeps.look({})).overdue) == COUNT

    await until(all_overdue)


async def test_the_overview_lists_as_many_running_turns_as_fit(store):
    for number in range(COUNT):
        await claim(store, Lease(turn_key("claude", str(number))))
    overview = await store.fleet.overview(turns=1000)
    assert 0 < len(overview.turns) < overview.pools[0].running == COUNT
