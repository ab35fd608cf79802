"""A whole deployment for a test, and the checks that it passes when the test is over."""

import contextlib
import dataclasses
import functools
import http.client
import subprocess
from urllib.parse import urlsplit

import psutil
import pytest
import redis
import yaml

from tests.harness import forking, sandbox
from tests.harness.caller import Caller
from tests.harness.engine import III_BIN, RealEngine, stand_in
from tests.harness.keys import keys_never_removed
from tests.harness.tools import AGENT_VARIABLES, prepare_opencode
from tests.harness.waiting import eventually, scaled
from turnpike_dev.bus import BusOptions
from turnpike_dev.fleet import LocalFleet
from turnpike_dev.model import ScriptedModel

_LOG_LINES_SHOWN = 80
# The fleets that a test uses, each with where its logs stood when the test began.
FLEETS = pytest.StashKey[dict]()


class Fleet:
    """Redis, NATS, an engine and a scripted model, to which a test adds relays, handlers and callers.

    Every process has `signal`, `terminate`, `kill`, `freeze`, `thaw`, `wait`, `start`, `restart` and `log`.
    A test of what /proc shows of a service's command or environment needs `forks=False`; see `forking`.
    """

    def __init__(self, directory, *, bus=None, redis_config="", nats_config="", forks=True):
        self.directory = directory
        launch = sandbox.launching(forking.launch if forks else subprocess.Popen)
        self.local = LocalFleet(directory, timeout=scaled(60), launch=launch)
        self.settings = self.local.settings
        """Given to every service that is added from now on."""
        self.settings["spare_processes"] = 0  # A spare that no turn takes costs nearly as much CPU as a turn.
        self.relays, self.handlers = [], {}
        self._callers = []
        with contextlib.ExitStack() as stack:
            stack.callback(self.local.close, grace=0)
            self.engine = self._add_engine(bus or BusOptions())
            self.redis_server = self.local.add_redis(config=redis_config)
            self.nats_server = self.local.add_nats(config=nats_config)
            self.model = stack.enter_context(ScriptedModel())
            self.redis = stack.enter_context(redis.Redis(port=self.redis_server.port, host="127.0.0.1"))
            self.local.wait_ready()
            self._cleanup = stack.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *details):
        self.close(check=error_type is None)

    @property
    def preferred_isolation(self):
        """For a handler that is to be sandboxed although its test would hold on a plain one too."""
        return sandbox.preferred()

    @functools.cached_property
    def webs(self):
        return []

    @functools.cached_property
    def shared(self):
        """A directory outside any workspace that the test and every agent can write in."""
        return sandbox.shared_directory()

    def add_relay(self, name=None, *, wait=True, env=None, config=None, **settings):
        """`config` is the configuration file, as a dictionary or as text; `env` is more variables."""
        name = name or f"relay-{len(self.relays) + 1}"
        relay = self.local.add_relay(name, settings, self._variables(name, env, config))
        self.relays.append(relay)
        if wait:
            relay.wait_ready()
        return relay

    def add_web(self, name=None, *, wait=True, env=None, config=None, **settings):
        """The web page, with its `token`, its `page_port` and its `page_url`."""
        name = name or f"web-{len(self.webs) + 1}"
        web = self.local.add_web(name, settings, self._variables(name, env, config))
        self.webs.append(web)
        if wait:
            web.wait_ready()
        return web

    def add_handler(self, name, *, wait=True, env=None, config=None, **settings):
        """`sandbox` says which host it has, and `handler.is_sandboxed` tells."""
        variables = AGENT_VARIABLES | {sandbox.HANDLER_NAME: name} | self._variables(name, env, config)
        if (self.settings | settings).get("agents") in ("opencode", ["opencode"]):
            variables |= prepare_opencode(self.directory / name / "home")
        if is_sandboxed := (self.settings | settings).get("isolation", sandbox.ISOLATION) == "sandbox":
            sandbox.require()
            settings = sandbox.with_settings(self.settings | settings)
            variables = sandbox.VARIABLES | variables
        if sandbox.VARIABLES.items() <= variables.items():
            sandbox.let_in(self.directory)
        handler = self.local.add_scripted_handler(name, self.model.url, settings, variables)
        handler.is_sandboxed = is_sandboxed
        self.handlers[name] = handler
        if wait:
            handler.wait_ready()
        return handler

    def add_services(self, *, relays=1, handlers=("a",), **options):
        """Start several at once, all with the same options. Returns the relays and then the handlers, ready."""
        services = [self.add_relay(wait=False, **options) for _ in range(relays)]
        services += [self.add_handler(name, wait=False, **options) for name in handlers]
        self.wait_ready(*services)
        return services

    def wait_ready(self, *services):
        """Wait for services that were added with `wait=False`; by default for all that are running."""
        for service in services or [s for s in self._services() if s.running]:
            service.wait_ready()

    def caller(self, namespace=None):
        caller = Caller(self.engine.url, self.directory / "callers", namespace, self.settings.get("prefix", "turnpike"))
        self._callers.append(caller)
        return caller

    def close_callers(self):
        while self._callers:
            self._callers.pop().close()

    @contextlib.contextmanager
    def lent_to(self, request):
        """For a fleet that outlives the test: its model is as new before and after, and its callers are closed."""
        since = request.node.stash.setdefault(FLEETS, {})[self] = self.log_positions()
        self.model.reset()
        yield self
        self.model.reset()
        self.close_callers()
        self.check(since)

    def log_positions(self):
        return {name: len(process.log) for name, process in self.local.processes.items()}

    def logs(self, since=None):
        """The end of each process's log, by a title that says where the whole of it is."""
        return {
            f"{name}: {process.log_path}": "\n".join(lines[-_LOG_LINES_SHOWN:])
            for name, process in self.local.processes.items()
            if (lines := process.log[(since or {}).get(name, 0) :].splitlines())
        }

    def check(self, since=None):
        """Fail if a frame was sent that an engine cannot read, or if a key would stay in Redis for ever."""
        earlier = self.engine.log[: (since or {}).get(self.engine.name, 0)]
        dropped = [line for line in self.engine.dropped if line not in earlier]
        assert not dropped, f"the bus dropped frames: {dropped}"
        if self.redis_server.running:
            self.redis_server.thaw()
            immortal = keys_never_removed(self.redis)
            assert not immortal, f"nothing will remove these Redis keys: {immortal}"

    def close(self, *, check=True):
        with self._cleanup:
            self.close_callers()
            # SIGKILL, since a drain would wait for turns that the test left running. The guards must do the rest.
            for service in self._services():
                service.kill()
            if check:
                eventually(self._nothing_is_left, "the services' children to end", timeout=10)
                self.check()

    def _nothing_is_left(self):
        left = []
        for stray in self.local.strays():
            with contextlib.suppress(psutil.NoSuchProcess):
                left.append(f"{stray.pid} {' '.join(stray.cmdline())[:200]}")
        assert not left, f"processes are left: {left}"
        return True

    def _services(self):
        return [*self.handlers.values(), *self.relays, *self.webs]

    def _add_engine(self, options):
        if not wants_real_engine(options):
            return self.local.add_bus("engine", stand_in(options))
        ports = self.local.reserve_port(), self.local.reserve_port()
        engine = self.local.add(RealEngine(self.directory / "engine", *ports, options))
        self.settings["engine_url"] = engine.url
        return engine

    def _variables(self, name, env, config):
        variables = {key: str(value) for key, value in (env or {}).items()}
        if config is not None:
            path = self.directory / name / "config.yaml"
            path.parent.mkdir(exist_ok=True)
            path.write_text(config if isinstance(config, str) else yaml.safe_dump(config))
            variables["TURNPIKE_CONFIG"] = str(path)
        return variables


def fetch(url, token, **headers):
    """The status and the text with which a web page answers a script that has this token."""
    address = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(address.netloc, timeout=scaled(30))) as connection:
        path = address._replace(scheme="", netloc="").geturl() or "/"
        connection.request("GET", path, headers={"Authorization": f"Bearer {token}", **headers})
        response = connection.getresponse()
        return response.status, response.read().decode()


def wants_real_engine(options):
    """A real engine can do without streams or state; for anything else, only the stand-in has a switch."""
    return bool(III_BIN) and dataclasses.replace(options, streams=True, state=True) == BusOptions()
