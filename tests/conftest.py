"""Fixtures with real servers. `tests/harness` shows how they are used."""

import gc
import os
import tempfile
from pathlib import Path

import pytest

from tests.harness import Fleet, sandbox, scaled
from tests.harness.fleet import FLEETS
from tests.harness.inprocess import Deployment
from tests.harness.redis_cluster import RedisCluster
from tests.harness.tools import OPENCODE, is_ci
from turnpike_core.runtime import boundaries
from turnpike_core.runtime.cancellation import keep_cancellations
from turnpike_core.runtime.trees import remove
from turnpike_dev.fleet import LocalFleet
from turnpike_dev.model import ScriptedModel

_UNMEASURED = ("e2e", "chaos", "releases")  # Their services are subprocesses.
_OWN_ROOT = pytest.StashKey[Path]()
_SHARED_FLEETS = {"running_fleet", "running_pooled"}


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    keep_cancellations()
    gc.set_threshold(20_000, 10, 10)  # As in a service.
    config.addinivalue_line("markers", "fleet(bus, redis_config, nats_config, forks): how the `fleet` fixture is built")
    config.addinivalue_line("markers", "unsandboxed(reason): holds only on plain handlers")
    if sandbox.ISOLATION not in (None, "none", "sandbox"):
        raise pytest.UsageError("TEST_ISOLATION must be none or sandbox")
    if os.geteuid() == 0 and not config.option.basetemp:
        # Handlers that run as `nobody` could not enter pytest's own root, which every run of pytest closes again.
        sandbox.let_in(root := Path(tempfile.mkdtemp(prefix="tests-")))
        config.stash[_OWN_ROOT], config.option.basetemp = root, root / "t"
    config.addinivalue_line("filterwarnings", "ignore:register_trigger is deprecated:DeprecationWarning")
    if config.option.timeout is None:
        config.option.timeout = scaled(float(config.getini("timeout")))
    if coverage := config.pluginmanager.getplugin("_cov"):
        _make_no_cover_work(config, coverage)
    # A developer's own deployment must not reach the settings or the SDK that tests make in this process.
    for name in list(os.environ):
        if name.startswith(("TURNPIKE_", "III_", "OTEL_")) and name != "III_BIN":
            del os.environ[name]


def _make_no_cover_work(config, plugin):
    if config.option.no_cov:
        config.pluginmanager.unregister(plugin)  # It would fail each marked test, for lack of a collector to pause.
    elif hasattr(config, "workerinput"):
        # pytest-cov starts a collector as it loads, and in an xdist worker another with the session. Only the second
        # is saved, and whenever `no_cover` paused it the first would go on tracing.
        plugin.cov_controller.pause()


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session):
    if (root := session.config.stash.get(_OWN_ROOT, None)) and not session.testsfailed:
        remove(root)


def pytest_runtest_setup(item):
    if (plain := item.get_closest_marker("unsandboxed")) and sandbox.ISOLATION == "sandbox":
        pytest.skip(f"only for plain handlers: {plain.args[0]}")
    needs_opencode = item.get_closest_marker("tools") and "opencode" in item.nodeid
    if needs_opencode and not OPENCODE.exists() and not is_ci():
        pytest.skip("OpenCode is not installed; infra/agents.sh installs it on Linux")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    # The rolling upgrades are long, and near the end they would leave the other workers with nothing to do.
    items.sort(key=lambda item: _folder(item) != "releases")
    _keep_together(items)
    _pause_coverage(config, items)


def _folder(item):
    return item.path.relative_to(Path(__file__).parent).parts[0]


def _keep_together(items):
    """One worker gets all the tests of a module that share a fleet, or else each worker would start its own."""
    for item in items:
        if not _SHARED_FLEETS.isdisjoint(item.fixturenames) and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


def _pause_coverage(config, items):
    """Tracing at least doubles the time of Python code, so it is paused where it would cost much and show little."""
    if _measures_coverage(config):
        for item in items:
            if _folder(item) in _UNMEASURED or hasattr(item.function, "hypothesis"):
                item.add_marker(pytest.mark.no_cover)


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full garbage collection goes through all the modules and tests.


@pytest.hookimpl(tryfirst=True)
def pytest_terminal_summary(terminalreporter, config):
    if sandbox.problem():
        terminalreporter.section("NO SANDBOX WAS TESTED", "!", red=True)
        terminalreporter.line(f"Their tests are skipped, and all handlers are plain: {sandbox.problem()}")
    if _measures_coverage(config):
        terminalreporter.section("what the coverage below includes")
        terminalreporter.line("Only code that ran in pytest's own processes, and so no subprocess.")
        terminalreporter.line(f"Not {', '.join(_UNMEASURED)}, the property tests or the tests marked no_cover.")


def _measures_coverage(config):
    return config.pluginmanager.hasplugin("_cov")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for fleet, since in item.stash.get(FLEETS, {}).items():
            report.sections.extend(fleet.logs(since).items())
    return report


@pytest.fixture(scope="session", autouse=True)
def open_root(request, tmp_path_factory):
    sandbox.let_in(root := tmp_path_factory.getbasetemp())
    if hasattr(request.config, "workerinput"):
        sandbox.let_in(root.parent)


@pytest.fixture
def fleet(request, tmp_path_factory):
    """Servers, an engine and a model for this test alone, with no relay or handler yet.

    To vary them: `@pytest.mark.fleet(bus=BusOptions(streams=False), redis_config="maxmemory 8mb")`.
    """
    marker = request.node.get_closest_marker("fleet")
    # Not under `tmp_path`, whose long name leaves no room for the agents' Unix sockets.
    with Fleet(tmp_path_factory.mktemp("fleet"), **(marker.kwargs if marker else {})) as fleet:
        request.node.stash.setdefault(FLEETS, {})[fleet] = {}
        yield fleet


@pytest.fixture(scope="module")
def running_fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("shared")) as fleet:
        fleet.add_services(handlers=["a", "b"])
        yield fleet


@pytest.fixture
def shared_fleet(request, running_fleet):
    """One relay and the handlers "a" and "b", started once for a module. Use new session ids, and break nothing."""
    with running_fleet.lent_to(request) as fleet:
        yield fleet


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    with LocalFleet(tmp_path_factory.mktemp("servers"), timeout=scaled(60)) as servers:
        yield servers


@pytest.fixture
def local(tmp_path):
    """Starts servers for this test alone."""
    with LocalFleet(tmp_path / "fleet", timeout=scaled(60)) as local:
        yield local
        local.close(grace=0)  # A Redis would wait for its replicas.


@pytest.fixture(scope="session")
def cluster_url(servers):
    """The primary of a Redis cluster that has one shard with one replica."""
    return RedisCluster(servers).nodes[0].url


@pytest.fixture(scope="session")
def redis_url(request, servers):
    """A Redis that tests share; keep apart with a prefix. With `TEST_REDIS=cluster` it is in cluster mode."""
    if os.environ.get("TEST_REDIS") == "cluster":
        return request.getfixturevalue("cluster_url")
    server = servers.add_redis()
    server.wait_ready()
    return server.url


@pytest.fixture(scope="session")
def nats_url(servers):
    """A NATS with JetStream that tests share; keep apart with a prefix."""
    server = servers.add_nats()
    server.wait_ready()
    return server.url


@pytest.fixture
async def deployment(tmp_path, redis_url, nats_url):
    """A store and a broker, to which a test adds handlers that run in its own event loop."""
    async with Deployment.open(tmp_path, redis_url, nats_url) as deployment:
        yield deployment


@pytest.fixture(autouse=True)
def faults_are_news():
    """A fault is logged once in a while, and an earlier test's must not silence this one's."""
    boundaries._reported.clear()


@pytest.fixture
def model():
    with ScriptedModel() as model:
        yield model
