"""The fixtures that go with a `pooled` fleet, whether its services are processes or tasks."""

import pytest

from tests.harness import scaled
from tests.harness.git_server import GitServer
from tests.harness.sessions import AGENTS, MAY_RUN_COMMANDS, Session, set_live, unique

__all__ = ["add_handlers", "caller", "claude", "live", "repos", "session", "unserved"]


def add_pools(fleet):
    """Handler "a" in the default pool and "b" in the pool "batch", so that `pool` chooses a turn's machine.

    Where handlers are processes, "b" is sandboxed.
    """
    (repos := fleet.directory / "repos").mkdir()
    fleet.settings |= {"repo_paths": [str(repos)], "sandbox_mounts": [str(repos)]}
    fleet.settings |= {"max_waiting": 50, "affinity_seconds": scaled(2)}
    fleet.add_relay(wait=False)
    fleet.add_handler("a", wait=False)
    fleet.add_handler("b", wait=False, pool="batch", isolation=fleet.preferred_isolation)
    fleet.wait_ready()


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
