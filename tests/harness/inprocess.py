"""Services in the test's own event loop, on real servers, with an agent that is a coroutine of the test's."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from unittest import mock

import redis

from tests.harness.fake_agent import FakeDriver, FakeHost, answer
from tests.harness.store import new_prefix, new_turn
from tests.harness.waiting import until
from turnpike_core.broker import Broker
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.runtime.tasks import Shutdown
from turnpike_core.store import Store
from turnpike_core.store.keys import turn_key
from turnpike_functions import service
from turnpike_functions.health import NOT_CHECKED
from turnpike_relay import service as relay
from turnpike_web import service as web

_service = ContextVar("service", default=None)


class Service:
    """A relay's or a handler's task. `agent` is a handler's driver for Claude."""

    def __init__(self, settings, serve, agent=None):
        self.name, self.agent, self.shutdown, self.log = settings.name, agent, Shutdown(), ""
        self._may_exit = False
        (context := copy_context()).run(_service.set, self)
        self.task = asyncio.create_task(serve(self.shutdown), context=context)

    async def exited(self):
        self._may_exit = True
        await asyncio.shield(self.task)

    async def end(self):
        """Fails if the service had ended by itself."""
        exited = self.task.done() and not (self._may_exit or self.shutdown.asked.is_set())
        self._may_exit = True
        self.task.cancel()
        await asyncio.wait([self.task])
        assert not exited, f"{self.name} exited: {self.task}"


class _ServiceLogs(logging.Handler):
    """Adds each line to the `log` of the service whose task wrote it."""

    def __init__(self):
        super().__init__()
        self.services = []

    def emit(self, record):
        if (service := _service.get()) in self.services:
            service.log += f"{self.format(record)}\n"

    @contextmanager
    def kept(self):
        with ExitStack() as stack:
            for logger in map(
                logging.getLogger, ("turnpike_core", "turnpike_relay", "turnpike_functions", "turnpike_web")
            ):
                stack.callback(logger.setLevel, logger.level)
                stack.callback(logger.removeHandler, self)
                logger.setLevel(logging.INFO)
                logger.addHandler(self)
            yield self


class Deployment:
    """Unless it starts a relay, the test takes that part: it admits turns to the store, and announces them."""

    def __init__(self, stack, directory, settings, store, broker):
        self.directory, self.settings, self.store, self.broker = directory, settings, store, broker
        self.redis = stack.enter_context(redis.Redis.from_url(settings.redis_url.get_secret_value()))
        self._stack, self._logs = stack, stack.enter_context(_ServiceLogs().kept())

    @classmethod
    @asynccontextmanager
    async def open(cls, directory, redis_url, nats_url, **settings):
        options = Settings(redis_url=redis_url, nats_url=nats_url, prefix=new_prefix(), agents="claude", **settings)
        async with AsyncExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ))  # a handler changes its process's variables
            store = await stack.enter_async_context(Store.open(options))
            broker = await stack.enter_async_context(Broker.open(options))
            await store.reached()
            await broker.reached()
            yield cls(stack, directory, options, store, broker)

    def start_relay(self, configuration):
        return self._keep(Service(configuration.settings, partial(relay.serve, configuration)))

    def start_web(self, configuration):
        return self._keep(Service(configuration.settings, partial(web.serve, configuration)))

    def start_handler(self, configuration, behave):
        settings = configuration.settings
        home = self.directory / settings.name / "home"
        drivers = {name: FakeDriver(name, settings, home / name, behave) for name in settings.agents}
        serve = partial(
            service.serve, configuration, drivers_for=lambda _: drivers, open_host=lambda _: FakeHost.open()
        )
        return self._keep(Service(settings, serve, drivers.get("claude")))

    def _keep(self, started):
        self._logs.services.append(started)
        self._stack.push_async_callback(started.end)
        return started

    async def add_handler(self, name="a", behave=answer, **settings):
        own = self.settings.model_copy(update={"name": name, "data_dir": self.directory / name / "data", **settings})
        handler = self.start_handler(Configuration(own), behave)

        async def is_ready():
            presence = await self.presence(name)
            return presence and presence.agents and NOT_CHECKED not in presence.problems.values()

        await until(is_ready)
        return handler

    async def presence(self, name):
        return next((found for found in (await self.store.fleet.overview()).handlers if found.name == name), None)

    def key(self, *parts):
        return self.store.database.key(*parts)

    async def admit(self, turn_id, *details, announce=True, **fields):
        admission = await self.store.turns.admit(new_turn(turn_id, *details, **fields))
        if announce:
            await self.broker.announce(admission.effects)
        return admission.effects

    async def turn(self, turn_id):
        return await self.store.turns.read(turn_key("claude", turn_id))

    async def outcome(self, turn_id):
        async def settled():
            return (await self.turn(turn_id)).closing

        return (await until(settled)).outcome

    async def run(self, turn_id, *details, **fields):
        await self.admit(turn_id, *details, **fields)
        return await self.outcome(turn_id)
