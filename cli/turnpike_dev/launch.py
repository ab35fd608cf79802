"""What `demo` and `dev` both do before and while they start a fleet."""

import asyncio
import os
import signal
import uuid
from collections.abc import Mapping
from contextlib import suppress
from http.client import HTTPException

from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.engine import Disconnected, EngineError, Link
from turnpike_core.errors import AgentStartFailed
from turnpike_dev.environment import SYSTEM_PATH
from turnpike_dev.processes import StartFailed
from turnpike_dev.servers import find_program
from turnpike_dev.services import Service
from turnpike_functions.agents import Drivers
from turnpike_functions.health import NOT_CHECKED
from turnpike_functions.hosts.base import Job
from turnpike_functions.hosts.local import LocalHost

_ANSWER_SECONDS = 30


def interrupt_on_signals() -> None:
    """Treat SIGTERM and a closed terminal as Ctrl-C, so that there is one way to clean up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with SIGINT ignored.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Under nohup, SIGHUP stays ignored.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGINT))


def require_programs() -> None:
    find_program("redis-server", "nats-server", "git")


def agent_problems(configuration: Configuration) -> dict[str, str]:
    """Why handlers with the user's own environment would refuse an agent's turns. Raises if that is so for all."""
    return _problems(configuration, os.environ, advice="\n`turnpike dev --scripted` needs no key.")


def scripted_agent_problems(settings: Settings) -> dict[str, str]:
    """Why scripted handlers would refuse an agent's turns. They need no login, and search only the system's `PATH`."""
    scripted = Settings.model_construct(agents=settings.agents, require_login=False)
    configuration = Configuration(scripted.model_copy(update=scripted_executables(settings)))
    return _problems(configuration, {"PATH": os.pathsep.join(SYSTEM_PATH)})


def scripted_executables(settings: Settings) -> dict[str, str]:
    """The settings that lead scripted handlers to the user's own CLIs, for the agents that no package brings."""
    executables = {}
    for entry in (AGENTS[name] for name in settings.agents if not AGENTS[name].is_packaged):
        try:
            executables[entry.executable_setting] = str(Drivers(settings)[entry.name].executable(""))
        except AgentStartFailed:  # The handlers then report the CLI that is missing.
            executables[entry.executable_setting] = settings.executable(entry.name) or ""
    return executables


def _problems(configuration: Configuration, environment: Mapping[str, str], advice: str = "") -> dict[str, str]:
    async def ask_drivers() -> dict[str, str | None]:
        drivers, names = Drivers(configuration.settings, environment), configuration.settings.agents
        async with LocalHost.open() as host, Job(host) as job:
            live = configuration.live
            return {name: await drivers[name].problem(configuration.agent(name), live, job) for name in names}

    found = asyncio.run(ask_drivers())
    problems = {name: problem for name, problem in found.items() if problem}
    if len(problems) == len(found):
        raise _no_agent(problems, advice)
    return problems


def require_an_agent(handler: Service, settings: Settings) -> None:
    """Raises once the handler has checked every agent, and can run none."""
    with suppress(OSError, HTTPException):
        lines = (line.partition(": ") for line in handler.get("/readyz")[1].splitlines())
        problems = {name: why for name, _, why in lines if name in settings.agents and why != NOT_CHECKED}
        if problems.keys() == set(settings.agents):
            raise _no_agent(problems)


def _no_agent(problems: Mapping[str, str], advice: str = "") -> StartFailed:
    reasons = "".join(f"\n  {problem}" for problem in dict.fromkeys(problems.values()))
    return StartFailed(f"no agent can run here:{reasons}{advice}")


def own_environment() -> dict[str, str]:
    """The user's environment with its logins, and without the settings that would lead a handler elsewhere."""
    return {name: value for name, value in os.environ.items() if not name.upper().startswith(("TURNPIKE_", "III_"))}


async def is_serving(relay: Service, settings: Settings) -> bool:
    """Whether the relay answers calls. `is_ready` also holds while it waits for a killed relay's lease to run out."""
    if not relay.is_ready():
        return False
    with suppress(Disconnected, EngineError, TimeoutError):
        async with Link.open(settings, f"turnpike-cli-{uuid.uuid4().hex[:8]}") as link:
            await link.call("turnpike::fleet", {}, seconds=_ANSWER_SECONDS, namespace=link.namespace)
            return relay.is_ready()
    return False
