"""No slow disk holds up the loop that renews leases, and no silent store or mount holds up a turn for ever."""

import asyncio
import io
import os
import socket
import threading
import traceback
from types import SimpleNamespace

import nats
import pytest

from tests.harness import workspaces
from tests.harness.s3 import apart_from_aws
from tests.harness.workspaces import sh
from turnpike_core.blobs import object_store, open_blobs, s3
from turnpike_core.config.settings import Settings
from turnpike_core.errors import BlobsUnavailable, CwdNotFound
from turnpike_core.snapshots import diff, export
from turnpike_functions.turn import directory

session, origin = workspaces.session, workspaces.origin

CALLS = {
    "put": lambda blobs, file: blobs.put("s/a", file),
    "get": lambda blobs, file: blobs.get("s/a", file.with_name("out")),
    "exists": lambda blobs, file: blobs.exists("s/a"),
    "delete": lambda blobs, file: blobs.delete("s/a"),
    "delete_prefix": lambda blobs, file: blobs.delete_prefix("s"),
}


async def assert_every_call_gives_up(blobs, tmp_path):
    (file := tmp_path / "file").write_bytes(b"x")
    errors = await asyncio.gather(*(call(blobs, file) for call in CALLS.values()), return_exceptions=True)
    assert dict(zip(CALLS, map(type, errors), strict=True)) == dict.fromkeys(CALLS, BlobsUnavailable)


async def assert_the_probe_gives_up(blobs):
    assert [problem.stops_turns for problem in await blobs.probe()] == [True]


async def test_nats_that_takes_requests_and_never_answers(nats_url, tmp_path, monkeypatch):
    monkeypatch.setattr(object_store, "_TIMEOUT", 0.1)
    async with await nats.connect(nats_url) as client:
        await client.subscribe("$O.silent-blobs.>")
        await assert_every_call_gives_up(blobs := open_blobs(Settings(prefix="silent"), client), tmp_path)
        await assert_the_probe_gives_up(blobs)


async def test_nats_whose_socket_takes_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setattr(object_store, "_TIMEOUT", 0.05)
    client = SimpleNamespace(max_payload=1 << 20, request=lambda *_, **__: asyncio.Event().wait())
    await assert_every_call_gives_up(open_blobs(Settings(), client), tmp_path)


async def test_s3_that_takes_connections_and_never_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "_READ_SECONDS", 0.1)
    monkeypatch.setattr(s3, "_ATTEMPTS", 1)
    with apart_from_aws(), socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        settings = Settings(blob_url="s3://bucket", s3_endpoint=endpoint, s3_access_key="dummy", s3_secret_key="dummy")
        await assert_every_call_gives_up(blobs := open_blobs(settings, None), tmp_path)
        await assert_the_probe_gives_up(blobs)


async def test_a_cwd_on_a_mount_that_never_answers_fails_by_name(session, monkeypatch):
    mended = threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(directory, "_MOUNT_SECONDS", 0.05)
        patch.setattr(os.path, "isdir", lambda _: mended.wait())
        with pytest.raises(CwdNotFound, match="did not answer"):
            await directory._existing("/mount", SimpleNamespace(settings=Settings(), host=session.host))
    mended.set()


async def test_no_step_of_a_workspaces_life_uses_the_disk_on_the_loop(session, origin, monkeypatch):
    repo, on_loop, loop_thread = origin.create("app", {"f": "1"}), set(), threading.current_thread()

    def watched(function):
        def call(*args, **kwargs):
            if threading.current_thread() is loop_thread:
                frames = [(frame.f_globals["__name__"], line) for frame, line in traceback.walk_stack(None)]
                ours = [frame for frame in frames if frame[0].startswith("turnpike_")]
                # An import reads the disk, and so does the tracer of coverage when it first meets a module.
                if ours and not any(module.startswith(("importlib", "coverage.")) for module, _ in frames):
                    on_loop.add(ours[0])
            return function(*args, **kwargs)

        return call

    await session.open("b")  # making a machine reads its settings
    await session.open("a")
    with monkeypatch.context() as patch:
        for name in ("stat", "lstat", "open", "listdir", "scandir", "unlink", "mkdir", "rename", "readlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr(io, "open", watched(io.open))
        for machine in "aba":
            workspace = await session.open(machine, repo=repo, setup="true")
            sh(workspace.path, "mktemp -p .; mkdir -p .Git; touch .Git/x; git worktree add -q $(mktemp -up . wXXXX)")
            await workspace.check_blobs()
            await session.save(workspace)
        await diff(session.stored, session.blobs, max_bytes=1000)
        await export(session.stored, session.blobs, session.root / "out")
        for step in ("size", "holds_unsaved", "forget"):
            await getattr(session.machines["a"], step)("key")
    # The guard reads /proc and the host opens pipes, neither of which is a disk.
    assert not {frame for frame in on_loop if ".guard." not in frame[0] and ".hosts.local" not in frame[0]}
