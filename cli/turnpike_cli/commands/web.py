"""`turnpike web`."""

from dataclasses import replace

import click

from turnpike_cli.commands.services import run_service
from turnpike_cli.options import SERVERS, with_settings
from turnpike_cli.running_dev import with_dev_servers
from turnpike_core.config.config_file import Configuration
from turnpike_web.service import serve


@click.command()
@with_settings(("web_port", "web_host", "web_names", "web_token", *SERVERS, "blob_url"))
def web(configuration: Configuration) -> None:
    """Serve the web page: sessions, their files, the inbox, the fleet and spend.

    It needs Redis, and NATS or S3 for files, but no engine. Whoever has its token can run commands on the handlers.
    """
    run_service(serve, replace(configuration, settings=with_dev_servers(configuration.settings)[0]))
