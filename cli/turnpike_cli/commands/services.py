"""`turnpike relay` and `turnpike handler`."""

import asyncio
from collections.abc import Awaitable, Callable

import click

from turnpike_cli.importing import lean_imports
from turnpike_cli.options import with_settings
from turnpike_core.config.config_file import Configuration
from turnpike_core.runtime.tasks import Shutdown
from turnpike_core.telemetry import logs


@click.command()
@with_settings()
def relay(configuration: Configuration) -> None:
    """Join the iii engine and forward its calls to the handlers."""
    with lean_imports():
        from turnpike_relay.service import serve

    run_service(serve, configuration)


@click.command()
@with_settings()
def handler(configuration: Configuration) -> None:
    """Run agents' turns on this machine."""
    with lean_imports():
        from turnpike_functions.service import serve

    run_service(serve, configuration)


def run_service(serve: Callable[[Configuration, Shutdown], Awaitable[None]], configuration: Configuration) -> None:
    async def until_drained() -> None:
        shutdown = Shutdown()
        shutdown.on_signals()
        await serve(configuration, shutdown)
        shutdown.ignore_signals()

    logs.configure(configuration.settings)
    asyncio.run(until_drained())
