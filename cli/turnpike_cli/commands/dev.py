"""`turnpike dev`."""

import asyncio
import json
import math
import os
import re
import shutil
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click
import yaml
from pydantic import SecretStr
from rich.text import Text

from turnpike_cli.caller import open_bus
from turnpike_cli.messaging import open_broker
from turnpike_cli.options import ENGINE, with_settings
from turnpike_cli.running_dev import RunningDev, dev_directory, lock_dev_directory, publish_addresses
from turnpike_cli.servers import open_store
from turnpike_cli.terminal import facts, line, out, print_table, say, working
from turnpike_core.agents import AGENTS
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.errors import ConfigError, TurnpikeError
from turnpike_core.net.urls import without_credentials
from turnpike_core.values.amounts import counted
from turnpike_core.values.text import joined, quoted
from turnpike_dev import launch
from turnpike_dev.bus import VERSIONS, BusOptions
from turnpike_dev.environment import scripted_seeds
from turnpike_dev.fleet import LocalFleet
from turnpike_dev.model import ScriptedModel
from turnpike_dev.processes import Process
from turnpike_dev.services import Service, WebService
from turnpike_functions.health import NOT_CHECKED
from turnpike_web.link import link

_HANDLERS = ("a", "b")
_CONFIG = "config.yaml"
_POLL_SECONDS = 0.1
_JOIN_SECONDS = 5
_CRASH_LOOP_SECONDS = 5
_DEFAULTS = {"lease_seconds": 5, "drain_seconds": 8}
# These settings describe another deployment's servers or a single process, so dev's services do not get them.
_NOT_PASSED_ON = re.compile(
    r"(redis|nats|tls|blob|s3|http|web|exit)_.*|(agent_)?engine_url|name|pool|data_dir|workspace_root|log_format"
)
_EXECUTABLES = {entry.executable_setting for entry in AGENTS.values()}
_LEVEL_STYLES = {"warning": "yellow", "error": "red", "critical": "red"}


@click.command()
@with_settings((*ENGINE, "take_over", "agents", "slots", "isolation", "web_port", "data_dir", "log_level"))
@click.option("--scripted", is_flag=True, help="Use a scripted model and a clean home: no key, and nothing is spent.")
@click.option("--join", is_flag=True, help="With --scripted: join the engine at III_URL all the same.")
@click.option(
    "--stand-in", type=click.Choice(list(VERSIONS)), default="0.23", help="The engine that a stand-in bus imitates."
)
def dev(configuration: Configuration, scripted: bool, join: bool, stand_in: str) -> None:
    """Run Redis, NATS, a relay, two handlers and the web page on loopback, with your own logins to the agents.

    It joins the engine at III_URL if one answers, and else starts a stand-in bus there. The other commands find it by
    themselves. Sessions are kept for its next run. Ctrl-C stops all of it.
    """
    launch.interrupt_on_signals()
    launch.require_programs()
    unset = _DEFAULTS.keys() - configuration.settings.model_fields_set
    settings = configuration.settings.model_copy(update={name: _DEFAULTS[name] for name in unset})
    configuration = replace(configuration, settings=settings)
    sandboxed = settings.isolation == "sandbox"  # Only a handler can then tell which agents it can run.
    with suppress(KeyboardInterrupt), lock_dev_directory(settings), ExitStack() as stack:
        problems = {} if sandboxed else _plain_problems(configuration, scripted=scripted)
        joined = (join or not scripted) and _engine_answers(settings, required=join)
        model = stack.enter_context(ScriptedModel(record=False)) if scripted else None
        fleet = LocalFleet(dev_directory(settings) / ("scripted" if scripted else "live"))
        stack.callback(fleet.close, grace=settings.drain_seconds + 1)
        web_port = _web_port(fleet, settings)
        with working("Starting Redis, NATS, a relay, two handlers and the web page"):
            ours = _start_servers(fleet, settings, None if joined else BusOptions().like(stand_in))
            services = _start_services(fleet, configuration, model)
            services.append(web := _start_web(fleet, settings, web_port))
            stack.callback(_stop_turns, ours)
            logs = _MergedLog(services)
            _wait_until_serving(services, ours, logs)
            if sandboxed:
                problems = asyncio.run(_handlers_problems(ours))
        stack.enter_context(publish_addresses(settings, _describe(settings, ours, scripted=scripted)))
        _welcome(fleet, web, ours, problems, scripted=scripted, stand_in=None if joined else stand_in)
        try:
            _keep_running(fleet, logs)
        except KeyboardInterrupt:
            say("\nStopping.", "dim")
    say("Stopped. Sessions are kept for the next run.", "dim")


def _plain_problems(configuration: Configuration, *, scripted: bool) -> dict[str, str]:
    return launch.scripted_agent_problems(configuration.settings) if scripted else launch.agent_problems(configuration)


async def _handlers_problems(settings: Settings) -> dict[str, str]:
    async with open_store(settings) as store:
        handlers = (await store.fleet.overview()).handlers
    return {agent: why for handler in handlers for agent, why in handler.problems.items() if why != NOT_CHECKED}


def _engine_answers(settings: Settings, *, required: bool) -> bool:
    async def try_joining() -> None:
        async with open_bus(settings, "check III_URL and III_TOKEN"):
            pass

    url = urlsplit(settings.engine_url)
    try:
        port = url.port or (443 if url.scheme == "wss" else 80)
        socket.create_connection((url.hostname, port), _JOIN_SECONDS).close()
    except (OSError, ValueError):
        if not required:
            return False
    # If an engine listens and refuses the connection, this raises: a stand-in bus would hide that fault.
    asyncio.run(try_joining())
    return True


def _start_servers(fleet: LocalFleet, settings: Settings, bus: BusOptions | None) -> Settings:
    """Start Redis, NATS and any stand-in bus, and return settings with their addresses."""
    for log in fleet.directory.glob("*/output.log"):
        log.replace(log.with_name("previous.log"))
    redis, nats = fleet.add_redis(), fleet.add_nats()
    engine_url = fleet.add_bus("bus", bus, free_local_port(settings.engine_url)).url if bus else settings.engine_url
    fleet.settings["engine_url"] = engine_url
    fleet.wait_ready()
    kept = {name: getattr(settings, name) for name in ("namespace", "token", "prefix", "agents", "isolation")}
    return Settings.model_construct(
        engine_url=engine_url, redis_url=SecretStr(redis.url), nats_url=SecretStr(nats.url), **kept
    )


def free_local_port(address: str) -> int | None:
    """The port where callers will look for the engine, if the stand-in can have it."""
    url = urlsplit(address)
    if url.scheme == "ws" and url.hostname in ("127.0.0.1", "localhost"):
        with suppress(OSError, ValueError), socket.create_server(("127.0.0.1", url.port or 80)):
            return url.port
    return None


def _start_services(fleet: LocalFleet, configuration: Configuration, model: ScriptedModel | None) -> list[Service]:
    """Start the relay and the handlers, and return them in that order."""
    settings, left_out = configuration.settings, _EXECUTABLES if model else set()
    given = {name for name in settings.model_fields_set - left_out if not _NOT_PASSED_ON.fullmatch(name)}
    fleet.settings |= {name: _for_child(name, getattr(settings, name)) for name in given}
    if model:
        fleet.settings |= launch.scripted_executables(settings)
    if settings.isolation == "sandbox" and (bubblewrap := shutil.which(settings.bwrap_executable)):
        fleet.settings["bwrap_executable"] = Path(bubblewrap).absolute()

    seeds = configuration.live.model_dump(mode="json", exclude_unset=True)
    for name, section in configuration.agents.items():
        seeds[name] = section.model_dump(mode="json", exclude_unset=True)
    path = fleet.directory / _CONFIG
    path.write_text(yaml.safe_dump(scripted_seeds(seeds) if model else seeds))
    variables = {"TURNPIKE_CONFIG": str(path)}

    services = [fleet.add_relay(env=variables)]
    for name in _HANDLERS:
        if model:
            services.append(fleet.add_scripted_handler(name, model.url, env=variables))
        else:
            services.append(fleet.add_handler(name, launch.own_environment() | variables))
    return services


def _web_port(fleet: LocalFleet, settings: Settings) -> int:
    if "web_port" not in settings.model_fields_set:
        return fleet.reserve_port(preferred=settings.web_port)
    try:
        with socket.create_server(("127.0.0.1", port := settings.web_port)):
            return port
    except OSError as error:
        why = os.strerror(error.errno or 0)
        raise ConfigError(f"the web page cannot have port {port} ({why}); choose another --web-port") from None


def _start_web(fleet: LocalFleet, settings: Settings, port: int) -> WebService:
    """Only this process gets the page's settings, since whoever has the token can run commands."""
    token = settings.web_token and settings.web_token.get_secret_value()
    own = {"web_port": port, "web_names": settings.web_names, "web_token": token}
    return fleet.add_web(settings=own, env={"TURNPIKE_CONFIG": str(fleet.directory / _CONFIG)})


def _for_child(name: str, value: Any) -> object:
    """A setting's value for a child, which has another working directory."""
    if name == "repo_paths":
        return [Path(path).expanduser().absolute() for path in value]
    if name in _EXECUTABLES and os.sep in (value or ""):
        return Path(value).expanduser().absolute()
    return value.get_secret_value() if isinstance(value, SecretStr) else value


def _wait_until_serving(services: list[Service], settings: Settings, logs: "_MergedLog") -> None:
    """The relay has no time limit, since it may be waiting for a stock worker to leave. Its log then says so."""
    relay, *others = services
    began = time.monotonic()
    while not (all(other.is_ready() for other in others) and asyncio.run(launch.is_serving(relay, settings))):
        for service in services:
            if not service.running:
                raise service.failure("exited before it was ready")
            if service is not relay and time.monotonic() - began > service.timeout and not service.is_ready():
                raise service.failure(f"was not ready after {service.timeout:g} s")
        if settings.isolation == "sandbox":
            launch.require_an_agent(others[0], settings)
        logs.print_new_lines(only_problems=True)
        time.sleep(_POLL_SECONDS)
    logs.print_new_lines(only_problems=True)


def _describe(asked: Settings, ours: Settings, *, scripted: bool) -> RunningDev:
    return RunningDev(
        pid=os.getpid(),
        scripted=scripted,
        sandboxed=ours.isolation == "sandbox",
        engine_url=ours.engine_url,
        asked_engine_url=asked.engine_url,
        namespace=ours.namespace,
        redis_url=ours.redis_url.get_secret_value(),
        nats_url=ours.nats_url.get_secret_value(),
        prefix=ours.prefix,
    )


def _welcome(
    fleet: LocalFleet,
    web: WebService,
    settings: Settings,
    problems: dict[str, str],
    *,
    scripted: bool,
    stand_in: str | None,
) -> None:
    bus = f"a stand-in for iii {stand_in}" if stand_in else "your iii engine"
    agents = joined(AGENTS[name].contract.title for name in settings.agents if name not in problems)
    model = line("scripted: no key is used, and nothing is spent", "yellow") if scripted else "real, on your own login"
    is_sandboxed = settings.isolation == "sandbox"
    say("Turnpike is ready.", "bold green")
    rows = {
        "Bus": f"{without_credentials(settings.engine_url)} ({bus})",
        "Handlers": f"{joined(_HANDLERS)}, running {agents}",
        **{f"No {AGENTS[name].contract.title}": line(problem, "yellow") for name, problem in problems.items()},
        "Model": model,
        **({"Sandbox": "on: `run` works in a workspace, not in your directory"} if is_sandboxed else {}),
        "Redis": settings.redis_url.get_secret_value(),
        "NATS": settings.nats_url.get_secret_value(),
        "Data": str(fleet.directory),
    }
    print_table(facts(rows))
    # The link is no row of the table, which would fold it.
    out.print(Text.assemble("\nOpen ", (link("127.0.0.1", web.page_port, web.token), "cyan")), soft_wrap=True)
    out.print(Text.assemble("In another terminal, try ", ('turnpike run "..."', "cyan")))
    say("Ctrl-C stops all of it.\n", "dim")


def _keep_running(fleet: LocalFleet, logs: "_MergedLog") -> None:
    """Restart each process that exits, so that people can kill one and watch what happens."""
    restarted_at: dict[Process, float] = {}
    while True:
        time.sleep(_POLL_SECONDS)
        logs.print_new_lines()
        for process in fleet.processes.values():
            if not process.running:
                if time.monotonic() - restarted_at.get(process, -math.inf) < _CRASH_LOOP_SECONDS:
                    raise process.failure("keeps exiting")
                _log_line(process, f"exited with status {process.wait()}; starting it again", "yellow")
                process.start(wait=False)
                restarted_at[process] = time.monotonic()


def _stop_turns(settings: Settings) -> None:
    """Stop the live turns. A drain would queue them again, and they would then run unasked at the next start."""

    async def stop() -> None:
        async with open_store(settings) as store, open_broker(settings, seconds=1) as broker:
            count = 0
            for agent in settings.agents:
                async for _, record in store.sessions.scan(agent):
                    if record.status == "working":
                        stopped, effects = await store.turns.stop(agent, record.session_id, None)
                        await broker.announce(effects)
                        count += stopped
        if count:
            say(f"Stopped {counted(count, 'live turn')}.", "yellow")

    with suppress(TurnpikeError, OSError):
        asyncio.run(stop())


class _MergedLog:
    """Prints the lines that the services' logs have gained, each with its service's name."""

    def __init__(self, services: list[Service]) -> None:
        self._read_to = dict.fromkeys(services, 0)

    def print_new_lines(self, *, only_problems: bool = False) -> None:
        for service, start in self._read_to.items():
            with service.log_path.open("rb") as log:
                log.seek(start)
                whole_lines, newline, _ = log.read().rpartition(b"\n")
            self._read_to[service] += len(whole_lines + newline)
            for text in whole_lines.decode(errors="replace").splitlines():
                try:
                    entry = dict(json.loads(text))
                except (ValueError, TypeError):
                    entry = {"level": "error", "message": text}
                if (style := _LEVEL_STYLES.get(entry["level"], "")) or not only_problems:
                    session = f" (session {quoted(entry['session_id'])})" if "session_id" in entry else ""
                    _log_line(service, entry["message"] + session, style)


def _log_line(process: Process, message: str, style: str) -> None:
    out.print(line(f"{datetime.now():%H:%M:%S} {process.name:5} ", "dim") + line(message, style), soft_wrap=True)
