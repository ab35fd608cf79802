"""Random sequences of changes on a real Redis, each checked against a plain model of a turn's life."""

import asyncio
import uuid
from contextlib import suppress

import pytest
import redis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.harness import store as harness
from tests.harness.examples import run_state_machine
from tests.harness.keys import keys_never_removed, keys_with_expiry
from tests.integration.turn_model import Session, Turn
from turnpike_core.config.settings import Settings
from turnpike_core.contract.accounts import AccountLimits
from turnpike_core.contract.inputs import Answer, Input
from turnpike_core.contract.live import PoolLimits
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.turns import Outcome, TurnSpec
from turnpike_core.errors import HandlerLost, InputExpired, LeaseLost, QueueFull, TurnConflict
from turnpike_core.store import Store
from turnpike_core.store.claims import Claim
from turnpike_core.store.database import Database
from turnpike_core.store.inputs import new_input_id
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.store.leases import Lease
from turnpike_core.store.transcripts import TranscriptChange
from turnpike_core.store.turns import NewTurn

SESSIONS = ("one", "two")
MAX_WAITING = 2
SPENT = Outcome(result="done", num_turns=1, cost_usd=1)
LOST = Outcome().failed(HandlerLost("lost"))
FRAME = b'{"type": "message_update"}'
sessions, choice = st.sampled_from(SESSIONS), st.integers(0, 100)


class TurnStates(RuleBasedStateMachine):
    def __init__(self, redis_url, replicas):
        super().__init__()
        self.prefix = f"t{uuid.uuid4().hex[:12]}"
        options = Settings(redis_url=redis_url, prefix=self.prefix, max_waiting=MAX_WAITING, redis_replicas=replicas)
        self.runner, self.redis = asyncio.Runner(), redis.Redis.from_url(redis_url)
        self.store = Store(Database(options), options)
        self.run(self.store.reached())
        self.sessions = {name: Session() for name in SESSIONS}
        self.turns, self.leases, self.inputs, self.max_running = [], [], [], None
        self.account_limit = None

    def teardown(self):
        ours = f"{self.prefix}:*"
        assert keys_never_removed(self.redis, ours) == keys_with_expiry(self.redis, ours) == []
        for key in self.keys():
            self.redis.delete(key)
        self.run(self.store.database.close())
        self.runner.close()
        self.redis.close()

    def run(self, coroutine):
        return self.runner.run(coroutine)

    def keys(self):
        return self.redis.keys(f"{self.prefix}:*")

    def dump(self):
        return {key: self.redis.dump(key) for key in self.keys()}

    def those(self, *states):
        return [turn for turn in self.turns if turn.state in states]

    def pick(self, number, *states):
        found = self.those(*states)
        return found[number % len(found)]

    def look(self):
        pools = {"default": PoolLimits(max_running=self.max_running)}
        return self.run(self.store.sweeps.look(pools, {"": AccountLimits(max_running=self.account_limit)}))

    def held_by_account(self):
        return [turn for turn in self.those("queued") if self.run(self.store.turns.read(turn.key)).held_by == "account"]

    def of_account(self, kind, read):
        return {t.decode() for key in self.redis.keys(f"{self.prefix}:*account:*:{kind}*") for t in read(key)}

    @rule(name=sessions, on_busy=st.sampled_from(["reject", "enqueue", "interrupt", "steer"]))
    def admit(self, name, on_busy):
        session, request = self.sessions[name], RunRequest(on_busy=on_busy)
        new = NewTurn("claude", name, f"turn-{len(self.turns)}", "asked", request, TurnSpec(prompt="hi", request={}))
        before = self.dump()
        if session.live and on_busy == "reject":
            assert self.run(self.store.turns.admit(new)).answer == "busy"
            assert self.dump() == before
        elif on_busy != "interrupt" and len(session.waiting) >= MAX_WAITING:
            with pytest.raises(QueueFull):
                self.run(self.store.turns.admit(new))
            assert self.dump() == before
        else:
            assert self.run(self.store.turns.admit(new)).answer == "admitted"
            self.turns.append(turn := Turn(new, session))
            session.admit(turn, on_busy)

    @precondition(lambda self: self.turns)
    @rule(number=choice)
    def retry(self, number):
        new, before = self.turns[number % len(self.turns)].new, self.dump()
        assert self.run(self.store.turns.admit(new)).answer == "joined"
        with pytest.raises(TurnConflict):
            self.run(self.store.turns.admit(NewTurn(**vars(new) | {"fingerprint": "something else"})))
        assert self.dump() == before

    @precondition(lambda self: self.those("queued"))
    @rule(number=choice)
    def claim(self, number):
        turn = self.pick(number, "queued")
        held_before = self.redis.exists(self.store.database.key("held", "default"))
        is_held = turn in self.held_by_account()
        turn.preview = self.run(self.store.leases.preview(turn.key))
        claim, _ = self.run(self.store.leases.claim(lease := Lease(turn.key), turn.preview, "handler", "handler"))
        limits = [limit for limit in (self.max_running, self.account_limit) if limit is not None]
        if is_held or any(len(self.those("running")) >= limit for limit in limits):
            assert claim == "gone"
        elif not held_before:  # else it may have to let an older turn go first
            assert isinstance(claim, Claim)
        if isinstance(claim, Claim):
            assert claim.continuing == turn.prompted
            turn.state, turn.lease = "running", lease
            self.leases.append(lease)

    @precondition(lambda self: self.those("waiting", "running", "parked", "joined", "settled"))
    @rule(number=choice)
    def receive_a_stale_message(self, number):
        turn, before = self.pick(number, "waiting", "running", "parked", "joined", "settled"), self.dump()
        assert self.run(self.store.leases.preview(turn.key)) is None
        if turn.preview:
            assert self.run(self.store.leases.claim(Lease(turn.key), turn.preview, "other", "other"))[0] == "gone"
        assert self.dump() == before

    @precondition(lambda self: self.those("running"))
    @rule(number=choice, stored=st.booleans())
    def prompt(self, number, stored):
        turn = self.pick(number, "running")
        assert self.run(self.prompted(turn.lease)) is not turn.stopped
        turn.prompted |= not turn.stopped
        if turn.prompted and stored:
            self.run(self.store.leases.checkpoint(turn.lease, TranscriptChange(), None, True))
            turn.resumable = True

    @precondition(lambda self: any(turn.session.messages for turn in self.those("running")))
    @rule(number=choice, answer_lost=st.booleans())
    def deliver_a_message(self, number, answer_lost):
        turn = self.pick(number, "running")
        first = [] if turn.stopped else turn.session.messages[:1]
        message = self.run(self.store.inboxes.read(turn.lease, ())).message
        assert [found.key for found in first] == ([message.key] if message else [])
        for found in first:
            for lease in [Lease(**vars(turn.lease))] * answer_lost + [turn.lease]:
                self.run(self.store.leases.checkpoint(lease, TranscriptChange(), None, False, [found.key]))
            turn.session.join(found)

    @precondition(lambda self: self.those("running"))
    @rule(number=choice, repeats=st.integers(1, 2), then_leave=st.booleans())
    def ask(self, number, repeats, then_leave):
        self.prompt(number, stored=True)
        turn = self.pick(number, "running")
        asked = Input(input_id=new_input_id(turn.key), kind="approval", function_call_id="", function_id="f", args={})
        for _ in range(repeats):
            self.run(self.store.inboxes.ask(turn.lease, asked, 10**9, None))
        if not turn.stopped:
            turn.session.resolve_input(turn)
            turn.session.feed.append("input_requested")
            turn.input_id = asked.input_id
            self.inputs.append((turn, asked.input_id))
        if then_leave:
            self.hand_over(number)

    @precondition(lambda self: self.inputs)
    @rule(number=choice, expires=st.booleans())
    def answer(self, number, expires):
        (turn, input_id), before, accepted = self.inputs[-1 - number % len(self.inputs)], self.dump(), False
        is_open = turn.input_id == input_id
        if is_open and expires:
            self.redis.zadd(self.store.database.key("input_deadlines"), {turn.key: 1})
            self.look()
        with suppress(InputExpired):
            accepted = self.run(self.store.inputs.respond("claude", input_id, Answer(decision="allow"))).accepted
        assert accepted == (is_open and not expires)
        if is_open:
            turn.session.resolve_input(turn)
            turn.state = "queued" if turn.state == "parked" else turn.state
        else:
            assert self.dump() == before

    def prompted(self, lease):
        return self.store.leases.prompted(lease, model="", cwd="", subdir="", new_conversation=False)

    @precondition(lambda self: self.those("running"))
    @rule(number=choice, count=st.integers(1, 3), answer_lost=st.booleans())
    def append(self, number, count, answer_lost):
        turn = self.pick(number, "running")
        if answer_lost:
            self.run(self.store.leases.append(Lease(**vars(turn.lease)), [], [FRAME] * count))
        self.run(self.store.leases.append(turn.lease, [], [FRAME] * count))
        turn.session.feed += ["message_update"] * count

    @precondition(lambda self: self.those("running"))
    @rule(number=choice)
    def finish(self, number):
        turn = self.pick(number, "running")
        self.run(self.store.leases.settle(turn.lease, SPENT))
        turn.session.cost += 1
        turn.session.settle(turn, "aborted" if turn.dropped_message else "end")

    @precondition(lambda self: self.those("running"))
    @rule(number=choice)
    def hand_over(self, number):
        turn = self.pick(number, "running")
        answer = self.run(self.store.leases.requeue(turn.lease, SPENT))
        if turn.stopped or turn.prompted > turn.resumable:
            assert answer == ("stopped" if turn.stopped else "not_resumable")
        else:
            turn.leave_handler()
            turn.session.cost += 1

    @precondition(lambda self: self.those("running"))
    @rule(number=choice, then=st.sampled_from(["settle", "requeue", "renewed meanwhile"]))
    def lose_the_handler(self, number, then):
        turn, deadlines = self.pick(number, "running"), self.store.database.key("deadlines")
        self.redis.zadd(deadlines, {turn.key: 1})
        (overdue,) = (found for found in self.look().overdue if found.key == turn.key)
        if then == "renewed meanwhile":
            self.run(self.store.leases.claim(turn.lease, turn.preview, "handler", "handler"))
            self.run(self.store.sweeps.requeue(overdue))
            self.run(self.store.sweeps.settle(overdue, LOST))
        elif then == "settle":
            self.run(self.store.sweeps.settle(overdue, LOST))
            turn.session.settle(turn, "error")
        else:
            self.run(self.store.sweeps.requeue(overdue))
            if not turn.stopped and turn.prompted == turn.resumable:
                turn.leave_handler()

    @precondition(lambda self: len(self.leases) > len(self.those("running")))
    @rule(number=choice)
    def write_without_the_lease(self, number):
        stale = [lease for lease in self.leases if not any(turn.lease is lease for turn in self.turns)]
        lease, leases, before = stale[number % len(stale)], self.store.leases, self.dump()
        for write in (
            lambda: self.prompted(lease),
            lambda: leases.append(lease, [b"{}"], [FRAME]),
            lambda: leases.checkpoint(lease, TranscriptChange(replace=True), "{}", True),
            lambda: self.store.inboxes.close_input(lease, "input"),
            lambda: leases.requeue(lease, SPENT),
            lambda: leases.settle(lease, SPENT),
        ):
            with pytest.raises(LeaseLost):
                self.run(write())
        assert self.dump() == before

    @rule(name=sessions)
    def stop_a_session(self, name):
        session = self.sessions[name]
        chosen = [turn for turn in (*session.waiting, session.live) if turn and turn not in session.messages]
        assert self.run(self.store.turns.stop("claude", name))[0] == len(chosen)
        for turn in chosen:
            session.stop(turn)

    @precondition(lambda self: self.turns)
    @rule(number=choice)
    def stop_a_turn(self, number):
        turn = self.turns[number % len(self.turns)]
        stopped, _ = self.run(self.store.turns.stop("claude", turn.new.session_id, turn.new.turn_id))
        turn = turn.session.live if turn in turn.session.messages else turn.joined or turn
        assert stopped == (turn.state != "settled")
        if stopped:
            turn.session.stop(turn)

    @rule(max_running=st.sampled_from([None, 0, 1]))
    def limit_the_pool(self, max_running):
        self.max_running = max_running
        self.look()

    @rule(max_running=st.sampled_from([None, 0, 1, 1]))
    def limit_the_account(self, max_running):
        self.account_limit = max_running
        self.look()

    @invariant()
    def the_account_leaks_no_place_and_holds_no_turn_that_has_one(self):
        running, queued, held = self.those("running"), self.those("queued"), self.held_by_account()
        assert self.of_account("running", self.redis.smembers) == {turn.key for turn in running}
        promised = self.of_account("queued", lambda key: self.redis.zrange(key, 0, -1))
        assert promised == {turn.key for turn in queued if turn not in held}
        assert not held or len(running) + len(promised) >= self.account_limit
        assert running or queued or not self.redis.keys(f"{self.prefix}:*account[s:]*")

    @invariant()
    def turns_are_as_the_model_has_them(self):
        for turn in self.turns:
            view = self.run(self.store.turns.read(turn.key))
            assert (view.state, view.closing and view.closing.outcome.stop_reason) == turn.shown
        listed, _ = self.run(self.store.inputs.list("claude", None, after="0", count=9, max_bytes=2**20))
        assert [found.input.input_id for found in listed] == [one for turn, one in self.inputs if turn.input_id == one]
        unsettled = {turn.key.encode() for turn in self.turns if turn.shown[0] != "settled"}
        assert set(self.redis.zrange(self.store.database.key("deadlines"), 0, -1)) == unsettled
        pools = self.run(self.store.fleet.overview()).pools
        counts = sum(pool.queued for pool in pools), sum(pool.running for pool in pools)
        assert counts == (len(self.those("queued")) - len(self.held_by_account()), len(self.those("running")))
        if self.max_running is not None:
            assert counts[0] - sum(pool.held for pool in pools) <= max(0, self.max_running - counts[1])

    @invariant()
    def sessions_are_as_the_model_has_them(self):
        for name, session in self.sessions.items():
            key = session_key("claude", name)
            view = self.run(self.store.sessions.read(key))
            assert (view.live and view.live.turn_id) == (session.live and session.live.new.turn_id)
            assert (view.waiting, view.record.cost_usd if view.record else 0) == (len(session.waiting), session.cost)
            (page,) = self.run(self.store.feeds.read(key, {"agent": 0})).pages
            assert [frame["type"] for frame in page.events] == session.feed


@pytest.mark.no_cover
@pytest.mark.parametrize(("server", "replicas", "count"), [("redis_url", 0, 30), ("cluster_url", 1, 10)])
def test_any_sequence_of_changes_keeps_the_promises(request, server, replicas, count):
    redis_url = request.getfixturevalue(server)
    run_state_machine(lambda: TurnStates(redis_url, replicas), count=count, steps=50)


async def test_a_turn_that_no_handler_can_start_does_not_go_round_for_ever(redis_url):
    async with Store.open(Settings(redis_url=redis_url, prefix=f"t{uuid.uuid4().hex[:12]}")) as store:
        await store.turns.admit(NewTurn("claude", "one", "turn", "", RunRequest(), TurnSpec(prompt="hi", request={})))
        answers = []
        for _ in range(21):
            await harness.claim(store, lease := Lease(turn_key("claude", "turn")))
            answers.append(await store.leases.requeue(lease, Outcome()))
        assert answers.index("not_resumable") == 20
