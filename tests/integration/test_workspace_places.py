"""Deployments that share a data directory, and a session id."""

from types import SimpleNamespace

import pytest

from turnpike_core.config.settings import Settings
from turnpike_functions.hosts.grant import Grant
from turnpike_functions.hosts.local import LocalHost
from turnpike_functions.workspaces import Workspaces
from turnpike_functions.workspaces.marker import NOTHING, Marker


def deployment(data_dir, prefix):
    return Workspaces(Settings(data_dir=data_dir, prefix=prefix), blobs=None)


async def running(data_dir, prefix, unscoped=False):
    job = SimpleNamespace(grant=Grant(), host=LocalHost)
    workspace = await deployment(data_dir, prefix).open("key", f"key/{prefix}", None, None, job, unscoped=unscoped)
    (workspace.path / prefix).touch()
    return workspace.path


def names(directory):
    return [path.name for path in directory.iterdir()]


@pytest.mark.parametrize("unscoped", [False, True])
@pytest.mark.parametrize(("first", "second"), [("turnpike", "staging"), ("staging", "turnpike"), ("one", "two")])
async def test_they_never_meet(tmp_path, first, second, unscoped):
    mine, theirs = [await running(tmp_path, prefix, unscoped) for prefix in (first, second)]
    assert (names(mine), names(theirs)) == ([first], [second])
    assert (mine == tmp_path / "workspaces" / "key") == (unscoped or first == "turnpike")
    await deployment(tmp_path, second).forget("key")
    assert (names(mine), theirs.exists()) == ([first], False)
    assert await deployment(tmp_path, second).size("key") == 0


async def test_a_copy_that_an_older_handler_made_stays_with_its_deployment_at_its_path(tmp_path):
    old = tmp_path / "workspaces" / "key"
    for directory in (old, old.parent / ".turnpike", tmp_path / "sessions" / "staging"):
        directory.mkdir(parents=True)
    (old / "ignored").touch()
    Marker(blob_prefix="key/staging", turn="t", equals=NOTHING).write(old.parent / ".turnpike" / "key.json")
    (tmp_path / "sessions" / "staging" / "key").write_text("staging\nconversation")

    assert await running(tmp_path, "turnpike") != old
    await deployment(tmp_path, "turnpike").forget("key")
    assert await running(tmp_path, "staging", unscoped=True) == old
    assert sorted(names(old)) == ["ignored", "staging"]
