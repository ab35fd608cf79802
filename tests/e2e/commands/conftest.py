import pytest

from tests.e2e.commands.terminal import new_shell  # noqa: F401 (a fixture)
from turnpike_dev.processes import reserved_port


@pytest.fixture
def nowhere():
    """A loopback address at which nothing listens."""
    with reserved_port() as port:
        yield f"127.0.0.1:{port}"
