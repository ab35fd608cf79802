"""Turnpike on one machine: servers, relays and handlers as child processes under one directory.

    with LocalFleet(directory) as fleet:
        fleet.add_redis(), fleet.add_nats(), fleet.add_bus()
        fleet.wait_ready()
        fleet.add_relay(), fleet.add_scripted_handler("a", model.url)
        fleet.wait_ready()

Adding starts a process without waiting for it, so that several start at once.
"""

import contextlib
import os
import subprocess
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Self, TypeVar

import psutil

from turnpike_dev.bus import BusOptions
from turnpike_dev.environment import SYSTEM_PATH
from turnpike_dev.processes import Launch, Process, StartFailed, reserved_port
from turnpike_dev.servers import BusServer, NatsServer, RedisServer
from turnpike_dev.services import ScriptedHandler, Service, WebService

# This variable marks every descendant of the fleet. It has no `TURNPIKE_` prefix, which handlers hide from agents.
_TAG = "LOCAL_FLEET_ID"

P = TypeVar("P", bound=Process)
Values = Mapping[str, object]
Variables = Mapping[str, str]


class LocalFleet:
    def __init__(self, directory: Path, *, timeout: float = 60, launch: Launch = subprocess.Popen) -> None:
        self.directory = directory.absolute()
        self.processes: dict[str, Process] = {}
        self.settings: dict[str, object] = {}
        """The settings of every service that is added later. The first server of each kind puts its address here."""
        self._timeout, self._launch = timeout, launch
        self._id = uuid.uuid4().hex
        self._began = psutil.Process().create_time()
        self._ports = contextlib.ExitStack()
        self._starting: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def reserve_port(self, preferred: int | None = None) -> int:
        return self._ports.enter_context(reserved_port(preferred))

    def add(self, process: P) -> P:
        if process.name in self.processes:
            raise StartFailed(f"the fleet already has a process named {process.name!r}; start that one again")
        process.environment[_TAG] = self._id
        process.timeout, process.launch = self._timeout, self._launch
        process.start(wait=False)
        self.processes[process.name] = process
        self._starting.append(process)
        return process

    def add_redis(self, name: str = "redis", config: str = "", port: int | None = None) -> RedisServer:
        server = self.add(RedisServer(self.directory / name, port or self.reserve_port(), config))
        self.settings.setdefault("redis_url", server.url)
        return server

    def add_nats(self, name: str = "nats", config: str = "", port: int | None = None) -> NatsServer:
        server = self.add(NatsServer(self.directory / name, port or self.reserve_port(), config))
        self.settings.setdefault("nats_url", server.url)
        return server

    def add_bus(self, name: str = "bus", options: BusOptions | None = None, port: int | None = None) -> BusServer:
        server = self.add(BusServer(self.directory / name, port or self.reserve_port(), options))
        self.settings.setdefault("engine_url", server.url)
        return server

    def add_relay(self, name: str = "relay", settings: Values | None = None, env: Variables | None = None) -> Service:
        directory = self.directory / name
        return self.add(Service("relay", directory, self.reserve_port(), _bare(directory, env), self._with(settings)))

    def add_web(self, name: str = "web", settings: Values | None = None, env: Variables | None = None) -> WebService:
        """The web page, on a free port and with a new token unless the settings give them."""
        directory, given = self.directory / name, self._with(settings)
        given = {**given, "web_port": given.get("web_port") or self.reserve_port()}
        return self.add(WebService(directory, self.reserve_port(), _bare(directory, env), given))

    def add_handler(self, name: str, environment: Variables, settings: Values | None = None) -> Service:
        """A handler whose agents live in the environment given, with whatever login that holds."""
        directory = self.directory / name
        return self.add(Service("handler", directory, self.reserve_port(), environment, self._with(settings)))

    def add_scripted_handler(
        self, name: str, model_url: str, settings: Values | None = None, env: Variables | None = None
    ) -> ScriptedHandler:
        directory = self.directory / name
        return self.add(ScriptedHandler(directory, self.reserve_port(), model_url, env or {}, self._with(settings)))

    def wait_ready(self) -> None:
        """Wait until the processes that were added since the last wait are ready."""
        starting, self._starting = self._starting, []
        for process in starting:
            process.wait_ready()

    def strays(self) -> list[psutil.Process]:
        """The live descendants of the fleet's processes: guards, agents, and the agents' commands."""
        own = {process.pid for process in self.processes.values() if process.running}
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                young = process.pid not in own and process.create_time() >= self._began
                if young and process.environ().get(_TAG) == self._id:
                    found.append(process)
        return found

    def close(self, grace: float = 10) -> None:
        """Stop pages, handlers, relays and servers in turn, giving each group `grace` seconds; then kill the rest."""
        try:
            for role in ("web", "handler", "relay", None):
                group = [process for process in self.processes.values() if getattr(process, "role", None) == role]
                _stop_together(group, grace)
        finally:
            for process in self.processes.values():
                process.kill()
            for stray in self.strays():
                with contextlib.suppress(psutil.NoSuchProcess):
                    stray.kill()
            self._ports.close()

    def _with(self, settings: Values | None) -> Values:
        return {**self.settings, **(settings or {})}


def _bare(home: Path, env: Variables | None) -> Variables:
    """The environment of a service that runs no agent."""
    return {"PATH": os.pathsep.join(SYSTEM_PATH), "HOME": str(home), **(env or {})}


def _stop_together(processes: list[Process], grace: float) -> None:
    for process in processes:
        process.terminate()
        process.thaw()
    deadline = time.monotonic() + grace
    while any(process.running for process in processes) and time.monotonic() < deadline:
        time.sleep(0.01)
    for process in processes:
        process.kill()
