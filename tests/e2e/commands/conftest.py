import signal

import pytest

from tests.e2e.commands.terminal import Shell
from turnpike_dev.processes import reserved_port


@pytest.fixture
def nowhere():
    """A loopback address at which nothing listens."""
    with reserved_port() as port:
        yield f"127.0.0.1:{port}"


@pytest.fixture
def new_shell(tmp_path_factory):
    shells = []
    # A background job ignores SIGINT, and commands would inherit that from this process.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)

    def make(settings, **options):
        shells.append(Shell(tmp_path_factory.mktemp("sh"), settings, **options))
        return shells[-1]

    yield make
    for shell in shells:
        shell.close()
    signal.signal(signal.SIGINT, inherited)
