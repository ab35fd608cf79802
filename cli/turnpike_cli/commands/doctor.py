"""`turnpike doctor`."""

import asyncio
import sys

import click
from redis.exceptions import ResponseError
from rich.table import Table
from rich.text import Text

from turnpike_cli.checks import blobs, engine, gate, machine, nats, redis
from turnpike_cli.options import ENGINE, SERVERS, json_option, with_settings
from turnpike_cli.running_dev import with_dev_servers
from turnpike_cli.servers import open_store
from turnpike_cli.terminal import line, out, print_json, print_table, say, working
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.errors import StoreUnavailable
from turnpike_core.queries import diagnosis
from turnpike_core.queries.findings import Finding, fault
from turnpike_core.store.fleet import Overview
from turnpike_core.values.amounts import counted
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.hosts import choice

_MARKS = {"ok": ("✓", "green"), "warning": ("!", "yellow"), "fault": ("✗", "red")}


@click.command()
@with_settings((*ENGINE, *SERVERS, "agents", "gate_function", "isolation"))
@json_option
def doctor(configuration: Configuration, as_json: bool) -> None:
    """Check the engine, Redis, NATS, the relay, the handlers, and this machine's sandbox, CLIs and logins.

    It calls no model and changes nothing, apart from one small object that it writes to S3 and deletes again.
    Exits with 1 if it finds a fault; warnings alone exit with 0.
    """
    choice.prepare_process(configuration.settings)  # The spinner is a thread.
    with working("Checking", shown=not as_json):
        deployment, here = asyncio.run(_examine(configuration))
    findings = deployment + here
    faults, warnings = (sum(found.status == status for found in findings) for status in ("fault", "warning"))
    if as_json:
        print_json({"ok": not faults, "findings": [found.model_dump() for found in findings]})
    else:
        _show("The deployment", deployment)
        _show("This machine, as a handler", here)
        if faults or warnings:
            say(f"{counted(faults, 'fault')}, {counted(warnings, 'warning')}.", "bold red" if faults else "yellow")
        else:
            say("All is well.", "bold green")
    sys.exit(1 if faults else 0)


async def _examine(configuration: Configuration) -> tuple[list[Finding], list[Finding]]:
    settings, dev = with_dev_servers(configuration.settings)
    # The drivers are imported first, or the imports would use up the time that the servers have to answer.
    drivers = machine.load_drivers(configuration.settings, login=not (dev and dev.scripted))
    (of_engine, functions), (of_redis, overview, configs), of_nats, of_blobs = await asyncio.gather(
        engine.check(settings),
        _redis(settings),
        nats.check(settings),
        blobs.check(settings),
    )
    here = await machine.check(configuration, drivers, configs)
    if overview and any(handler.agents for handler in overview.handlers):
        here = machine.as_warnings(here)  # Other handlers run turns, so the fleet does not need this machine.
    services = [*diagnosis.judge(overview), *await gate.check(settings, configs, functions)] if overview else []
    return [*of_engine, *of_redis, *of_nats, *of_blobs, *services], here


async def _redis(settings: Settings) -> tuple[list[Finding], Overview | None, dict[str, JsonObject]]:
    """The findings, and what Redis knows of the fleet and of the live configurations."""
    findings: list[Finding] = []
    try:
        async with open_store(settings) as store:
            findings += await redis.check(store)
            return findings, await store.fleet.overview(), await store.fleet.saved_configs()
    except StoreUnavailable as error:
        findings = [fault("redis", str(error))]
    except ResponseError as error:
        if not any(found.status == "fault" for found in findings):  # Otherwise the cause has been named.
            findings.append(fault("redis", f"it refuses a command: {error}", "see docs/services.md for the rights"))
    return findings, None, {}


def _show(title: str, findings: list[Finding]) -> None:
    rows = Table.grid(padding=(0, 1))
    rows.add_column(no_wrap=True)
    rows.add_column(no_wrap=True, min_width=len("handlers "))
    rows.add_column(overflow="fold")
    for found in findings:
        mark, style = _MARKS[found.status]
        rows.add_row(Text(mark, style), found.check, line(found.message, "dim" if found.status == "ok" else style))
        if found.remedy:
            rows.add_row("", "", line(f"→ {found.remedy}"))
    say(title, "bold")
    print_table(rows)
    out.print()
