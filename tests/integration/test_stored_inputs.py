"""What Redis keeps of a turn that has an open input, when its handler leaves or is lost."""

import pytest
import redis

from tests.harness.store import claim, new_prefix, new_turn
from turnpike_core.config.settings import Settings
from turnpike_core.contract.inputs import Input
from turnpike_core.contract.turns import Outcome
from turnpike_core.store import Store
from turnpike_core.store.inputs import new_input_id
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.store.transcripts import TranscriptChange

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
