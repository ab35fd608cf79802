"""What Redis keeps of a turn's inputs and messages, at moments that are hard to bring about with services."""

from dataclasses import replace

import pytest
import redis

from tests.harness.store import claim, new_prefix, new_turn
from turnpike_core.config.settings import Settings
from turnpike_core.contract import frames
from turnpike_core.contract.inputs import Answer, Input
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import InputExpired
from turnpike_core.store import Store
from turnpike_core.store.inputs import new_input_id
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.store.transcripts import TranscriptChange
from turnpike_core.values import jsonio

DAY = 86_400_000
TURN = turn_key("claude", "turn")
CALL_ENDS = b'{"type":"function_execution_end"}'


@pytest.fixture
async def store(redis_url):
    async with Store.open(Settings(redis_url=redis_url, prefix=new_prefix())) as store:
        yield store


@pytest.fixture
def stored(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
async def lease(store):
    """That of a running turn, whose prompt is in its checkpoint."""
    await store.turns.admit(new_turn("turn", "session"))
    await claim(store, lease := Lease(TURN))
    await store.leases.prompted(lease, model="", cwd="", subdir="", new_conversation=False)
    await store.leases.checkpoint(lease, TranscriptChange(), None, has_prompt=True)
    return lease


async def ask(store, lease):
    asked = Input(input_id=new_input_id(TURN), kind="approval", function_call_id="call", function_id="f", args={})
    await store.inboxes.ask(lease, asked, 90 * DAY, at_rest_after=lease.batches)
    return asked.input_id


async def test_the_feeds_of_a_parked_turn_outlast_its_input(store, stored, lease):
    await ask(store, lease)
    await store.leases.append(lease, [b"{}"], [CALL_ENDS])
    await store.leases.requeue(lease, Outcome())
    key, feed = store.database.key, f"feed:{session_key('claude', 'session')}"
    ends = stored.zmscore(key("lifetimes"), [feed, f"{feed}:raw", f"{feed}:agent"])
    assert min(ends) > stored.zscore(key("input_deadlines"), TURN)


async def lose_handler(store, stored):
    stored.zadd(store.database.key("deadlines"), {TURN: 1})
    (overdue,) = (await store.sweeps.look({})).overdue
    return overdue


async def test_the_time_that_a_lost_handler_held_its_inputs_is_not_the_turns_own(store, stored, lease):
    async def hold_for_a_day():
        input_id = await ask(store, lease)
        for field in ("since", "input_since"):
            stored.hincrby(store.database.key("turn", TURN), field, -DAY)
        return input_id

    await store.inputs.respond("claude", await hold_for_a_day(), Answer(decision="allow"))
    input_id = await hold_for_a_day()
    await store.sweeps.requeue(await lose_handler(store, stored))
    await store.inputs.respond("claude", input_id, Answer(decision="allow"))
    claimed, _ = await claim(store, Lease(TURN))
    assert (claimed.running_ms // DAY, claimed.held_ms // DAY) == (2, 2)


async def test_a_turn_stays_at_rest_until_another_call_begins(store, stored, lease):
    await ask(store, lease)
    await store.leases.append(lease, [], [b'{"type":"message_complete"}', CALL_ENDS])
    assert (await lose_handler(store, stored)).at_rest
    await store.leases.append(lease, [], [jsonio.dumps(frames.execution_start("another", "f", {}))])
    assert not (await lose_handler(store, stored)).at_rest


async def test_a_turn_that_is_stopped_with_a_message_is_aborted_even_if_its_agent_had_finished(store):
    await store.turns.admit(replace(new_turn("turn", "session"), format=2))
    await claim(store, lease := Lease(TURN))
    await store.turns.admit(new_turn("message", "session", on_busy="steer"))
    await store.turns.stop("claude", "session")
    await store.leases.settle(lease, Outcome(result="done", cost_usd=1))
    outcome = (await store.turns.read(turn_key("claude", "message"))).closing.outcome
    assert (outcome.stop_reason, outcome.cost_usd) == ("aborted", 1)


async def test_an_input_is_over_once_the_first_release_has_settled_its_turn(store, stored, lease):
    input_id = await ask(store, lease)
    name, index = store.database.key("turn", TURN), store.database.key("inputs", "claude")
    left = {field: value for field, value in stored.hgetall(name).items() if field.startswith(b"input")}
    await store.leases.settle(lease, Outcome())
    stored.hdel(name, f"resolved:{input_id}")
    stored.hset(name, mapping=left)
    stored.zadd(index, {TURN: 1})
    assert (await store.turns.read(TURN)).state == "settled"
    assert await store.inputs.list("claude", None, after="0", count=9, max_bytes=2**20) == ([], None)
    with pytest.raises(InputExpired):
        await store.inputs.respond("claude", input_id, Answer(decision="allow"))
