"""Hundreds of turns and thousands of sessions, on services in this process. They are too slow for `make quick`."""

from itertools import accumulate

import pytest

from tests.harness import eventually, script
from tests.harness.examples import examples
from tests.harness.inprocess_fleet import InProcessFleet
from tests.harness.pooled import *  # noqa: F403 (the fixtures)
from tests.harness.pooled import add_pools
from tests.harness.sessions import AGENTS, ENDED, Session, ending, failed, listed
from turnpike_core.contract.turns import Record
from turnpike_core.store.transcripts import TranscriptChange

pytestmark = pytest.mark.no_cover


@pytest.fixture
def fleet(tmp_path, redis_url, nats_url):
    with InProcessFleet(tmp_path, redis_url, nats_url) as fleet:
        yield fleet


@pytest.fixture
def pooled(fleet):
    add_pools(fleet)
    return fleet


def load(caller, pool):
    return next(found for found in caller.call("turnpike::fleet")["pools"] if found["name"] == pool)


def most_at_once(results):
    """By Redis's own clock, which stamps every claim and every settlement."""
    changes = []
    for result in results:
        phases = result["phases_ms"]
        claimed = result["admitted_at_ms"] + phases["waiting"] + phases["queued"]
        changes += [(claimed, 1), (claimed + phases["starting"] + phases["running"], -1)]
    return max(accumulate(change for _, change in sorted(changes)))


def test_a_long_batch_holds_up_no_other_pool_and_keeps_to_max_running(pooled, caller, live, add_handlers):
    add_handlers(pool="batch", agents=AGENTS)
    live(pools={"batch": {"max_running": 2}})
    queued = 4 * examples(75, least=30)
    batch = [Session(caller, AGENTS[n % 2], pool="batch") for n in range(2 + queued)]
    turns = [session.start(script({"hold": "go"})) for session in batch[:2]]
    eventually(lambda: pooled.model.held("go") == 2)
    # Most of them find no directory, so that they hold a slot without the price of a workspace.
    turns += [
        session.start(cwd="/no/such/directory" if n % (queued // 4) else None) for n, session in enumerate(batch[2:])
    ]

    assert Session(caller).run()["result"] == "reply 1"
    assert load(caller, "batch").items() >= {"running": 2, "queued": queued, "held": queued}.items()

    pooled.model.release("go")
    results = [session.settled(turn) for session, turn in zip(batch, turns, strict=True)]
    endings = [ending(result["outcome"]) for result in results]
    assert (endings.count(ENDED), endings.count(failed("cwd_not_found"))) == (6, queued - 4)
    assert most_at_once(results) == 2
    assert len({result["handler"] for result in results}) == 2


def test_a_bare_list_has_ten_thousand_sessions_and_a_cursor(fleet):
    async def store_sessions():
        for name in names:
            await fleet.deployment.store.sessions.bring_in("claude", Record(session_id=name), TranscriptChange(), None)

    names = [f"s{n}" for n in range(10_003)]
    fleet.add_relay(wait=False, agents="claude")
    fleet.run(store_sessions)
    fleet.wait_ready()
    session = Session(fleet.caller())
    page, cursor = listed(session)
    assert page == names[:10_000]
    assert listed(session, cursor=cursor) == (names[10_000:], None)
