"""One fleet and one browser tab serve all of these tests, and each fails on any error in the browser's console."""

from pathlib import Path

import pytest

from tests.harness import Fleet, scaled
from tests.harness.browser import Watch, chromium
from tests.harness.pooled import *  # noqa: F403 (the fixtures)
from tests.harness.waiting import TIMEOUT
from turnpike_web.link import link

DESKTOP = {"width": 1200, "height": 800}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.tools)
            item.add_marker(pytest.mark.xdist_group("web"))


@pytest.fixture(scope="package")
def running_pooled(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("web")) as fleet:
        (repos := fleet.directory / "repos").mkdir()
        fleet.settings |= {"repo_paths": [str(repos)], "sandbox_mounts": [str(repos)]}
        fleet.add_relay(wait=False)
        fleet.add_handler("a", wait=False)
        fleet.web = fleet.add_web(wait=False)
        fleet.wait_ready()
        yield fleet


@pytest.fixture
def pooled(request, running_pooled):
    with running_pooled.lent_to(request) as fleet:
        yield fleet


@pytest.fixture(scope="package")
def tab(running_pooled):
    with chromium() as browser:
        context = browser.new_context(base_url=running_pooled.web.page_url, reduced_motion="reduce")
        context.set_default_timeout(scaled(TIMEOUT) * 1000)
        page = context.new_page()
        page.watch = Watch(page, running_pooled.web.page_url)
        yield page


@pytest.fixture
def page(pooled, tab):
    """A tab that is signed in. `page.watch.expect` lets a request fail."""
    tab.set_viewport_size(DESKTOP)
    if not tab.context.cookies():
        tab.goto(link("127.0.0.1", pooled.web.page_port, pooled.web.token))
    yield tab
    tab.goto("/static/icon.svg")  # It asks for nothing more, and keeps the process that renders this origin.
    tab.unroute_all()
    tab.context.set_offline(False)
    tab.watch.check()
