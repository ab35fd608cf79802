"""One fleet for all that callers can do without breaking it."""

from pathlib import Path

import pytest

from tests.harness import Fleet, scaled
from tests.harness.git_server import GitServer
from tests.harness.sessions import AGENTS, MAY_RUN_COMMANDS, Session, set_live, unique

PASSWORD = "quince-7f3a9c"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent and "pooled" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("callers"))


@pytest.fixture(scope="session")
def running_pooled(tmp_path_factory):
    servers = {
        "redis_config": f"user turnpike on >{PASSWORD} ~* &* +@all",
        "nats_config": f'authorization {{ user: turnpike, password: "{PASSWORD}" }}',
    }
    with Fleet(tmp_path_factory.mktemp("pooled"), **servers) as fleet:
        for name in ("redis_url", "nats_url"):
            fleet.settings[name] = fleet.settings[name].replace("://", f"://turnpike:{PASSWORD}@")
        fleet.settings |= {"repo_paths": [fleet.directory / "repos"], "max_waiting": 50, "affinity_seconds": scaled(2)}
        fleet.password = PASSWORD
        fleet.add_relay(wait=False)
        fleet.add_handler("a", wait=False)
        fleet.add_handler("b", wait=False, pool="batch")
        fleet.wait_ready()
        yield fleet


@pytest.fixture
def pooled(request, running_pooled):
    """Handler "a" in the default pool and "b" in the pool "batch", so that `pool` chooses a turn's machine."""
    with running_pooled.lent_to(request) as fleet:
        yield fleet


@pytest.fixture
def caller(pooled):
    return pooled.caller()


@pytest.fixture
def claude(caller):
    """A new Claude session."""
    return Session(caller, "claude", **MAY_RUN_COMMANDS)


@pytest.fixture(params=AGENTS)
def session(request, caller):
    """A new session of each agent."""
    return Session(caller, request.param, **MAY_RUN_COMMANDS)


@pytest.fixture
def live(caller):
    """Sets the live settings for the length of the test."""
    yield lambda **settings: set_live(caller, **settings)
    set_live(caller)


@pytest.fixture
def unserved(live):
    """A pool without handlers, whose turns stay queued and cost nothing."""
    live(pools={"unserved": {}})
    return "unserved"


@pytest.fixture
def add_handlers(pooled):
    """Adds handlers that the test may break, by default for Claude and in a new pool. Returns the pool, then them."""
    added = []

    def add(count=1, **settings):
        settings = {"pool": unique("pool"), "agents": "claude"} | settings
        handlers = [pooled.add_handler(unique("extra"), wait=False, **settings) for _ in range(count)]
        added.extend(handlers)
        pooled.wait_ready(*handlers)
        return settings["pool"], *handlers

    yield add
    for handler in added:
        handler.kill()


@pytest.fixture
def repos(pooled):
    """Makes local repositories that workspaces may start from."""
    root = pooled.directory / "repos" / unique()
    return GitServer(root, str(root))
