"""Machines that hold one session's workspace, with this module standing in for the turn loop."""

import asyncio
import os
import stat
import subprocess
import uuid

import nats
import pytest

from tests.harness.git_server import CREDENTIALS_ENV, GIT_ENV, git_server
from turnpike_core.blobs import open_blobs
from turnpike_core.config.settings import Settings
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.snapshots import Snapshot
from turnpike_functions.hosts.base import Job
from turnpike_functions.hosts.local import LocalHost
from turnpike_functions.workspaces import Workspaces


def sh(directory, script):
    done = subprocess.run(["sh", "-ec", script], cwd=directory, env=GIT_ENV | CREDENTIALS_ENV, capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)


def contents(root):
    """Every path outside `.git`, with its mode and its bytes or target."""
    found = {}
    for path in root.rglob("*"):
        if ".git" not in (name := path.relative_to(root)).parts:
            mode = path.lstat().st_mode
            data = path.read_bytes() if stat.S_ISREG(mode) else path.readlink() if stat.S_ISLNK(mode) else None
            found[str(name)] = (mode, data)
    return found


class Session:
    def __init__(self, root, blobs, host):
        self.root, self.blobs, self.host = root, blobs, host
        self.incarnation, self.stored, self.settings = "life", None, {"repo_transports": ("http",)}
        self.machines = {}

    def path(self, machine):
        return self.root / machine / "workspaces" / "key"

    async def open(self, machine, **source):
        if machine not in self.machines:
            self.machines[machine] = Workspaces(Settings(data_dir=self.root / machine, **self.settings), self.blobs)
        asked = WorkspaceSource(**source) if source else None
        async with Job(self.host) as job:
            return await self.machines[machine].open("key", self.incarnation, asked, self.stored, job)

    async def save(self, workspace):
        if snapshot := await workspace.snapshot():
            self.stored = Snapshot.model_validate_json(snapshot.model_dump_json())
            await workspace.stored(snapshot)
        return snapshot

    async def turn(self, machine, script="", **source):
        workspace = await self.open(machine, **source)
        output = await asyncio.to_thread(sh, workspace.path, script)
        await self.save(workspace)
        workspace.release(True)
        return output


@pytest.fixture
async def session(tmp_path, nats_url, monkeypatch):
    for name, value in (GIT_ENV | CREDENTIALS_ENV | {"HOME": str(tmp_path), "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    for name in ("GIT_ASKPASS", "SSH_ASKPASS"):
        monkeypatch.delenv(name, raising=False)
    client = await nats.connect(nats_url)
    async with LocalHost.open() as host:
        yield Session(tmp_path, open_blobs(Settings(prefix=f"t{uuid.uuid4().hex[:12]}"), client), host)
    await client.close()


@pytest.fixture
def origin(tmp_path):
    with git_server(tmp_path / "origin") as server:
        yield server
