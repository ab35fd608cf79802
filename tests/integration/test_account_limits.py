"""What an account's `max_running` and its budget let through to the handlers, on a real Redis."""

import asyncio
from datetime import date, timedelta
from importlib import resources

import pytest
import redis

from tests.harness.fake_agent import answer
from tests.harness.store import claim, new_prefix, new_turn
from tests.harness.waiting import until
from turnpike_core.config.settings import Settings
from turnpike_core.contract.accounts import AccountLimits
from turnpike_core.contract.inputs import Answer, Input
from turnpike_core.contract.live import PoolLimits
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import AccountConflict, OverBudget, QueueFull
from turnpike_core.store import Store
from turnpike_core.store.claims import Claim
from turnpike_core.store.fleet import Presence
from turnpike_core.store.inputs import new_input_id
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.store.ledger import Amounts, Reading
from turnpike_core.store.transcripts import TranscriptChange
from turnpike_relay.metrics import load


class Rig:
    """Turns go by their ids. A method that changes something returns those that it lets go to the handlers."""

    def __init__(self, store, client):
        self.store, self.redis, self.key = store, client, store.database.key
        self.keys, self.leases, self.pools, self.accounts = {}, {}, {}, {}

    def let_go(self, effects):
        ids = {key: turn_id for turn_id, key in self.keys.items()} if effects.invocations else {}
        return [ids[invocation.turn] for invocation in effects.invocations]

    async def serve(self, pool, *agents):
        handler = Presence(id=pool, name=pool, pool=pool, slots=1, running=1, agents=list(agents))
        await self.store.leases.renew([], handler)

    async def sweep(self):
        self.findings = await self.store.sweeps.look(self.pools, self.accounts)
        return self.let_go(self.findings.effects)

    async def limit(self, account="batch", **limits):
        self.accounts[account] = AccountLimits(**limits)
        return await self.sweep()

    async def admit(self, *turn_ids, account="batch", agent="claude", session=None, **fields):
        let_go = []
        for turn_id in turn_ids:
            self.keys[turn_id] = turn_key(agent, turn_id)
            new = new_turn(turn_id, session, agent=agent, account=account, **fields)
            let_go += self.let_go((await self.store.turns.admit(new)).effects)
            await asyncio.sleep(0.002)  # Turns are ordered by the millisecond.
        return let_go

    async def flood(self, count, name="flood"):
        for first in range(0, count, 50):
            await asyncio.gather(*(self.admit(f"{name}-{n}") for n in range(first, first + 50)))

    async def start(self, turn_id):
        """Whether a handler gets the turn, which then runs with its prompt stored."""
        lease = self.leases[turn_id] = Lease(self.keys[turn_id])
        if is_claimed := isinstance((await claim(self.store, lease))[0], Claim):
            await self.store.leases.prompted(lease, model="", cwd="", subdir="", new_conversation=False)
            await self.store.leases.checkpoint(lease, TranscriptChange(), None, has_prompt=True)
        return is_claimed

    async def finish(self, turn_id, dollars=0):
        return self.let_go(await self.store.leases.settle(self.leases[turn_id], Outcome(cost_usd=dollars)))

    async def spend(self, turn_id, dollars):
        return await self.store.leases.spend(self.leases[turn_id], Reading({"model": Amounts.known(dollars, {})}, {}))

    def dump(self):
        return {key: self.redis.dump(key) for key in self.redis.keys(self.key("*"))}

    async def park(self, turn_id):
        lease = self.leases[turn_id]
        self.input_id = new_input_id(lease.turn)
        asked = Input(input_id=self.input_id, kind="approval", function_call_id="", function_id="f", args={})
        await self.store.inboxes.ask(lease, asked, 10**9, None)
        return self.let_go(await self.store.leases.requeue(lease, Outcome()))

    async def answer(self):
        return self.let_go((await self.store.inputs.respond("claude", self.input_id, Answer(decision="allow"))).effects)

    async def held_by(self, *turn_ids):
        return [(await self.store.turns.read(self.keys[turn_id])).held_by for turn_id in turn_ids]

    async def load(self):
        return load(await self.store.fleet.overview(), None)["load"]


@pytest.fixture
async def rig(redis_url):
    async with Store.open(Settings(redis_url=redis_url, prefix=new_prefix(), lease_seconds=600)) as store:
        with redis.Redis.from_url(redis_url) as client:
            rig = Rig(store, client)
            await rig.serve("default", "claude", "codex")
            await rig.serve("gpu", "claude")
            yield rig
            client.unlink(*client.keys(rig.key("*")))


async def test_the_limit_counts_across_pools_and_agents_and_the_oldest_turn_is_next(rig):
    await rig.limit(max_running=1)
    let_go = await rig.admit("a") + await rig.admit("b", pool="gpu") + await rig.admit("c", agent="codex")
    assert let_go + await rig.admit("d") + await rig.admit("theirs", account="other") == ["a", "theirs"]
    assert await rig.held_by("a", "b") == [None, "account"]
    for turn, following in zip("abcd", [["b"], ["c"], ["d"], []], strict=True):
        assert await rig.start(turn)
        assert await rig.finish(turn) == following


async def test_unlisted_accounts_each_have_the_limits_of_the_star_and_no_account_may_have_its_own(rig):
    await rig.limit("*", max_running=1)
    await rig.limit("free")
    for account, expected in (("one", 1), ("two", 1), (None, 1), ("free", 2)):
        assert len(await rig.admit(f"{account}-1", f"{account}-2", account=account)) == expected
    assert await rig.limit("", max_running=2) == ["None-2"]


async def test_a_session_from_before_accounts_gets_one_from_the_next_turn_that_finds_it_idle(rig):
    await rig.admit("old", session="s", account=None)
    rig.redis.hdel(rig.key("session", session_key("claude", "s")), "account")
    with pytest.raises(AccountConflict):
        await rig.admit("early", session="s", on_busy="enqueue")
    await rig.store.turns.stop("claude", "s")
    await rig.admit("new", session="s")
    assert (await rig.store.sessions.read(session_key("claude", "s"))).record.account == "batch"


async def commands_of(rig, work):
    """How many commands Redis runs for this deployment meanwhile."""
    with rig.redis.monitor() as monitor:
        await work()
        rig.redis.exists(end := rig.key("end"))
        commands = iter(lambda: monitor.next_command()["command"], f"EXISTS {end}")
        return sum(rig.key("") in command for command in commands)


async def test_held_turns_delay_no_other_account_and_cost_a_sweep_and_the_autoscaler_nothing(rig):
    rig.pools["default"] = PoolLimits(max_running=1, max_queued=1000)
    await rig.limit(max_running=1)
    await rig.admit("first", "second")
    await rig.start("first")
    await rig.flood(100)  # A sweep looks at a sample of all turns.
    await rig.load()  # Redis is given the script.
    few = await commands_of(rig, rig.sweep), await commands_of(rig, rig.load)
    await rig.flood(850, "later")
    await rig.admit(*(f"last-{n}" for n in range(49)))
    assert (await commands_of(rig, rig.sweep), await commands_of(rig, rig.load), await rig.load()) == (*few, 1)
    with pytest.raises(QueueFull, match='account "batch" has 1000 turns held'):
        await rig.admit("one too many")

    await rig.admit("theirs", account="other")
    assert await rig.held_by("theirs") == ["pool"]
    assert await rig.finish("first") == ["theirs"]
    assert await rig.start("theirs")
    assert await rig.finish("theirs") == ["second"]


async def test_a_limit_that_is_set_raised_or_removed_acts_on_the_turns_that_are_there(rig):
    await rig.admit("running", "oldest")
    await rig.start("running")
    await rig.flood(600)
    await rig.limit(max_running=2)
    assert rig.findings.unfinished
    await rig.sweep()
    assert (rig.findings.unfinished, await rig.load(), await rig.held_by("oldest")) == (False, 2, [None])
    assert not await rig.start("flood-0")  # Its invocation is still in the work queue.
    assert len(await rig.limit(max_running=5)) == 3
    rig.accounts.clear()
    assert len(await rig.sweep() + await rig.sweep()) == 597


async def test_a_turn_keeps_its_place_through_a_hand_over_and_a_lost_handler(rig):
    await rig.limit(max_running=1)
    await rig.admit("a", "b")
    await rig.start("a")
    assert rig.let_go(await rig.store.leases.requeue(rig.leases["a"], Outcome())) == ["a"]
    await rig.start("a")
    rig.redis.zadd(rig.key("deadlines"), {rig.keys["a"]: 1})
    assert await rig.sweep() == []
    assert rig.let_go(await rig.store.sweeps.requeue(*rig.findings.overdue)) == ["a"]


async def test_a_parked_turn_gives_up_its_place_and_is_first_once_answered(rig):
    await rig.limit(max_running=1)
    await rig.admit("a", "b", "c")
    await rig.start("a")
    assert await rig.park("a") == ["b"]
    await rig.start("b")
    assert await rig.answer() == []
    assert await rig.finish("b") == ["a"]


async def test_a_sessions_waiting_turn_goes_behind_the_held_ones_and_a_stop_passes_the_place_on(rig):
    await rig.limit(max_running=1)
    await rig.admit("a", "waiting", session="s", on_busy="enqueue")
    await rig.admit("b", "c")
    await rig.start("a")
    assert await rig.finish("a") == ["b"]
    assert rig.let_go((await rig.store.turns.stop("claude", "c"))[1]) == []
    assert rig.let_go((await rig.store.turns.stop("claude", "b"))[1]) == ["waiting"]


async def test_a_held_turn_uses_no_queue_time_and_one_that_runs_out_of_it_passes_the_place_on(rig):
    rig.pools["default"] = PoolLimits(queue_seconds=0.001)
    await rig.limit(max_running=1)
    await rig.admit("a", "b")
    await rig.sweep()
    (overdue,) = rig.findings.overdue
    assert (overdue.turn_id, rig.let_go(await rig.store.sweeps.settle(overdue, Outcome()))) == ("a", ["b"])


@pytest.mark.parametrize("obstacle", ["paused", "no handler"])
async def test_turns_that_cannot_start_keep_no_place_from_those_that_can(rig, obstacle):
    await rig.store.fleet.set_paused("gpu", obstacle == "paused")
    await rig.limit(max_running=1)
    await rig.admit("stuck", "behind it", pool="gpu", agent="claude" if obstacle == "paused" else "codex")
    await rig.admit("able")
    assert await rig.sweep() == ["able"]
    assert await rig.start("able")

    await rig.store.fleet.set_paused("gpu", False)
    assert not await rig.start("stuck")
    await rig.serve("gpu", "claude", "codex")
    await rig.sweep()
    assert await rig.finish("able") == ["stuck"]


@pytest.mark.parametrize("was_running", [False, True])
async def test_the_place_of_a_turn_that_has_vanished_is_passed_on(rig, was_running):
    await rig.limit(max_running=1)
    await rig.admit("gone", "gone too", "next")
    assert not was_running or await rig.start("gone")
    rig.redis.delete(rig.key("turn", rig.keys["gone"]), rig.key("turn", rig.keys["gone too"]))
    assert await rig.sweep() == ["next"]


async def test_after_a_rollback_of_redis_the_limit_holds_and_no_turn_is_stranded(rig, monkeypatch):
    monkeypatch.setattr("turnpike_core.store.sweeps._PATIENCE_MS", -10_000)
    await rig.admit("a", "b")
    earlier = rig.dump()
    await rig.limit(max_running=1)
    await rig.start("a")
    await rig.finish("a")
    rig.redis.delete(*rig.redis.keys(rig.key("*")))
    for key, value in earlier.items():
        rig.redis.restore(key, 0, value)

    await rig.sweep()
    assert rig.let_go(await rig.store.sweeps.unclaimed("default", "claude", pending=0)) == ["a"]
    assert (await rig.start("a"), await rig.start("b"), await rig.finish("a")) == (True, False, ["b"])


def test_a_week_begins_on_monday_and_a_month_on_its_first_day(redis_url):
    calendar = (resources.files("turnpike_core.store") / "lua" / "_calendar.lua").read_text()
    ask = "local t = {} for d = 20000, 50000 do t[#t + 1] = d - FIRST_DAY_OF[ARGV[1]](d) end return t"
    days = [date(1970, 1, 1) + timedelta(number) for number in range(20000, 50001)]
    with redis.Redis.from_url(redis_url) as client:
        assert client.eval(calendar + ask, 0, "week") == [day.weekday() for day in days]
        assert client.eval(calendar + ask, 0, "month") == [day.day - 1 for day in days]


@pytest.mark.parametrize("per", ["day", "week", "month"])
async def test_a_budget_counts_what_was_spent_in_its_period_and_no_earlier(rig, per):
    today = rig.redis.time()[0] // 86400
    now = date(1970, 1, 1) + timedelta(today)
    first = today - {"day": 0, "week": now.weekday(), "month": now.day - 1}[per]
    await rig.limit(budget_usd=2, per=per)
    rig.redis.hset(rig.key("spent", str(first - 1)), "batch", 2 * 10**9)
    await rig.admit("in time")
    rig.redis.hset(rig.key("spent", str(first)), "batch", 2 * 10**9)
    before = rig.dump()
    for session in ("new", "in time"):
        with pytest.raises(OverBudget, match=rf'account "batch" has spent \$2 of its \$2 for this {per}'):
            await rig.admit("late", session=session, on_busy="interrupt")
    assert (await rig.admit("in time"), rig.dump()) == ([], before)  # A retry still finds its turn.
    assert await rig.admit("theirs", account="other") == ["theirs"]


async def test_past_the_budget_no_queued_held_waiting_or_parked_turn_starts(rig):
    await rig.limit(budget_usd=1, max_running=2)
    await rig.admit("parked", "spender")
    await rig.start("parked")
    await rig.park("parked")
    await rig.admit("queued", "held")
    await rig.admit("waiting", session="spender", on_busy="enqueue")
    await rig.start("spender")
    assert (await rig.spend("spender", 0.5))[0] is None
    budget, effects = await rig.spend("spender", 1)
    assert (budget.spent_usd, effects.nudges) == (1, ["handler"])
    handler = Presence(id="handler", name="handler", pool="default", slots=1)
    assert list((await rig.store.leases.renew([rig.leases["spender"]], handler)).answers.values()) == [budget]

    assert not await rig.start("queued")
    assert await rig.finish("spender", 1) + await rig.answer() + await rig.sweep() == []
    ending = {turn.turn_id: turn for turn in rig.findings.overdue if turn.budget == budget}
    assert ending.keys() == {"queued", "held", "waiting", "parked"}
    assert await rig.store.sweeps.settle(ending["held"], Outcome())

    assert await rig.limit(budget_usd=2, max_running=2) == ["parked", "queued"]
    assert await rig.store.sweeps.settle(ending["waiting"], Outcome()) is None


async def test_a_budget_is_overshot_by_at_most_one_call_of_each_running_turn(deployment):
    """No relay sweeps and no heartbeat is due, so only the spending itself can end the turns."""
    store, calls, waiting = deployment.store, [asyncio.Event() for _ in range(3)], set()

    async def behave(cli):
        for call in calls[2:] if cli.turn.spec.prompt == "slow" else calls:
            waiting.add((cli, call))
            await call.wait()
            cli.spend("model", 1, input_tokens=1)
        return await answer(cli)

    async def has_spent(dollars):
        return (await store.fleet.overview(accounts=True)).accounts[0].spent_usd == dollars

    await store.sweeps.look({}, {"batch": AccountLimits(budget_usd=3.5)})
    turns = {"one": "a", "two": "a", "three": "b", "slow": "c"}
    for name in "abc":
        await deployment.add_handler(name, behave, pool=name, lease_seconds=600)
    for turn_id, pool in turns.items():
        await deployment.admit(turn_id, None, turn_id, account="batch", pool=pool)
    await until(lambda: len(waiting) == 4)
    calls[0].set()
    await until(lambda: has_spent(3))
    calls[1].set()
    assert [(await deployment.outcome(turn_id)).error_code for turn_id in turns] == ["budget_exceeded"] * 4
    assert await has_spent(6)
