"""Junk in each stored item, under a relay and a handler in this process: it costs that item, and ends no service."""

import asyncio
import random
from contextlib import suppress

import pytest

from tests.harness.examples import examples
from tests.harness.fake_agent import answer
from tests.harness.inprocess import Deployment
from tests.harness.waiting import scaled, until
from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.live import LiveSettings, PoolLimits
from turnpike_core.engine import EngineError, Link
from turnpike_core.store.keys import session_key, turn_key
from turnpike_dev.bus import BusOptions

JUNK = [
    *(b"", b"junk", b"\xff\x00\xfe", b"a b\r\nPUB x 0", b"../..", b"x" * 100_000),
    *(b"-1", b"1.5", b"1e999", b"nan", b"9" * 30),
    *(b"null", b"[]", b"{}", b'{"a": {"b": 7}}', b'"text"', b"[" * 5000),
]
ROUNDS = examples(24)
TURNS = ("settled", "running", "waiting", "message")
SHARED_HASHES = ("handlers", "drains", "limits", "config", "stats", "archive", "account_limits")
SHARED_SETS = ("pools", "agents", "paused", "trash", "trash:blobs", "unheld", "refused", "running:default", "accounts")
WORK_LISTS = (
    "deadlines",
    "input_deadlines",
    "expiry",
    "undelivered",
    "uncompressed",
    "spares",
    "queued:default:claude",
    "held:default",
)
SHARED_ORDERS = (*WORK_LISTS, "sessions:claude", "inputs:claude")


class Site:
    """A deployment with a bystander: a turn that runs through all the damage, and must not notice."""

    def __init__(self, deployment, link):
        self.deployment, self.redis, self.link = deployment, deployment.redis, link
        self.gates, self.services, self._names = {}, [], iter(range(10**6))

    async def behave(self, cli):
        (cli.turn.cwd / "file").write_text(prompt := cli.turn.spec.prompt)
        cli.emit({"line": 1}, [{"type": "message_update"}])
        if prompt in self.gates:
            asking = asyncio.create_task(cli.ask("f", {}, for_policy=False, for_person="approval"))
            try:
                await self.gates[prompt].wait()
            finally:
                asking.cancel()
        return await answer(cli)

    async def call(self, verb, **data):
        function_id = verb if verb.startswith("turnpike") else f"claude::{verb}"
        return await self.link.call(function_id, data, seconds=scaled(30))

    async def attempt(self, verb, **data):
        """A call that may be refused, as long as the refusal has a name."""
        try:
            return await self.call(verb, **data)
        except EngineError as error:
            assert error.code != "internal_error", verb  # noqa: PT017

    async def running(self, session_id, turn_id, **fields):
        gate = self.gates[turn_id] = asyncio.Event()
        await self.call("start", session_id=session_id, turn_id=turn_id, prompt=turn_id, **fields)
        await until(lambda: self.redis.hexists(self.deployment.key("turn", turn_key("claude", turn_id)), "resumable"))
        return gate

    async def victim(self):
        """A session with turns in every state, an input and a steering message, and so with every kind of key."""
        name = f"victim-{next(self._names)}"
        await self.call("run", session_id=name, turn_id=f"{name}-settled", prompt="hi", workspace={"setup": ""})
        gate = await self.running(name, f"{name}-running", on_input="wait")
        await until(
            lambda: self.redis.zscore(self.deployment.key("inputs:claude"), turn_key("claude", f"{name}-running"))
        )
        await self.call("start", session_id=name, turn_id=f"{name}-message", prompt="hi", on_busy="steer")
        for turn in ("waiting", "stopped"):
            await self.call("start", session_id=name, turn_id=f"{name}-{turn}", prompt="hi", on_busy="enqueue")
        await self.call("stop", session_id=name, turn_id=f"{name}-stopped")
        turns = [self.deployment.key("turn", turn_key("claude", f"{name}-{turn}")) for turn in TURNS]
        session = session_key("claude", name)
        parts = [
            self.redis.lindex(self.deployment.key("history", session), 0),
            *self.redis.zrange(self.deployment.key("points", session), 0, 0),
        ]
        own = sorted(key.decode() for key in self.redis.keys(f"*{session}*"))
        return name, gate, [*own, *turns, *(self.deployment.key("part", part.decode()) for part in parts)]

    async def use(self, name, gate):
        """Have the services read all that is stored of a session."""
        await self.attempt("workspace::diff", session_id=name)
        await self.attempt("sessions::fork", session_id=name, new_session_id=f"{name}-fork")
        for listed in (await self.attempt("inputs::list", session_id=name) or {"inputs": []})["inputs"]:
            await self.attempt("respond", input_id=listed["input_id"], decision="allow")
        for _ in range(2):
            for verb in ("status", "events::list", "turns::list"):
                await self.attempt(verb, session_id=name)
            for turn in TURNS:
                await self.attempt("result", turn_id=f"{name}-{turn}", wait_ms=100 * gate.is_set())
            gate.set()
        await self.attempt("sessions::rewind", session_id=name, after_turn_id=f"{name}-settled")
        await self.attempt("start", session_id=name, prompt="hi", on_busy="interrupt")
        await self.assert_others_are_served()
        for verb in ("stop", "sessions::delete"):
            await self.attempt(verb, session_id=name)

    async def assert_others_are_served(self):
        assert (await self.call("run", prompt="hi", cwd=str(self.deployment.directory)))["result"] == "done"
        assert "bystander" in [record["session_id"] for record in (await self.call("sessions::list"))["sessions"]]
        assert "bystander" in [turn["turn_id"] for turn in (await self.call("turnpike::fleet"))["turns"]]
        await self.deployment.store.fleet.counts()
        await self.deployment.store.fleet.saved_configs()
        assert not [service.name for service in self.services if service.task.done()]


@pytest.fixture(scope="module")
def engine_url(servers):
    bus = servers.add_bus("damage-bus", BusOptions())
    bus.wait_ready()
    return bus.url


@pytest.fixture
async def site(tmp_path, redis_url, nats_url, engine_url, monkeypatch):
    monkeypatch.setattr("turnpike_relay.sweeper._INTERVAL", 0.05)
    monkeypatch.setattr("turnpike_functions.turn.checkpoints._FIRST_SECONDS", 0.01)
    async with (
        Deployment.open(tmp_path, redis_url, nats_url, engine_url=engine_url, slots=100) as deployment,
        Link.open(deployment.settings, "caller") as link,
    ):
        site = Site(deployment, link)
        configuration = Configuration(deployment.settings, LiveSettings(pools={"default": PoolLimits(max_running=500)}))
        site.services.append(deployment.start_relay(configuration))
        site.services.append(await deployment.add_handler(behave=site.behave))
        await until(lambda: site.attempt("status", session_id="any"))
        gate = await site.running("bystander", "bystander")
        yield site
        gate.set()
        assert (await deployment.outcome("bystander")).result == "done"
    for key in site.redis.scan_iter(deployment.key("*")):
        site.redis.delete(key)


def damage(redis, key, chance, share):
    """Put junk in a share of what the key holds."""
    match redis.type(key):
        case b"hash":
            for field in sorted(redis.hkeys(key)):
                if chance.random() < share:
                    junk = chance.choice([None, *JUNK])
                    redis.hdel(key, field) if junk is None else redis.hset(key, field, junk)
        case b"list":
            redis.lpush(key, chance.choice(JUNK))
        case b"zset":
            redis.zadd(key, {chance.choice(JUNK): 1})
        case b"stream":
            with suppress(Exception):  # a handler may have taken that id meanwhile
                kind = chance.choice(["event", "turn_end", "agent_end", "junk"])
                redis.xadd(key, {kind: chance.choice(JUNK)}, f"{redis.xlen(key)}-1")


async def in_rounds(site, seeds, spoil):
    async def one(seed):
        name, gate, keys = await site.victim()
        spoil(keys, random.Random(seed))
        await site.use(name, gate)

    for at in range(0, len(seeds), 8):
        await asyncio.gather(*map(one, seeds[at : at + 8]))


@pytest.mark.no_cover
async def test_junk_in_any_of_a_sessions_values_costs_only_that_session(site):
    def spoil(keys, chance):
        share = chance.choice([0.05, 0.1, 0.3, 1])
        for key in keys:
            if chance.random() < 0.5:
                damage(site.redis, key, chance, share)

    await in_rounds(site, range(ROUNDS), spoil)


@pytest.mark.no_cover
async def test_a_sessions_key_that_is_gone_or_of_another_type_costs_only_that_session(site):
    numbers = iter(range(100))

    def spoil(keys, chance):
        at, replace = divmod(next(numbers), 2)
        site.redis.delete(key := keys[at % len(keys)])
        if replace:
            site.redis.set(key, "junk", ex=600)

    _, gate, keys = await site.victim()
    gate.set()
    await in_rounds(site, range(2 * len(keys)), spoil)


async def test_junk_among_the_entries_that_all_sessions_share_costs_only_those_entries(site):
    key, chance = site.deployment.key, random.Random(1)
    for junk in JUNK:
        for name in SHARED_HASHES:
            damage(site.redis, key(name), chance, 1)
            site.redis.hset(key(name), junk, chance.choice(JUNK))
        site.redis.hset(key("handlers"), "stranger", b"9999999999999 " + junk)
        site.redis.hset(key("leader"), chance.choice(["name", "deadline", "connection"]), junk)
        for name in SHARED_SETS:
            site.redis.sadd(key(name), junk)
        for name in SHARED_ORDERS:
            site.redis.zadd(key(name), {junk: 1})
        await site.assert_others_are_served()

    def strays():
        left = list(site.redis.sunion(*map(key, ("trash", "trash:blobs", "unheld", "running:default"))))
        left += site.redis.smembers(key("accounts")) - {b""}  # That one is the bystander's.
        for name in WORK_LISTS:
            left += site.redis.zrange(key(name), 0, -1)
        return set(left) & set(JUNK)

    await until(lambda: not strays())
    assert (await site.call("workspace::diff", session_id="bystander"))["files"]


@pytest.mark.parametrize(
    "names", [(*SHARED_HASHES, "leader"), SHARED_SETS, SHARED_ORDERS], ids=["hashes", "sets", "zsets"]
)
async def test_no_service_exits_over_a_shared_key_of_the_wrong_type(site, names):
    for key in map(site.deployment.key, names):
        dump = site.redis.dump(key)
        site.redis.set(key, "junk", ex=600)
        for verb in ("start", "status", "sessions::list", "inputs::list", "turnpike::fleet"):
            await site.attempt(verb, session_id=key, prompt="hi")
        await asyncio.sleep(0.1)  # two sweeps
        site.redis.restore(key, 600_000, dump, replace=True) if dump else site.redis.delete(key)
    await site.assert_others_are_served()
