"""A clone waits for a slow server, and for no silent one. Junk in the clone cache costs only itself."""

import asyncio
import fcntl
import os
import secrets
import shutil
import time

import psutil
import pytest

from tests.harness import scaled, workspaces
from tests.harness.faults import are_paused
from tests.harness.git_server import SSH_ENV, bad_link, git_server
from tests.harness.waiting import until
from turnpike_core.config.settings import Settings
from turnpike_core.errors import WorkspaceFailed
from turnpike_functions.workspaces import clone_cache
from turnpike_functions.workspaces.clones import Clones

session, origin = workspaces.session, workspaces.origin

IDLE = scaled(1)


@pytest.fixture
def clones(session, request):
    idle = IDLE * 10 if "origin" in request.fixturenames else IDLE  # a healthy server gets time on a busy machine
    return Clones(Settings(data_dir=session.root, repo_transports=("http", "git", "ssh"), idle_seconds=idle))


@pytest.fixture
def clone(session, clones, monkeypatch):
    monkeypatch.setenv(*next(iter(SSH_ENV.items())))

    async def clone(repo, tree=None):
        (directory := session.root / secrets.token_hex(4)).mkdir()
        await clones.check_out(repo, None, directory, tree or session.host.guard.new_tree())
        return directory

    return clone


def talking_to(link):
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if f"127.0.0.1:{link.port}/" in " ".join(process.info["cmdline"] or ())]


async def all_fail_in_time(clone, repo):
    started = time.monotonic()
    failures = await asyncio.gather(*(clone(repo) for _ in range(4)), return_exceptions=True)
    assert [type(failure) for failure in failures] == [WorkspaceFailed] * 4
    assert all("idle_seconds" in str(failure) for failure in failures), failures
    assert IDLE * 0.9 < time.monotonic() - started < IDLE * 3.5  # one after another, they would take four times it


@pytest.mark.parametrize("transport", ["ssh", "http", "git"])
async def test_a_server_that_says_nothing_fails_every_clone_that_waits_for_it(session, clone, transport):
    with bad_link() as link:
        await all_fail_in_time(clone, f"{transport}://127.0.0.1:{link.port}/app")
        await until(lambda: not talking_to(link))
    assert len(list((session.root / "clones").iterdir())) == 2  # one copy, and its lock


@pytest.mark.parametrize("transport", ["http", "git"])
async def test_a_server_that_falls_silent_halfway_does_too_and_spoils_no_later_clone(tmp_path, clone, transport):
    with git_server(tmp_path / "origin", transport) as server, bad_link(server, silent_after=100_000) as link:
        server.create("app", {"f": secrets.token_hex(200_000)})
        await all_fail_in_time(clone, repo := f"{transport}://127.0.0.1:{link.port}/app")
        link.silent_after = float("inf")
        assert (await clone(repo) / "f").stat().st_size == 400_000


@pytest.mark.parametrize("transport", ["http", "git"])
async def test_a_slow_clone_is_not_cut_and_nor_is_one_that_waits_for_it(tmp_path, clone, transport):
    with git_server(tmp_path / "origin", transport) as server, bad_link(server, chunk=500, pause=IDLE / 50) as link:
        server.create("app", {"f": secrets.token_hex(40_000)})  # too little for git to print any progress
        started, repo = time.monotonic(), f"{transport}://127.0.0.1:{link.port}/app"
        for directory in await asyncio.gather(clone(repo), clone(repo)):
            assert (directory / "f").stat().st_size == 80_000
        assert time.monotonic() - started > IDLE * 1.5


async def test_a_frozen_handler_that_holds_the_lock_keeps_no_other_from_cloning(session, origin, clone):
    await clone(repo := origin.create("app", {"f": "1"}))
    with next((session.root / "clones").glob("*.lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert (await clone(repo) / "f").read_text() == "1"


async def test_git_is_paused_while_its_lease_is_overdue_and_the_pause_is_not_silence(session, clone):
    tree = session.host.guard.new_tree()
    with bad_link() as link:
        cloning = asyncio.create_task(clone(f"git://127.0.0.1:{link.port}/app", tree))
        await until(lambda: link.connections)
        tree.allow_until(time.monotonic())
        await until(lambda: are_paused(talking_to(link)))
        assert not (await asyncio.wait([cloning], timeout=IDLE * 1.2))[0]
        cloning.cancel()
        await asyncio.wait([cloning])
        assert not talking_to(link)


async def test_a_setup_that_never_ends_can_be_cancelled_and_its_output_fills_no_disk(session, tmp_path):
    command = "head -c 50000000 /dev/zero; test -p /dev/stdout && echo $$ > pid.new; mv pid.new pid; exec sleep 600"
    running = asyncio.create_task(session.open("a", setup=f"cd {tmp_path}; {command}"))
    await until((tmp_path / "pid").exists)
    running.cancel()
    await asyncio.wait([running])
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def replace(path, make):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    make(path)


JUNK = {
    "the copy is a file": lambda copy: replace(copy, lambda path: path.write_text("junk")),
    "the lock is a pipe": lambda copy: replace(copy.with_suffix(".lock"), os.mkfifo),
    "a directory has a lock's name": lambda copy: (copy / "refs" / "x.lock" / "y").mkdir(parents=True),
    "HEAD is junk": lambda copy: (copy / "HEAD").write_bytes(b"\xff"),
    "the configuration is junk": lambda copy: (copy / "config").write_text("[[["),
    "the packs are cut short": lambda copy: [replace(pack, lambda path: path.touch()) for pack in copy.rglob("*.pack")],
}


@pytest.mark.parametrize("junk", JUNK)
async def test_junk_in_the_clone_cache_fails_no_clone(session, origin, clones, clone, junk):
    await clone(repo := origin.create("app", {"f": "1"}))
    JUNK[junk](next((session.root / "clones").glob("*.git")))
    assert (await clone(repo) / "f").read_text() == "1"
    JUNK[junk](next((session.root / "clones").glob("*.git")))
    assert clones.trim(-1) == 0
    assert not list((session.root / "clones").glob("*.git"))


async def test_a_clone_that_cannot_be_deleted_keeps_no_other_in_the_cache(session, clones, monkeypatch, caplog):
    for age, name in enumerate(("stuck", "other")):
        (copy := session.root / "clones" / f"{name}.git").mkdir(parents=True)
        (copy / "file").write_text("1")
        os.utime(copy, (age, age))
    remove = clone_cache.remove
    monkeypatch.setattr(clone_cache, "remove", lambda path: path.rmdir() if path.stem == "stuck" else remove(path))
    clones.trim(0)
    clones.trim(0)
    assert [path.name for path in (session.root / "clones").glob("*.git")] == ["stuck.git"]
    assert len(caplog.records) == 1
