"""The host that the setting `isolation` asks for. The sandbox's code is imported only by a handler that uses it."""

from contextlib import AbstractAsyncContextManager

from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_functions.hosts.base import Host
from turnpike_functions.hosts.local import LocalHost


def prepare_process(settings: Settings) -> None:
    """Call this before the process has started any thread. What goes wrong is later the host's `problem`."""
    if settings.isolation == "sandbox":
        from turnpike_functions.hosts.sandbox.proof import unfit_process

        unfit_process()


def open_host(configuration: Configuration) -> AbstractAsyncContextManager[Host]:
    if configuration.settings.isolation == "none":
        return LocalHost.open()
    from turnpike_functions.hosts.sandbox.host import SandboxHost

    return SandboxHost.open(configuration)
