"""Spending in the store: once, as it happens, and whatever becomes of its handler and its session."""

import asyncio
import json
import time

import pytest

from tests.harness.store import claim, new_turn
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import HandlerLost, LeaseLost
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.store.ledger import Amounts, Reading
from turnpike_core.values.units import MiB

DAY_MS = 86_400_000
SESSION, TURN = session_key("claude", "s"), turn_key("claude", "t")


def reading(known=True, **dollars):
    """Each dollar buys 100 tokens."""
    amounts = Amounts.known if known else Amounts.estimate
    by_model = {model: amounts(cost, {"input_tokens": 100 * cost}) for model, cost in dollars.items()}
    return Reading(by_model, {"input_tokens": 100 * sum(dollars.values())})


async def begin(store, turn_id="t"):
    await store.turns.admit(new_turn(turn_id, "s"))
    await claim(store, lease := Lease(turn_key("claude", turn_id)))
    return lease


async def entered(store):
    """Each model's dollars, tokens, and whether the dollars are an estimate."""
    rows = [row async for row in store.ledger.rows()]
    totals = {row.model: sum((one.amounts for one in rows if one.model == row.model), Amounts()) for row in rows}
    return {model: (one.cost / 1e9, one.tokens["input_tokens"], bool(one.estimated)) for model, one in totals.items()}


async def totals(store):
    """The session's cost, and its last turn's cost and tokens."""
    turn = (await store.history.turns("claude", "s", after=0, count=9, max_bytes=MiB)).turns[-1]
    return (await store.sessions.read(SESSION)).record.cost_usd, turn.cost_usd, turn.usage["input_tokens"]


async def overdue(deployment):
    deployment.redis.zadd(deployment.key("deadlines"), {TURN: 1})
    return (await deployment.store.sweeps.look({})).overdue[0]


def counted(deployment):
    return float(deployment.redis.hget(deployment.key("stats"), "claude|default|cost") or 0)


async def test_spending_shows_at_once_and_a_correction_replaces_it(deployment):
    lease = await begin(store := deployment.store)
    await store.leases.spend(lease, reading(known=False, alias=3, small=1))
    assert (await totals(store), counted(deployment)) == ((4, 4, 400), 0)
    assert await entered(store) == {"alias": (3, 300, True), "small": (1, 100, True)}

    await store.leases.settle(lease, Outcome(), reading(big=2, small=1))
    assert (await totals(store), counted(deployment)) == ((3, 3, 300), 3)
    assert await entered(store) == {"big": (2, 200, False), "small": (1, 100, False)}


async def test_a_reading_that_is_repeated_late_or_without_the_lease_changes_nothing(deployment):
    lease = await begin(store := deployment.store)
    for cost in (1, 2, 2):
        await store.leases.spend(lease, reading(m=cost))
    await store.leases.spend(Lease(TURN, lease.token), reading(m=1))
    with pytest.raises(LeaseLost):
        await store.leases.spend(Lease(TURN, readings=9), reading(m=9))
    assert (await totals(store), await entered(store)) == ((2, 2, 200), {"m": (2, 200, False)})


async def test_a_turn_keeps_what_each_of_its_handlers_spent_though_they_were_lost(deployment):
    lease = await begin(store := deployment.store)
    await store.leases.spend(lease, reading(m=1))
    await store.leases.requeue(lease, Outcome(), reading=reading(m=2))
    await claim(store, lease := Lease(TURN))
    await store.leases.spend(lease, reading(m=4))
    assert await store.sweeps.requeue(await overdue(deployment))
    await claim(store, lease := Lease(TURN))
    await store.leases.spend(lease, reading(m=8))
    await store.sweeps.settle(await overdue(deployment), Outcome().failed(HandlerLost("lost")))
    await store.sweeps.look({})

    assert (await store.turns.read(TURN)).closing.record.cost_usd == counted(deployment) == 14
    assert (await totals(store), await entered(store)) == ((14, 14, 1400), {"m": (14, 1400, False)})


async def test_the_next_reading_mends_a_rollback(deployment):
    lease, redis = await begin(store := deployment.store), deployment.redis
    await store.leases.spend(lease, reading(m=1))
    saved = {key: redis.dump(key) for key in redis.scan_iter(deployment.key("*"))}
    await store.leases.spend(lease, reading(m=2))
    for key, value in saved.items():
        redis.restore(key, 0, value, replace=True)
    await store.leases.spend(lease, reading(m=3))
    assert (await totals(store), await entered(store)) == ((3, 3, 300), {"m": (3, 300, False)})


async def test_a_correction_after_midnight_is_taken_from_the_day_of_the_estimate(deployment):
    lease, redis = await begin(store := deployment.store), deployment.redis
    await store.leases.spend(lease, reading(known=False, m=5))
    meter = json.loads(redis.hget(deployment.key("turn", TURN), "meter"))
    yesterday = meter["models"]["m"][0]["day"] = meter["models"]["m"][0]["day"] - 1
    redis.hset(deployment.key("turn", TURN), "meter", json.dumps(meter))
    for kind in ("ledger", "spent"):
        redis.rename(deployment.key(kind, str(yesterday + 1)), deployment.key(kind, str(yesterday)))

    async def days():
        return [(row.day > yesterday, row.amounts.cost / 1e9) async for row in store.ledger.rows()]

    await store.leases.spend(lease, reading(known=False, m=7))
    assert await days() == [(False, 5), (True, 2)]
    await store.leases.settle(lease, Outcome(), reading(m=4))
    assert (await days(), await entered(store)) == ([(False, 4)], {"m": (4, 400, False)})
    assert redis.hget(deployment.key("spent", str(yesterday)), "") == b"4000000000"


async def test_the_ledger_outlasts_a_rewind_a_fork_and_a_deletion_for_400_days(deployment):
    store = deployment.store
    for turn_id in ("t", "u"):
        await store.leases.settle(await begin(store, turn_id), Outcome(), reading(m=1))
    await store.history.rewind("claude", "s", "t")
    await store.history.fork("claude", "s", "fork", None)
    await store.sessions.remove(SESSION)
    await store.sweeps.look({})

    assert await entered(store) == {"m": (2, 200, False)}
    day = max([row.day async for row in store.ledger.rows()])
    assert deployment.redis.zscore(deployment.key("lifetimes"), f"ledger:{day}") == (day + 401) * DAY_MS
    assert not deployment.redis.exists(deployment.key("unentered"))


@pytest.mark.parametrize(("rows", "names"), [(2000, ("team", "(other)")), (4000, ("(other)", "(other)"))])
async def test_a_day_with_too_many_names_loses_new_names_and_no_money(deployment, rows, names):
    lease, today = await begin(store := deployment.store), int(time.time() * 1000) // DAY_MS
    deployment.redis.hset(deployment.key("session", SESSION), "account", "team")
    filler = {json.dumps(["a", "default", "claude", str(number)]): "1 0 0 0 0 0 0" for number in range(rows)}
    for day in (today, today + 1):  # Midnight may pass meanwhile.
        deployment.redis.hset(deployment.key("ledger", str(day)), mapping=filler)
        deployment.redis.zadd(deployment.key("lifetimes"), {f"ledger:{day}": "+inf"})
    await store.leases.settle(lease, Outcome(), reading(one=1, two=2))

    [row] = [row async for row in store.ledger.rows() if row.account != "a"]
    assert ((row.account, row.model), row.amounts.cost) == (names, 3e9)
    assert deployment.redis.hget(deployment.key("spent", str(row.day)), "team") == b"3000000000"


async def test_a_full_day_is_read_without_holding_the_event_loop_and_without_its_damaged_rows(deployment):
    today, loop = int(time.time() * 1000) // DAY_MS, asyncio.get_running_loop()
    rows = {json.dumps(["a", "default", "claude", str(number)]): "1 0 0 0 0 0 0" for number in range(1000)}
    deployment.redis.hset(deployment.key("ledger", str(today)), mapping=rows | {"junk": "1"})
    deployment.redis.zadd(deployment.key("lifetimes"), {f"ledger:{today}": "+inf"})
    read, waited = [], []
    async for row in deployment.store.ledger.rows(today):
        read.append(row)
        loop.call_soon(lambda at: waited.append(len(read) - at), len(read))
    assert (len(read), max(waited, default=1000) < 100) == (1000, True)


async def test_a_damaged_ledger_costs_no_turn(deployment):
    lease, today = await begin(store := deployment.store), int(time.time() * 1000) // DAY_MS
    for day in (today, today + 1):
        deployment.redis.set(deployment.key("ledger", str(day)), "junk", ex=60)
    await store.leases.settle(lease, Outcome(), reading(m=1))
    assert (await totals(store), await entered(store)) == ((1, 1, 100), {})


@pytest.mark.parametrize("then", ["swept", "deleted", "continued"])
async def test_what_a_handler_without_a_ledger_adds_to_a_turns_totals_is_entered_once(deployment, then):
    """The rolling upgrade's tests have the first release, which kept no such totals."""
    lease, redis, name = await begin(store := deployment.store), deployment.redis, deployment.key("turn", TURN)
    await store.leases.requeue(lease, Outcome(), reading=reading(m=1))
    redis.hset(name, mapping={"cost_usd": 3, "tokens": '{"input_tokens":300}'})
    if then == "continued":
        await claim(store, lease := Lease(TURN))
        await store.leases.settle(lease, Outcome())
    else:
        redis.hset(name, "state", "settled")
        redis.zrem(deployment.key("deadlines"), TURN)
        redis.zadd(deployment.key("turns", SESSION), {TURN: 1})
    if then == "deleted":
        await store.sessions.remove(SESSION)
    for _ in range(2):
        await store.sweeps.look({})
    assert await entered(store) == {"m": (1, 100, False), "": (2, 200, True)}
    await store.sessions.remove(SESSION)
