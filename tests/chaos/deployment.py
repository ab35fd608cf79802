"""The processes under test: two relays and some handlers, on single servers or on clustered ones."""

import asyncio
import contextlib
import random

import nats
from prometheus_client.parser import text_string_to_metric_families
from redis.crc import key_slot

from tests.chaos import witness
from tests.chaos.links import BusLink, RedisLink
from tests.chaos.plan import takes_people
from tests.harness import Caller, Fleet, eventually, sandbox, scaled
from tests.harness.clock import RedisClock
from tests.harness.faults import packaged_cli
from tests.harness.git_server import GitServer
from tests.harness.redis_cluster import RedisCluster, client
from turnpike_dev.servers import Server, find_program

# Redis then writes its log before it answers, and as only processes are killed here, it keeps all that it has
# acknowledged. With `everysec` it would hold writes back while a sync is slow.
_REDIS = "appendfsync no\nrepl-diskless-sync-delay 0"
# So few that sessions let go of restore points, and of their packs, while the faults go on.
KEPT_POINTS = 6


class Deployment:
    """One Redis, which each service reaches over a link of its own, and one NATS."""

    key_root = "turnpike"

    def __init__(self, fleet, stack):
        self.fleet, self.links = fleet, {}
        self.sandboxed = set()
        self.bus = stack.enter_context(BusLink(fleet.engine.port))
        """How the relays and the callers reach the engine."""
        self.clock = None
        self.repo = _make_repo(fleet.directory / "repos")
        self._stack = stack

    @property
    def redis(self):
        return self.fleet.redis_server

    @property
    def nats(self):
        return self.fleet.nats_server

    def add_services(self, handlers, isolation, lease, hold, env):
        fleet = self.fleet
        # `idle_seconds` also limits a start, and on two starved cores OpenCode's takes up to three leases.
        idle = (8 if "opencode" in fleet.settings["agents"] else 3) * lease
        fleet.settings.update(
            lease_seconds=lease, idle_seconds=idle, drain_seconds=3 * lease, slots=3, max_bindings=100_000
        )
        fleet.settings.update(
            archive_after_seconds=2 * lease / 3, max_restore_points=KEPT_POINTS, repo_paths=[str(self.repo.parent)]
        )
        fleet.settings.update(hold_seconds=hold, spare_processes=1, sandbox_mounts=[str(self.repo.parent)])
        # Claude stays without the gate, so that its permission mode is what asks.
        live = {"gate": [agent for agent in fleet.settings["agents"] if takes_people(agent) and agent != "claude"]}
        for name in ("relay-1", "relay-2"):
            fleet.add_relay(name, wait=False, env=env, config=live, engine_url=self.bus.url, **self._own_link(name))
        for number in range(handlers):
            self.install_cli(name := f"h{number + 1}")
            host = sandbox.alternating(number + 1) if isolation == "mixed" else isolation
            if host == "sandbox":
                self.sandboxed.add(name)
            own = {"claude_executable": self.cli(name), "isolation": host, **self._own_link(name)}
            fleet.add_handler(name, wait=False, env=env | witness.keys_of(name), **own)
        fleet.wait_ready()

    def caller(self):
        caller = Caller(self.bus.url, self.fleet.directory / "callers")
        self._stack.callback(caller.close)
        return caller

    def cli(self, handler):
        return self.fleet.directory / handler / "claude"

    def install_cli(self, handler):
        self.cli(handler).parent.mkdir(exist_ok=True)
        self.cli(handler).symlink_to(packaged_cli("claude"))

    def _own_link(self, service):
        link = self.links[service] = self._stack.enter_context(RedisLink(self.redis.port))
        return {"redis_url": f"redis://127.0.0.1:{link.port}"}


class _Replicated(Deployment):
    """Three NATS nodes, and a Redis with two replicas. `redis` and `nats` are the present leaders."""

    def __init__(self, fleet, stack):
        super().__init__(fleet, stack)
        self._nodes = _add_nats_nodes(fleet.local)
        fleet.nats_server.kill()
        redis_url = self._add_redis(fleet.local)
        eventually(lambda: any("is new JetStream cluster metadata leader" in node.log for node in self._nodes.values()))
        nats_url = [node.url for node in self._nodes.values()]
        fleet.settings.update(redis_url=redis_url, redis_replicas=1, nats_url=nats_url, nats_replicas=3)

    @property
    def nats(self):
        return self._nodes[eventually(lambda: asyncio.run(self._queue_leader()), "the queue to have a leader")]

    def wait_for_replicas(self, primary):
        def online():
            with client(primary) as connection:
                return str(connection.info("replication")).count("'online'") == 2

        eventually(online, "both replicas to be online")

    async def _queue_leader(self):
        connection = await nats.connect([node.url for node in self._nodes.values()])
        try:
            return (await connection.jetstream().stream_info("turnpike-turns")).cluster.leader
        except nats.errors.Error:
            return None
        finally:
            await connection.close()

    def _own_link(self, service):
        return {}


class WithSentinel(_Replicated):
    def _add_redis(self, local):
        primary = self.fleet.redis_server
        replica = f"{_REDIS}\nreplicaof 127.0.0.1 {primary.port}"
        self._copies = [primary, *(local.add_redis(f"redis-{n}", replica) for n in (2, 3))]
        self.wait_for_replicas(primary)
        self._sentinel = _add_sentinel(local, primary)
        local.wait_ready()
        eventually(lambda: self._sentinel.log.count("+slave") == 2)
        return f"redis+sentinel://127.0.0.1:{self._sentinel.port}/main"

    @property
    def redis(self):
        with client(self._sentinel) as sentinel:
            port = sentinel.sentinel_master("main")["port"]
        return next(server for server in self._copies if server.port == port)

    def demote(self, former, successor):
        with (former.directory / "redis.conf").open("a") as config:
            config.write(f"replicaof 127.0.0.1 {successor.port}\n")


class WithRedisCluster(_Replicated):
    """The deployment's slot moves between two shards. The third shard only votes, and is the one that the URL names."""

    key_root = "turnpike:{turnpike}"

    def _add_redis(self, local):
        self.fleet.redis_server.kill()
        replicas = [2, 2, 2]
        replicas[voter := (3 * key_slot(b"turnpike") // 2**14 + 1) % 3] = 0
        self.cluster = RedisCluster(local, replicas, lambda name: _REDIS)
        return self.cluster.shards[voter][0].url

    @property
    def redis(self):
        return self.cluster.owner("turnpike")

    def demote(self, former, successor):
        """A node of a cluster finds that out by itself."""

    def wait_for_replicas(self, primary):
        self.cluster.wait_until_whole()

    def moving_slot(self):
        owner = self.redis
        other = next(shard for shard in self.cluster.shards if shard[1:] and owner not in shard)
        return self.cluster.moving_slot("turnpike", other)


def gauge(service, name, **labels):
    """None while the service does not answer."""
    with contextlib.suppress(OSError):
        for family in text_string_to_metric_families(service.get("/metrics")[1]):
            for sample in family.samples:
                if sample.name == name and labels.items() <= sample.labels.items():
                    return sample.value
    return None


def _make_repo(root):
    """Its pack takes several of the blob store's chunks."""
    GitServer(root, "").create("app", {"data.txt": random.Random(0).randbytes(300_000).hex()})
    return root / "app"


def _add_nats_nodes(local):
    ports = {f"nats-{n}": local.reserve_port() for n in (1, 2, 3)}
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports.values())
    config = 'server_name: {}\ncluster {{ name: chaos, listen: "127.0.0.1:{}", routes: [{}] }}'
    return {name: local.add_nats(name, config.format(name, port, routes)) for name, port in ports.items()}


def _add_sentinel(local, primary):
    port, directory = local.reserve_port(), local.directory / "sentinel"
    command = [find_program("redis-server"), "./sentinel.conf", "--sentinel"]
    sentinel = Server("sentinel", command, directory, "redis", port, "+monitor")
    (directory / "sentinel.conf").write_text(
        f"bind 127.0.0.1\nport {port}\nsentinel monitor main 127.0.0.1 {primary.port} 1\n"
        f"sentinel down-after-milliseconds main {scaled(2000):.0f}\nsentinel failover-timeout main 3000\n"
    )
    return local.add(sentinel)


SERVERS = {"single": Deployment, "sentinel": WithSentinel, "cluster": WithRedisCluster}


@contextlib.contextmanager
def deployed(directory, *, servers, handlers, isolation, agents, lease, hold, env, steps_clock):
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(Fleet(directory, redis_config=_REDIS))
        fleet.settings["agents"] = agents
        deployment = SERVERS[servers](fleet, stack)
        if steps_clock:  # it needs a C compiler, which other runs can do without
            deployment.clock = RedisClock(fleet.redis_server)
        deployment.add_services(handlers, isolation, lease, hold, env)
        yield deployment
