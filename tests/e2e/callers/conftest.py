"""One fleet for all that callers can do without breaking it."""

from pathlib import Path

import pytest

from tests.harness import Fleet
from tests.harness.pooled import *  # noqa: F403 (the fixtures)
from tests.harness.pooled import add_pools

PASSWORD = "quince-7f3a9c"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent and "pooled" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("callers"))


@pytest.fixture(scope="package")
def running_pooled(tmp_path_factory):
    servers = {
        "redis_config": f"user turnpike on >{PASSWORD} ~* &* +@all",
        "nats_config": f'authorization {{ user: turnpike, password: "{PASSWORD}" }}',
    }
    with Fleet(tmp_path_factory.mktemp("pooled"), **servers) as fleet:
        for name in ("redis_url", "nats_url"):
            fleet.settings[name] = fleet.settings[name].replace("://", f"://turnpike:{PASSWORD}@")
        fleet.password = PASSWORD
        add_pools(fleet)
        yield fleet


@pytest.fixture
def pooled(request, running_pooled):
    with running_pooled.lent_to(request) as fleet:
        yield fleet
