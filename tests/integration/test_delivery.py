"""Following a session's feeds on a real Redis, with an engine that is slow to confirm what it was sent."""

import asyncio
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.harness.store import claim, new_turn
from tests.harness.waiting import until
from turnpike_core.agents import AGENTS
from turnpike_core.broker import news
from turnpike_core.config.settings import Settings
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.turns import Outcome, TurnSpec
from turnpike_core.engine import EngineError
from turnpike_core.runtime.tasks import Background, forever, race
from turnpike_core.store import Store
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.store.turns import NewTurn
from turnpike_relay.delivery import Delivery
from turnpike_relay.sinks.console import ConsoleSink


class Sink:
    name = "test"

    def __init__(self):
        self.feeds = []

    def wants(self, session, feed, may_be_child=True):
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


@pytest.mark.parametrize("parent", [None, "parent"])
async def test_without_a_state_worker_the_console_reads_only_the_feeds_of_children(redis_url, parent):
    async with Store.open(Settings(redis_url=redis_url, prefix=f"t{uuid.uuid4().hex[:12]}")) as store:
        await store.turns.admit(new_turn("turn", parent_session_id=parent))
        await claim(store, lease := Lease(turn_key("claude", "turn")))
        ((message, headers),) = news.encode(await store.leases.settle(lease, Outcome()), {}, news.INLINE_BYTES)
        link = mock.AsyncMock(**{"call.side_effect": EngineError("function_not_found", "")})
        console = ConsoleSink(link, store, AGENTS["claude"].contract, mirror=True)

        def wants(headers):
            (growth,) = news.News.decode(message, headers or {}).feeds
            return console.wants(growth.session, growth.feed, growth.may_be_child)

        assert wants(headers)
        with mock.patch("turnpike_core.engine.neighbour._ASK_AGAIN_SECONDS", 3600):
            await console.removed(session_key("claude", "other"), "other", was_child=False)
        assert (wants(headers), wants({})) == (parent is not None, True)  # An earlier release sends no header.


@asynccontextmanager
async def delivering(redis_url, *sinks):
    """Yields a function that stores a new session's raw events and announces them."""
    async with Store.open(Settings(redis_url=redis_url, prefix=f"t{uuid.uuid4().hex[:12]}")) as store:
        delivery = Delivery(store, mock.AsyncMock(), "claude", sinks)

        async def emit(name, raw):
            await store.turns.admit(new_turn(name))
            await claim(store, lease := Lease(turn_key("claude", name)))
            (growth,) = (await store.leases.append(lease, raw, [])).feeds
            delivery.hear(growth)

        (running := Background()).start("delivering", delivery.run())
        yield emit
        await running.cancel()


class SlowSink(Sink):
    name = "slow"

    def __init__(self):
        super().__init__()
        self.holding, self.let_go = 0, asyncio.Event()

    async def deliver(self, source, page):
        self.holding += 1
        await self.let_go.wait()
        await super().deliver(source, page)


async def test_a_stalled_sink_has_few_followers_and_later_gets_every_session(redis_url, monkeypatch):
    monkeypatch.setattr("turnpike_relay.delivery.MAX_FOLLOWERS", 5)
    monkeypatch.setattr("turnpike_relay.delivery._SCAN_SECONDS", 0.05)
    monkeypatch.setattr("turnpike_relay.follower._MAX_LINGERING", 0)
    async with delivering(redis_url, slow := SlowSink(), quick := Sink()) as emit:
        for number in range(20):
            await emit(str(number), [b"{}"])
        await until(lambda: len(quick.feeds) == 20)
        assert slow.holding == 5
        slow.let_go.set()
        await until(lambda: len(slow.feeds) == 20)


async def test_a_stalled_sink_holds_few_large_pages_and_holds_up_no_other(redis_url):
    async with delivering(redis_url, slow := SlowSink(), quick := Sink()) as emit:
        for number in range(10):
            await emit(str(number), [b'{"text": "%s"}' % (b"x" * 3_000_000)])
        await until(lambda: len(quick.feeds) == 10)
        assert slow.holding <= 5
        slow.let_go.set()
        await until(lambda: len(slow.feeds) == 10)


async def test_an_event_that_a_sink_cannot_take_costs_that_event(redis_url, caplog):
    class Choosy(Sink):
        async def deliver(self, source, page):
            self.feeds += [event["n"] for event in page.events]

    async with delivering(redis_url, sink := Choosy()) as emit:
        await emit("one", [b'{"n": 1}', b"[]", b'{"n": 3}'])
        await until(lambda: sink.feeds == [1, 3])
        assert caplog.text.count("delivering an event") == 1
