"""Whether a handler that was started here, with this environment, could run turns."""

import asyncio
import shutil
from collections.abc import Mapping
from contextlib import AsyncExitStack

from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.errors import AgentStartFailed
from turnpike_core.queries.findings import Finding, fault, ok, warning
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents import Drivers
from turnpike_functions.agents.driver import Driver
from turnpike_functions.health import disk_problem, in_force
from turnpike_functions.hosts import choice
from turnpike_functions.hosts.base import Host, Job
from turnpike_functions.hosts.cautions import cautions


def load_drivers(settings: Settings, *, login: bool) -> list[Driver]:
    """The drivers of the served agents. This blocks, for seconds on a busy machine, while it imports them."""
    drivers = Drivers(settings.model_copy(update={} if login else {"require_login": False}))
    return [drivers[name] for name in settings.agents]


async def check(configuration: Configuration, drivers: list[Driver], saved: Mapping[str, JsonObject]) -> list[Finding]:
    """`saved` has the configurations that the relay keeps in Redis, which outrank this machine's file."""
    settings, configuration = configuration.settings, in_force(configuration, saved)
    findings = await _host_and_agents(configuration, drivers)
    findings += [warning("sandbox", caution) for caution in cautions(settings)]
    if not shutil.which("git"):
        findings.append(fault("git", "it is not on PATH, and workspaces need it", "install git"))
    if problem := disk_problem([settings.data_dir.expanduser(), settings.workspaces_dir], settings.min_free_bytes):
        findings.append(fault("disk", problem))
    return findings


def as_warnings(findings: list[Finding]) -> list[Finding]:
    return [warning(f.check, f.message, f.remedy or "") if f.status == "fault" else f for f in findings]


async def _host_and_agents(configuration: Configuration, drivers: list[Driver]) -> list[Finding]:
    async with AsyncExitStack() as stack:
        try:
            host = await stack.enter_async_context(choice.open_host(configuration))
        except OSError as error:
            return [fault("disk", str(error))]
        if problem := await host.problem():
            return [fault("sandbox", problem)]
        by_agent = await asyncio.gather(*(_agent(driver, configuration, host) for driver in drivers))
    agents = [found for findings in by_agent for found in findings]
    proven = [ok("sandbox", "a program in it reaches no canary file, port or process")] if host.isolates else []
    # One agent is enough for a handler.
    return proven + (as_warnings(agents) if any(found.status == "ok" for found in agents) else agents)


async def _agent(driver: Driver, configuration: Configuration, host: Host) -> list[Finding]:
    name = driver.entry.name
    config, live = configuration.agent(name), configuration.live
    async with Job(host) as job:
        try:
            driver = await driver.for_checks(config, live, job)
        except (AgentStartFailed, OSError) as error:
            return [fault(name, str(error))]
        if problem := await driver.problem(config, live, job):
            return [fault(name, problem)]
        try:
            version = await driver.version(config.executable, job)
        except (AgentStartFailed, OSError) as error:
            return [fault(name, f"its CLI does not run: {error}", f"install it again, or set {name}_executable")]
        caveat = await driver.caveat(config, live, job)
    found = ok(name, f"version {version}, {'has a login' if driver.settings.require_login else 'login not needed'}")
    return [found, warning(name, caveat)] if caveat else [found]
