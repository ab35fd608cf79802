"""Here the bus, the relays and the handlers are tasks in the test's process, and the agents are fakes."""

import pytest

from tests.e2e.commands.terminal import new_shell  # noqa: F401 (a fixture)
from tests.harness.inprocess_fleet import InProcessFleet
from tests.harness.pooled import *  # noqa: F403 (the fixtures)
from tests.harness.pooled import add_pools


@pytest.fixture
def fleet(request, tmp_path, redis_url, nats_url):
    """A bus with no relay or handler yet. To vary it: `@pytest.mark.fleet(bus=BusOptions(streams=False))`."""
    marker = request.node.get_closest_marker("fleet")
    with InProcessFleet(tmp_path / "fleet", redis_url, nats_url, **(marker.kwargs if marker else {})) as fleet:
        yield fleet


@pytest.fixture(scope="module")
def running_pooled(tmp_path_factory, redis_url, nats_url):
    with InProcessFleet(tmp_path_factory.mktemp("pooled"), redis_url, nats_url) as fleet:
        add_pools(fleet)
        yield fleet


@pytest.fixture
def pooled(request, running_pooled):
    """A module's tests share it, so they use new session ids and break nothing."""
    with running_pooled.lent_to(request) as fleet:
        yield fleet


@pytest.fixture
def steady_relay(monkeypatch):
    """A relay ends overdue turns only once it has run for a whole lease. With this, it does so at once."""
    monkeypatch.setattr("turnpike_relay.leadership.Leadership.steady", True)
