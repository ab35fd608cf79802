"""A `Fleet` whose bus, relays and handlers are tasks in one event loop of the test's process, with fake agents.

The loop has a thread of its own, so that a test blocks as a caller does and uses the same helpers as end-to-end tests.
"""

import asyncio
import contextlib
import os
import secrets
from functools import partial
from unittest import mock

import yaml
from anyio.from_thread import start_blocking_portal

from tests.harness.engine import stand_in
from tests.harness.fake_model import FakeModel
from tests.harness.fleet import Fleet, wants_real_engine
from tests.harness.inprocess import Deployment
from tests.harness.keys import keys_never_removed
from tests.harness.waiting import TIMEOUT, eventually, scaled
from turnpike_core.config import config_file
from turnpike_core.config.settings import Settings
from turnpike_core.store.keys import turn_key
from turnpike_dev import services
from turnpike_dev.bus import BusOptions, StandInBus
from turnpike_dev.fleet import LocalFleet


class ServiceTask:
    """A relay or a handler, with those methods of a service's process that mean something for a task."""

    get, is_ready = services.Service.get, services.Service.is_ready

    def __init__(self, portal, settings, directory, launch):
        self.name, self.port, self.data_dir = settings.name, settings.http_port, settings.data_dir
        self.directory = directory
        self._portal, self._launch, self._lives = portal, launch, []
        self.start(wait=False)

    @property
    def log(self):
        return "".join(life.log for life in self._lives)

    @property
    def running(self):
        return not self._lives[-1].task.done()

    def start(self, *, wait=True):
        self._lives.append(self._portal.call(self._launch))
        if wait:
            self.wait_ready()

    def wait_ready(self):
        eventually(lambda: self.is_ready() or not self.running, f"{self.name} to be ready")
        assert self.running, f"{self.name} exited: {self._lives[-1].task}"

    def terminate(self):
        self._portal.call(self._lives[-1].shutdown.ask)

    def wait(self, timeout=None):
        """0, as the status of a process, or else what the service raised."""
        self._portal.call(asyncio.wait_for, self._lives[-1].exited(), timeout or scaled(TIMEOUT))
        return 0

    def stop(self):
        self.terminate()
        self.wait()

    def restart(self):
        self.stop()
        self.start()

    def kill(self):
        """Cancel the task. Unlike SIGKILL this lets it clean up, so faults are tested with real processes."""
        self._portal.call(self._lives[-1].end)


class InProcessFleet(Fleet):
    preferred_isolation = "none"  # A sandboxed handler needs a process of its own.

    def __init__(self, directory, redis_url, nats_url, *, bus=None):
        self.directory, self.model = directory, FakeModel()
        self.relays, self.handlers, self._callers = [], {}, []
        with contextlib.ExitStack() as stack:
            # Callers set these variables, and none may appear or vanish while a handler copies the environment.
            stack.enter_context(mock.patch.dict(os.environ, HOME=str(directory / "home"), OTEL_ENABLED="false"))
            self.local = stack.enter_context(LocalFleet(directory, timeout=scaled(60)))
            self.settings = {}
            self._portal = stack.enter_context(start_blocking_portal())
            enter = lambda context: stack.enter_context(self._portal.wrap_async_context_manager(context))  # noqa: E731
            if wants_real_engine(bus := bus or BusOptions()):
                self.engine = self._add_engine(bus)
                self.local.wait_ready()
            else:
                self._bus = stack.enter_context(contextlib.ExitStack())
                self._start_bus(stand_in(bus))
            self.deployment = enter(Deployment.open(directory, redis_url, nats_url))
            self.redis, self.key = self.deployment.redis, self.deployment.key
            self.settings |= {"redis_url": redis_url, "nats_url": nats_url, "engine_url": self.engine.url}
            self.settings["prefix"] = self.deployment.settings.prefix
            self._cleanup = stack.pop_all()

    def add_relay(self, name=None, *, wait=True, config=None, **settings):
        name = name or f"relay-{len(self.relays) + 1}"
        self.relays.append(relay := self._add(name, config, settings, self.deployment.start_relay))
        if wait:
            relay.wait_ready()
        return relay

    def add_handler(self, name, *, wait=True, config=None, **settings):
        start = partial(self.deployment.start_handler, behave=self.model.play)
        self.handlers[name] = handler = self._add(name, config, settings, start)
        if wait:
            handler.wait_ready()
        return handler

    def add_web(self, name="web", *, wait=True, config=None, **settings):
        settings = {"web_port": self.local.reserve_port(), "web_token": secrets.token_hex(16)} | settings
        self.webs.append(web := self._add(name, config, settings, self.deployment.start_web))
        web.token, web.page_port = settings["web_token"], settings["web_port"]
        if wait:
            web.wait_ready()
        return web

    def stop_engine(self):
        self._bus.close()
        self.close_callers()

    def replace_engine(self, options):
        """Stop the stand-in bus, and start another at its address. It has none of the first one's data or callers."""
        self.stop_engine()
        self._start_bus(options, self.engine.port)

    def _start_bus(self, options, port=None):
        bus = StandInBus(options, port or self.local.reserve_port())
        self.engine = self._bus.enter_context(self._portal.wrap_async_context_manager(bus))

    def run(self, function, *arguments):
        """Call a function, or await a coroutine function, in the services' event loop."""
        return self._portal.call(function, *arguments)

    def lose_lease(self, agent, turn_id):
        """Have a killed handler's lease run out now. The test needs the fixture `steady_relay`."""
        self.redis.zadd(self.key("deadlines"), {turn_key(agent, turn_id): 1}, xx=True)

    def check(self, since=None):
        assert not self.engine.dropped, f"the bus dropped frames: {self.engine.dropped}"
        immortal = keys_never_removed(self.redis, within=self.key("*"))
        assert not immortal, f"nothing will remove these Redis keys: {immortal}"

    def close(self, *, check=True):
        with self._cleanup:
            self.close_callers()
            for service in self._services():
                service.kill()
            if check:
                self.check()
            if keys := self.redis.keys(self.key("*")):  # Every later check would have to scan them.
                self.redis.unlink(*keys)

    def _add(self, name, config, settings, start):
        (directory := self.directory / name).mkdir(parents=True, exist_ok=True)
        own = {"name": name, "data_dir": directory / "data", "http_port": self.local.reserve_port()}
        flags = self.settings | own | settings
        if config is None:
            configuration = config_file.Configuration(Settings(**flags))
        else:
            path = directory / "config.yaml"
            path.write_text(config if isinstance(config, str) else yaml.safe_dump(config))
            configuration = config_file.load(path, flags)
        return ServiceTask(self._portal, configuration.settings, directory, partial(start, configuration))
