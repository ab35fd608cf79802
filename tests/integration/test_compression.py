"""Feeds read the same before, while and after their events are compressed, on a real Redis."""

import asyncio
import inspect
from contextlib import nullcontext
from unittest import mock

import pytest
import redis

from tests.harness.store import claim, new_prefix, new_turn
from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import Outcome
from turnpike_core.store import Store, compression
from turnpike_core.store.effects import FEEDS
from turnpike_core.store.feeds import Cursor, NeedsRoom
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.values import jsonio
from turnpike_core.values.units import MiB

SESSION = session_key("claude", "session")
SOURCE = inspect.getsource(asyncio.base_events)


@pytest.fixture
async def store(redis_url):
    async with Store.open(Settings(redis_url=redis_url, prefix=new_prefix())) as store:
        await store.reached()
        with redis.Redis.from_url(redis_url) as store.redis:
            store.feed_key = lambda *feed: store.database.key("feed", SESSION, *feed)
            yield store
            store.redis.unlink(*store.redis.keys(store.database.key("*")))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(compression, "BLOCK_EVENTS", 3)


async def begin(store, turn_id, *texts):
    await store.turns.admit(new_turn(turn_id, "session"))
    await claim(store, lease := Lease(turn_key("claude", turn_id)))
    await say(store, lease, *texts)
    return lease


async def say(store, lease, *texts):
    for text in texts:
        message = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        frames = [{"type": "message_update"}, {"type": "message_complete", "message": message}]
        await store.leases.append(lease, [jsonio.dumps({"said": text})], list(map(jsonio.dumps, frames)))


async def run(store, turn_id, *texts):
    await store.leases.settle(await begin(store, turn_id, *texts), Outcome())


async def page(store, feed, start=0, **options):
    return (await store.feeds.read(SESSION, {feed: start}, **options)).pages[0]


async def replay(store, feed):
    payloads = []
    while (found := await page(store, feed, len(payloads))).events:
        payloads += [found.envelope("claude", "session", seq) for seq in range(found.first, found.next)]
    return payloads


def in_streams(store):
    return [store.redis.xlen(store.feed_key(feed)) for feed in FEEDS]


async def test_every_page_is_as_it_was_and_the_live_turn_stays_in_the_streams(store, small_blocks):
    await run(store, "first", "one", "two", "three")
    await run(store, "silent")
    await run(store, "third", "four")
    live = await begin(store, "live", "five")

    async def pages():
        starts = [(feed, start, count) for feed in FEEDS for start in range(19) for count in (1, 4, 500)]
        return [await page(store, feed, start, count=count) for feed, start, count in starts]

    before = await pages()
    await store.compression.compress(SESSION)
    assert in_streams(store) == [1, 2]
    assert await pages() == before

    await say(store, live, "six")
    await store.leases.settle(live, Outcome())
    frames = await replay(store, "agent")
    assert (await store.turns.read(live.turn)).frames == (14, 20)
    assert [message["content"][0]["text"] for message in frames[-1]["event"]["messages"]] == ["five", "six"]
    assert {payload["epoch"] for payload in frames} == {before[-1].epoch}


async def test_both_feeds_together_take_a_fraction_of_what_one_of_them_says(store):
    await run(store, "turn", *(SOURCE[at : at + 20_000] for at in range(0, len(SOURCE), 20_000)))
    await store.compression.compress(SESSION)
    stored = sum(store.redis.memory_usage(store.feed_key(*feed), samples=0) for feed in ((), ("raw",), ("agent",)))
    assert stored < len(SOURCE) / 3
    assert await store.sizes.session(SESSION, feeds=True) > 2 * len(SOURCE)


async def test_a_large_turn_is_compressed_and_read_in_pieces_and_a_large_event_waits_for_room(store):
    await run(store, "turn", *["x" * (MiB // 2)] * 12, "y" * (3 * MiB), "last")
    before, asked = await replay(store, "raw"), []

    async def make_room(size):
        asked.append(size)
        return nullcontext()

    await store.compression.compress(SESSION, make_room)
    assert in_streams(store) == [0, 0]
    assert [size > 3 * MiB for size in asked if size] == [True, True]
    assert len((await page(store, "raw")).events) <= 8
    assert await replay(store, "raw") == before


async def test_a_page_needs_room_if_its_streams_are_large_or_it_reaches_into_a_block(store, monkeypatch):
    async def needs(start):
        try:
            await page(store, "agent", start, room=MiB // 20)
        except NeedsRoom as error:
            return error.size > MiB
        return None

    await run(store, "large", "x" * MiB)
    assert await needs(3) is True
    monkeypatch.setattr(compression, "BLOCK_EVENTS", 3)
    await store.compression._store(SESSION, await store.compression._read(SESSION, 4 * MiB))
    await run(store, "small", "one")
    assert in_streams(store) == [1, 6]  # The first turn's closing is still there, and its frames are in the block.
    assert [await needs(start) for start in range(8)] == [True] * 4 + [None] * 3 + [True]


async def test_a_large_outcome_waits_for_room_and_a_small_one_does_not(store):
    for turn_id, size in (("small", 1000), ("large", MiB)):
        await store.leases.settle(lease := await begin(store, turn_id), Outcome(result="x" * size))
        view = await store.turns.read(lease.turn, make_room := mock.AsyncMock())
        assert len(view.closing.outcome.result) == size
        assert [call.args[0] > MiB for call in make_room.await_args_list] == [True] * (turn_id == "large")


async def test_later_turns_put_compression_off_only_while_the_events_are_few(store):
    index, put_off = store.database.key("uncompressed"), []
    for count in (1, 50):
        store.redis.zadd(index, {SESSION: 1})
        await run(store, f"says {count}", *["text"] * count)
        put_off.append(store.redis.zscore(index, SESSION) > 1)
    assert put_off == [True, False]


async def test_events_of_an_earlier_release_gain_no_turn_or_time(store):
    for seq in range(2):
        store.redis.xadd(store.feed_key("raw"), {"event": "{}"}, f"{seq}-1")
    store.redis.hset(store.feed_key(), "raw", "epoch")
    await run(store, "turn", "new")
    await store.compression.compress(SESSION)
    stamped = [payload.keys() & {"turn_id", "at_ms"} for payload in await replay(store, "raw")]
    assert (in_streams(store), stamped) == ([0, 0], [set(), set(), {"turn_id", "at_ms"}])


async def test_a_turn_that_was_stopped_while_it_waited_has_its_own_id_on_its_closing_frames(store):
    live = await begin(store, "live")
    await store.turns.admit(new_turn("waiting", "session", on_busy="enqueue"))
    await store.turns.stop("claude", "session", "waiting")
    await store.leases.settle(live, Outcome())
    assert [payload["turn_id"] for payload in await replay(store, "agent")] == ["live"] * 2 + ["waiting"] * 2


async def test_a_slow_sink_goes_on_from_its_cursor(store, small_blocks):
    await run(store, "turn", "one", "two", "three")
    epochs = {feed: (await page(store, feed)).epoch for feed in FEEDS}
    await store.compression.compress(SESSION)

    async def reach(**positions):
        cursors = [Cursor("slow", feed, epochs[feed], at) for feed, at in positions.items()]
        await store.feeds.save_cursors({SESSION: cursors}, ["slow"])
        return await store.feeds.undelivered()

    assert await reach(raw=2, agent=8) == [SESSION]
    assert (await page(store, "raw", sink="slow")).events == [{"said": "three"}]
    assert await reach(raw=3) == []


async def test_two_relays_that_compress_at_once_store_each_event_once(store, small_blocks):
    await run(store, "turn", *"abcdef")
    before = await replay(store, "agent")
    await asyncio.gather(*(store.compression.compress(SESSION) for _ in range(3)))
    assert (in_streams(store), await replay(store, "agent")) == ([0, 0], before)
    assert store.redis.hget(store.feed_key(), "blocks") == b"7"


@pytest.mark.parametrize("change", ["rollback", "deletion"])
async def test_a_block_of_events_that_redis_no_longer_has_is_not_stored(store, monkeypatch, change):
    await run(store, "first", "kept")
    saved = {key: store.redis.dump(key) for key in store.redis.keys(store.database.key("*"))}
    await run(store, "second", "lost")
    in_thread = compression.in_thread

    async def change_meanwhile(*work):
        await asyncio.sleep(0.002)  # Events are told apart by their millisecond.
        if change == "rollback":
            store.redis.unlink(*store.redis.keys(store.database.key("*")))
            for key, value in saved.items():
                store.redis.restore(key, 0, value)
        else:
            await store.sessions.remove(SESSION)
            await run(store, "first", "kept")
        await run(store, "second", "new")
        return await in_thread(*work)

    monkeypatch.setattr(compression, "in_thread", change_meanwhile)
    await store.compression.compress(SESSION)
    assert (await page(store, "raw")).events == [{"said": "kept"}, {"said": "new"}]


@pytest.mark.parametrize("field", ["block1", "ends1"])
async def test_a_damaged_block_leaves_no_gap_and_spares_later_ones(store, caplog, field):
    for text in ("one", "two", "three"):
        await run(store, text, text)
        await store.compression.compress(SESSION)
    store.redis.hset(store.feed_key(), field, store.redis.hget(store.feed_key(), field)[:-1] + b"!")
    first, _, last = (await page(store, "raw")).events
    assert (first, last) == ({"type": "unreadable"}, {"said": "three"})
    assert "a block of events in Redis cannot be read" in caplog.text


async def test_a_feed_whose_blocks_are_lost_begins_again_in_a_new_epoch(store):
    await run(store, "first", "one")
    await store.compression.compress(SESSION)
    epoch = (await page(store, "raw")).epoch
    store.redis.delete(store.feed_key())
    await run(store, "second", "two")
    found = await page(store, "raw")
    assert (found.events, found.epoch == epoch) == ([{"said": "two"}], False)


async def test_the_streams_of_a_format_1_session_are_left_whole(store):
    await run(store, "turn", "one")
    store.redis.hset(store.database.key("session", SESSION), "format", 1)
    await store.compression.compress(SESSION)
    assert in_streams(store) == [1, 4]
