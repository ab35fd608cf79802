"""Following a session's feeds on a real Redis, with an engine that is slow to confirm what it was sent."""

import asyncio
import uuid
from types import SimpleNamespace

from tests.harness.store import claim
from tests.harness.waiting import until
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.settings import Settings
from turnpike_core.store import Store
from turnpike_core.store.keys import turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.store.turns import NewTurn
from turnpike_core.tasks import forever, race
from turnpike_relay.delivery import Delivery


class Sink:
    name = "test"

    def __init__(self):
        self.feeds = []

    def wants(self, session, feed):
        return True

    async def deliver(self, source, page):
        self.feeds += [page.feed] * len(page.events)


async def test_a_feed_that_begins_after_the_other_is_delivered_without_waiting_for_the_cursors_to_be_saved(redis_url):
    async with Store.open(Settings(redis_url=redis_url, prefix=f"t{uuid.uuid4().hex[:12]}")) as store:
        await store.turns.admit(NewTurn("claude", "one", "turn", "", RunRequest(), TurnSpec(prompt="hi", request={})))
        await claim(store, lease := Lease(turn_key("claude", "turn")))
        delivery = Delivery(store, SimpleNamespace(barrier=forever), "claude", [sink := Sink()])

        async def emit():
            await asyncio.sleep(0)
            for feed, raw, frames in (("raw", [b"{}"], []), ("agent", [], [b"{}"])):
                (growth,) = (await store.leases.append(lease, raw, frames)).feeds
                delivery.hear(growth)
                await until(lambda feed=feed: feed in sink.feeds, timeout=10)

        await race(delivery.run(), emit())
        assert sink.feeds == ["raw", "agent"]
