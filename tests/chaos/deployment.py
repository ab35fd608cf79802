"""The processes under test: two relays and some handlers, on single servers or on clustered ones."""

import contextlib

import redis

from tests.chaos import witness
from tests.harness import Fleet
from tests.harness.faults import Proxy, packaged_cli

# Redis writes its log before it answers, and only processes are killed here, so it keeps all that it acknowledged.
# With `everysec` it would hold writes back while a sync is slow.
_REDIS = "appendfsync no"


class Deployment:
    def __init__(self, fleet, stack):
        self.fleet, self.links = fleet, {}
        self._stack = stack

    def add_services(self, handlers, lease, env):
        fleet = self.fleet
        fleet.settings.update(
            lease_seconds=lease, idle_seconds=2 * lease, drain_seconds=3 * lease, slots=3, max_bindings=100_000
        )
        for _ in range(2):
            fleet.add_relay(wait=False, env=env)
        for name in (f"h{n + 1}" for n in range(handlers)):
            self.install_cli(name)
            own = {"claude_executable": self.cli(name), **self._own_link(name)}
            fleet.add_handler(name, wait=False, env=env | witness.keys_of(name), **own)
        fleet.wait_ready()

    def cli(self, handler):
        return self.fleet.directory / handler / "claude"

    def install_cli(self, handler):
        self.cli(handler).parent.mkdir(exist_ok=True)
        self.cli(handler).symlink_to(packaged_cli("claude"))

    def redis_client(self):
        return redis.Redis("127.0.0.1", self.fleet.redis_server.port)

    def _own_link(self, handler):
        link = self.links[handler] = self._stack.enter_context(Proxy(self.fleet.redis_server.port))
        return {"redis_url": f"redis://127.0.0.1:{link.port}"}


@contextlib.contextmanager
def deployed(directory, *, handlers, lease, env):
    with contextlib.ExitStack() as stack:
        deployment = Deployment(stack.enter_context(Fleet(directory, redis_config=_REDIS)), stack)
        deployment.add_services(handlers, lease, env)
        yield deployment
