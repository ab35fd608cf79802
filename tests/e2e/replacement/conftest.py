"""One fleet for the tests that change its configuration, and put it back."""

from pathlib import Path

import pytest

from tests.harness import Fleet
from tests.harness.sessions import Session

_RELOAD = {"claude-code": "claude::on-config-change", "codex": "codex::on-config-change"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent and "deployed" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("replacement"))


@pytest.fixture(scope="package")
def running_deployment(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("deployed")) as fleet:
        (programs := fleet.directory / "bin").mkdir()
        fleet.settings["sandbox_mounts"] = [programs]
        fleet.add_relay(wait=False, agent_engine_url="ws://user:secret@127.0.0.1:4000")
        fleet.add_handler("a", wait=False, env={"PATH": f"{programs}:/usr/bin:/bin"})
        fleet.add_handler("b", wait=False, pool="batch")
        fleet.wait_ready()
        yield fleet


@pytest.fixture
def deployed(request, running_deployment):
    """Handler "a", with `directory / "bin"` on its PATH, and handler "b" in the pool "batch"."""
    with running_deployment.lent_to(request) as fleet:
        yield fleet


@pytest.fixture
def caller(deployed):
    return deployed.caller()


@pytest.fixture
def claude(caller):
    return Session(caller, "claude")


@pytest.fixture
def codex(caller):
    return Session(caller, "codex", sandbox_mode="danger-full-access")


@pytest.fixture
def configure(caller):
    """Stores a configuration as an operator does, for the length of the test. It is in force on return."""
    before = {}

    def store(config_id, **value):
        before.setdefault(config_id, caller.call("configuration::get", {"id": config_id})["value"])
        caller.call("configuration::set", {"id": config_id, "value": value})
        caller.call(_RELOAD.get(config_id, "turnpike::on-config-change"))

    yield store
    for config_id, value in list(before.items()):
        store(config_id, **value)
