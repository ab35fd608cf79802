"""What it takes to make a turn's closing frames from a real Redis, however much the turn has printed."""

import asyncio

import pytest

from tests.harness.store import claim, new_prefix, new_turn
from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import Outcome
from turnpike_core.store import Store
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.values import jsonio
from turnpike_core.values.units import MiB


@pytest.fixture
async def store(redis_url):
    async with Store.open(Settings(redis_url=redis_url, prefix=new_prefix())) as store:
        store.scripts, run = [], store.database.run
        store.database.run = lambda call, **options: store.scripts.append(call.script.file) or run(call, **options)
        yield store


async def turn_that_said(store, texts, agent="claude"):
    await store.turns.admit(new_turn("turn", agent=agent))
    await claim(store, lease := Lease(turn_key(agent, "turn")))
    for text in texts:
        message = {"role": "assistant", "content": [{"type": "text", "text": text}]}
        await store.leases.append(lease, [], [jsonio.dumps({"type": "message_complete", "message": message})])
    await store.leases.settle(lease, Outcome())


async def closing_frames(store, from_seq, agent="claude"):
    return (await store.feeds.read(session_key(agent, "turn"), {"agent": from_seq})).pages[0].events


def texts(agent_end):
    return [message["content"][0]["text"] for message in agent_end["messages"]]


async def test_sinks_that_reach_a_closing_together_read_the_turns_frames_once(store):
    await turn_that_said(store, ["one", "two"])
    pages = await asyncio.gather(*(store.feeds.read(session_key("claude", "turn"), {"agent": 2}) for _ in range(3)))
    assert [texts(reading.pages[0].events[1]) for reading in pages] == [["one", "two"]] * 3
    assert store.scripts.count("read_frames.lua") == 1


async def test_a_codex_turns_frames_are_not_read_for_its_closing(store):
    await turn_that_said(store, ["one", "two"], "codex")
    assert [frame["type"] for frame in await closing_frames(store, 2, "codex")] == ["turn_end", "agent_end"]
    assert "read_frames.lua" not in store.scripts


async def test_the_closing_of_a_turn_too_large_for_the_bus_has_its_newest_messages_and_says_so(store):
    await turn_that_said(store, [f"{number:02}".ljust(MiB) for number in range(40)])
    turn_end, agent_end = await closing_frames(store, 40)
    numbers = [int(text) for text in texts(agent_end)]
    assert 16 <= len(numbers) <= 21
    assert numbers == list(range(40 - len(numbers), 40))
    assert (turn_end["truncated"], agent_end["truncated"]) == (True, True)
    assert await closing_frames(store, 41) == [agent_end]
    await store.sessions.remove(session_key("claude", "turn"))
