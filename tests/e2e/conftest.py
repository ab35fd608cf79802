"""Directories that a test may hand to an agent, whichever host that runs under."""

import pytest

from tests.harness import sandbox

_EITHER_HOST = {"pooled", "deployed", "site", "shared_fleet"}


@pytest.fixture
def tmp_path(request, tmp_path):
    """On a shared fleet it is mounted in every sandbox, so that it can be a turn's `cwd`."""
    is_shared = sandbox.ISOLATION == "sandbox" or not _EITHER_HOST.isdisjoint(request.fixturenames)
    return sandbox.shared_directory() if is_shared else tmp_path
