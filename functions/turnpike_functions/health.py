"""Which agents this handler can run. A broken handler claims nothing, so that it cannot eat the queue."""

import asyncio
import logging
import os
import shutil
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from pydantic import ValidationError

from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.live import LiveSettings
from turnpike_core.errors import AgentStartFailed, StoredDataDamaged, StoreUnavailable
from turnpike_core.runtime.tasks import Background, together
from turnpike_core.runtime.threads import detached
from turnpike_core.store import Store
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents.driver import Driver
from turnpike_functions.hosts.base import Host, Job

log = logging.getLogger(__name__)

NOT_CHECKED = "not checked yet"
_INTERVAL = 1
_LONGEST_PAUSE = 15  # Asking a CLI about its login costs a process.
_REFUSALS = 3
_REFUSED_SECONDS = 60
_REFUSED = "the model's API refused this handler's login; renew it"
_KEEPS_REFUSING = "the model's API keeps refusing this handler's login; renew it"


class Health:
    def __init__(self, configuration: Configuration, store: Store, drivers: Mapping[str, Driver], host: Host) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.handler_id = uuid.uuid4().hex
        self.problems = dict.fromkeys(drivers, NOT_CHECKED)
        """For each agent whose turns this handler does not take, why."""
        self.doubts: dict[str, str] = {}
        """For each agent whose login the model's API refused when it was last used, a message that says so."""
        self._configuration, self._store, self._drivers = configuration, store, drivers
        settings = configuration.settings
        self._min_free = settings.min_free_bytes
        self._folders = [settings.data_dir.expanduser(), settings.workspaces_dir, host.scratch]
        self._host = host
        self._asking_host = asyncio.Lock()  # One proof of a sandbox serves every agent.
        self._saved: dict[str, JsonObject] = {}
        self._in_force = in_force(configuration, self._saved)
        self._caveats: dict[str, str | None] = {}
        self._own: dict[str, str | None] = {}
        self._broken_since: dict[str, float] = {}
        self._next_check = dict.fromkeys(drivers, 0.0)
        self._refusals = Counter[str]()

    @property
    def checked(self) -> bool:
        return NOT_CHECKED not in self.problems.values()

    async def run(self) -> NoReturn:
        """Agents are checked side by side, so a CLI that is slow to answer holds up no other agent's turns."""
        checks = {agent: Background() for agent in self._drivers}
        try:
            while True:
                await self._follow_configuration()
                for agent, under_way in checks.items():
                    if not under_way:
                        is_due = time.monotonic() >= self._next_check[agent]
                        under_way.start(f"checking {agent}", self._check(agent, thoroughly=is_due))
                await asyncio.sleep(_INTERVAL)
        finally:
            await together(*(under_way.cancel() for under_way in checks.values()))

    async def check(self, agent: str) -> str | None:
        """What keeps this agent's turns from running now. If the caller is cancelled, `run` makes the check."""
        try:
            await self._follow_configuration()
            return await self._check(agent, thoroughly=True)
        except asyncio.CancelledError:
            self._next_check[agent] = 0
            raise

    async def _check(self, agent: str, *, thoroughly: bool) -> str | None:
        """Only a thorough check looks at the CLI and its login."""
        if thoroughly:
            configuration = self._in_force
            self._own[agent] = await self._own_problem(agent, configuration)
            if configuration is self._in_force:  # After a change meanwhile, the next check stays due.
                self._schedule(agent)
        folders = self._folders if self._host.isolates else [*self._folders, self._drivers[agent].home]
        on_disk = await detached(lambda: disk_problem(folders, self._min_free))
        problem = self._own[agent] or on_disk
        if problem != self.problems.get(agent):
            if problem:
                log.warning("not taking %s turns: %s", agent, problem)
                self.problems[agent] = problem
            else:
                log.info("taking %s turns", agent)
                del self.problems[agent]
            self.on_change()
        return problem

    def login_accepted(self, agent: str) -> None:
        del self._refusals[agent]
        if self.doubts.pop(agent, None):
            self.on_change()

    async def login_refused(self, agent: str) -> None:
        """Only a turn shows that a login is refused. After a few refusals, pause, and then take one turn at a time."""
        self._refusals[agent] += 1
        self.doubts[agent] = _KEEPS_REFUSING if self.one_at_a_time(agent) else _REFUSED
        self.on_change()
        try:
            await self.check(agent)
        finally:  # The pause begins even if the turn cannot wait for the check.
            if self.one_at_a_time(agent) and not self._own[agent]:
                self._own[agent] = _KEEPS_REFUSING
                self._next_check[agent] = time.monotonic() + _REFUSED_SECONDS
        await self._check(agent, thoroughly=False)

    def one_at_a_time(self, agent: str) -> bool:
        return self._refusals[agent] >= _REFUSALS

    async def has_sound_peer(self, agent: str, refused: Collection[str]) -> bool:
        """Whether the pool has a handler for this agent whose login is not in doubt, besides this one and `refused`."""
        with suppress(StoreUnavailable):
            return any(
                peer.pool == self._configuration.settings.pool
                and peer.id not in (self.handler_id, *refused)
                and agent in peer.agents
                and not (agent in peer.problems or peer.draining)
                for peer in (await self._store.fleet.overview()).handlers
            )
        return False

    def _schedule(self, agent: str) -> None:
        now = time.monotonic()
        if self._own[agent]:
            broken_for = now - self._broken_since.setdefault(agent, now)
            self._next_check[agent] = now + min(broken_for / 4, _LONGEST_PAUSE)
        else:
            self._broken_since.pop(agent, None)
            self._next_check[agent] = float("inf")

    async def _follow_configuration(self) -> None:
        """The configuration chooses the CLI and its login, so a change makes every check due."""
        with suppress(StoreUnavailable, StoredDataDamaged):
            # What Redis has lost is still in force on the relay, which will save it again.
            if (saved := self._saved | await self._store.fleet.saved_configs()) != self._saved:
                self._saved, configuration = saved, in_force(self._configuration, saved)
                if configuration != self._in_force:
                    self._in_force, self._next_check = configuration, dict.fromkeys(self._drivers, 0.0)

    async def _own_problem(self, agent: str, configuration: Configuration) -> str | None:
        driver, config, live = self._drivers[agent], configuration.agent(agent), configuration.live
        try:
            async with self._asking_host:
                if problem := await self._host.problem():
                    return problem
            async with Job(self._host) as job:
                driver = await driver.for_checks(config, live, job)
                if problem := await driver.problem(config, live, job):
                    return problem
                caveat = await driver.caveat(config, live, job)
        except AgentStartFailed as error:
            return str(error)
        except Exception as error:  # Whatever went wrong, the other agents are still served.
            return f"its CLI or its login cannot be checked: {error}"
        if caveat and caveat != self._caveats.get(agent):
            log.warning("%s", caveat)
        self._caveats[agent] = caveat
        return None


def in_force(configuration: Configuration, saved: Mapping[str, JsonObject]) -> Configuration:
    """The configuration that turns are admitted with: what the relay has saved, or else this machine's file."""
    live, agents = configuration.live, {name: configuration.agent(name) for name in configuration.settings.agents}
    with suppress(KeyError, ValidationError):
        live = LiveSettings.model_validate(saved["live"])
    for name, config in agents.items():
        with suppress(KeyError, ValidationError):
            agents[name] = type(config).model_validate(saved[name])
    return replace(configuration, live=live, agents=agents)


def disk_problem(folders: Iterable[Path], min_free: int) -> str | None:
    for folder in folders:
        if not ((nearest := _nearest(folder)).is_dir() and os.access(nearest, os.W_OK)):
            return f"{folder} cannot be written to; check its permissions and its mount"
        if is_full(folder, min_free):
            return f"the disk of {folder} is full, with less than min_free_bytes ({min_free}) left; free some space"
    return None


def is_full(folder: Path, min_free: int) -> bool:
    return shutil.disk_usage(_nearest(folder)).free < min_free


def _nearest(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
