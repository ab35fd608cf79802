"""What real sandboxes leave in a workspace, and the canary files that the handler must not touch for them."""

import hashlib
import os
import struct
import subprocess
from dataclasses import replace
from unittest.mock import patch

import nats
import pytest

from tests.harness import own_process
from tests.harness.git_server import CREDENTIALS_ENV, GIT_ENV, PASSWORD, GitServer, git, git_server
from tests.harness.sandbox import BWRAP
from tests.harness.workspaces import Session
from turnpike_core.blobs import open_blobs
from turnpike_core.config.config_file import Configuration
from turnpike_core.config.settings import Settings
from turnpike_core.contract.files import SentFile
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.errors import FilesRefused, WorkspaceFailed
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots import repositories
from turnpike_functions.disk import disk_usage
from turnpike_functions.hosts import choice
from turnpike_functions.hosts.base import Command, Job
from turnpike_functions.hosts.grant import Grant
from turnpike_functions.hosts.local import LocalHost
from turnpike_functions.workspaces import Workspaces, sandboxed_repo
from turnpike_functions.workspaces.incoming import Incoming

pytestmark = pytest.mark.tools

CANARY = "the canary's words"


class Sandboxed(Session):
    """Each of its machines is a key on one handler, whose `data_dir` is reached through a link."""

    def __init__(self, root, blobs, host):
        super().__init__(root, blobs, host)
        self.settings, self.grant, self.workspace = host.settings, None, None

    async def open(self, key, *, plain=False, **source):
        settings = self.settings.model_copy(update={"isolation": "none"}) if plain else self.settings
        host = LocalHost(self.host.guard, self.host.scratch) if plain else self.host
        self.grant = Grant(home=None if plain else settings.homes_dir / key)
        asked = WorkspaceSource(**source) if source else None
        async with Job(host, self.grant) as job:
            self.workspace = await Workspaces(settings, self.blobs).open(key, "life", asked, self.stored, job)
        return self.workspace

    async def sh(self, script):
        async with Job(self.host, replace(self.grant)) as job:
            command = Command(("/bin/sh", "-ec", script), self.grant.workspace, merge_stderr=True)
            status, output = await job.run(command, 60)
        assert status == 0, output
        return output.decode()

    async def turn(self, key, script="", **source):
        workspace = await self.open(key, **source)
        output = await self.sh(script) if script else ""
        await self.save(workspace)
        workspace.release(True)
        return output

    def all_that_is_stored(self):
        repo = self.workspace.staging.parent
        command = ["git", "--git-dir", repo, "cat-file", "--batch-all-objects", "--batch"]
        return subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace")


def sandboxed(scenario):
    def test(nats_url):
        async def run(directory):
            os.environ.update(GIT_ENV | CREDENTIALS_ENV | {"PATH": os.defpath})
            for name in ("disk", "shared"):
                (directory / name).mkdir()
            (directory / "link").symlink_to("disk")
            settings = Settings(
                isolation="sandbox",
                bwrap_executable=str(BWRAP),
                data_dir=directory / "link" / "data",
                repo_paths=["/"],
                repo_transports=["http"],
                sandbox_mounts=[f"{directory / 'shared'}:rw"],
            )
            choice.prepare_process(settings)
            async with choice.open_host(Configuration(settings)) as host, await nats.connect(nats_url) as client:
                assert await host.problem() is None
                blobs = open_blobs(Settings(prefix=f"t{os.urandom(6).hex()}"), client)
                await scenario(Sandboxed(directory, blobs, host))

        own_process.run(run)

    return test


def private_repository(session):
    """Another session's workspace, or any repository of the handler's."""
    server = GitServer(session.settings.workspaces_dir, "")
    server.create("other", {"secret": CANARY})
    git(server.root / "other", "config", "canary.words", CANARY)
    return server.root / "other"


def index_of(*names):
    data = b"DIRC" + struct.pack(">II", 2, len(names))
    for name in sorted(map(os.fsencode, names)):
        entry = struct.pack(">24xI12x20sH", 0o100644, b"\1" * 20, len(name)) + name
        data += entry + bytes(8 - len(entry) % 8)
    return data + hashlib.sha1(data).digest()


def shared_files(root):
    return [path for path in root.rglob("*") if not path.is_dir() and path.lstat().st_nlink > 1]


@sandboxed
async def test_no_name_in_a_repository_makes_the_handler_read_or_run_anything(session):
    other, ran = private_repository(session), session.root / "ran"
    (other / "pointer").symlink_to(f"/{CANARY}")
    workspace = await session.open("a")
    await session.sh(f"""
        git init -q; git init -q inner; mkdir -p elsewhere linked .git/worktrees/w ./{other}/.git
        touch ./{other}/.git/config; echo kept > elsewhere/file; echo '* filter=f diff=f' > .gitattributes
        for key in core.fsmonitor filter.f.clean filter.f.smudge diff.f.textconv; do
            git config $key 'touch {ran}'; git -C inner config $key 'touch {ran}'
        done
        echo 'gitdir: {other}/.git' > elsewhere/.git; ln -s {other}/.git linked/.git; ln -s {other}/secret link
        echo {other}/.git/objects > .git/objects/info/alternates; echo {other}/.git > inner/.git/commondir
        echo {other}/pointer/.git > .git/worktrees/w/gitdir
        yes '' | head -c 900000 >> .git/config
    """)
    (workspace.path / ".git" / "index").write_bytes(index_of("../other/.git/config", f"{other}/.git/config"))
    await session.save(workspace)
    assert CANARY not in session.all_that_is_stored()
    assert f'"{other}/pointer" (a worktree outside' in workspace.warnings[0].message
    assert await session.turn("b", "cat elsewhere/file; readlink link") == f"kept\n{other}/secret\n"
    assert not ran.exists()


@sandboxed
async def test_a_pipe_or_a_huge_file_that_git_opens_costs_one_save(session):
    await session.turn("a", "echo 1 > f")
    for junk, words in (
        ("mkfifo .gitignore", "delete any pipe"),
        ("mkdir -p sub/.git; mkfifo sub/.git/HEAD", "delete any pipe"),
        ("truncate -s 1500M .gitignore", "over limit"),
    ):
        with patch.object(sandboxed_repo, "_LOOK_SECONDS", 0.25):  # The restore meets the last round's pipe.
            workspace = await session.open("a")
        await session.sh(junk)
        patience = patch.object(sandboxed_repo, "_LOOK_SECONDS", 0.02 if "pipe" in words else 60)
        with patience, pytest.raises(WorkspaceFailed, match=words):
            await workspace._snapshotter.capture(None)
    assert await session.turn("a", "ls -A; git init -q; mkfifo .git/index .git/commondir; chmod 0 .") == "f\n"
    assert await session.turn("a", "cat f") == "1\n"

    measured = (file := workspace.path / "f").stat()
    for change, failure in ((lambda: os.truncate(file, 1 << 40), EOFError), (lambda: os.mkfifo(file), OSError)):
        change()
        with pytest.raises(failure):
            repositories.store_file(workspace._repo, "f", measured, None, scrub=True)
        file.unlink()


@sandboxed
async def test_a_clone_shares_no_file_and_holds_nothing_of_the_handlers(session):
    (template := session.root / "template").mkdir()
    (template / "note").write_text(PASSWORD)
    with git_server(session.root / "origin") as origin:
        await session.turn("a", repo=origin.create("plain", {"f": "1"}), plain=True)
        # The handler's mounts keep git from linking the pack to the cache's, which it does without them.
        (pack,) = session.workspace.path.glob(".git/objects/pack/*.pack")
        (cached := session.workspace.path.with_name("cached")).hardlink_to(pack)
        assert await session.turn("a", f"git fsck; git status -s; cat f; chmod 600 {pack}; : > {pack}") == "1"
        assert cached.read_bytes().startswith(b"PACK")

        files = {".gitattributes": "a.bin filter=lfs\nb filter=crash", "a.bin": origin.lfs_pointer("large"), "b": "1"}
        crash = {"GIT_CONFIG_KEY_1": "filter.crash.smudge", "GIT_CONFIG_VALUE_1": "git lfs logs boomtown >&2; cat"}
        os.environ.update(crash, GIT_CONFIG_COUNT="2")
        session.stored, os.environ["GIT_TEMPLATE_DIR"] = None, str(template)
        path = (await session.open("b", repo=origin.create("large", files))).path
    assert (path / "a.bin").read_text() == "large"
    assert not shared_files(path)
    assert not [file for file in path.rglob("*") if file.is_file() and PASSWORD.encode() in file.read_bytes()]


@sandboxed
async def test_a_local_repository_gives_only_what_a_sandbox_could_read(session):
    other, shared = private_repository(session), GitServer(session.root / "shared", "")
    shared.create("app", {"f": "1"})
    git(shared.root / "app", "clone", "-q", str(other), "../../private")
    git(shared.root / "app", "bundle", "create", "-q", "../../private.bundle", "--all")
    shared.link("app", {"stolen": (str(other), other)})
    (shared.root / "pointer").mkdir()
    (shared.root / "pointer" / ".git").write_text(f"gitdir: {other}/.git\n")
    for repo in (other, f"file://{other}", session.root / "private.bundle", shared.root / "pointer"):
        with pytest.raises(WorkspaceFailed, match="lies in sandbox_mounts"):
            await session.open("a", repo=str(repo))
    assert (
        await session.turn("a", "git fetch -q --no-recurse-submodules; cat f; ls stolen", repo=f"{shared.root}/app")
        == "1"
    )
    assert [warning.code for warning in session.workspace.warnings] == ["submodule_not_fetched"]


@sandboxed
async def test_links_and_worktrees_work_as_they_do_without_a_sandbox(session):
    other = private_repository(session)
    script = f"""
        git init -q; git commit -q --allow-empty -m one; echo tree > .gitignore; git worktree add -q tree
        mkdir real; ln -s real near; ln -s $PWD/real far; ln -s {other} out; ln -s loop loop; echo 1 > tree/f
    """
    await session.turn("a", script)
    workspace = await session.open("a")
    found = [workspace.directory(name) for name in ("near", "far", "out", "loop")]
    assert found == [workspace.path / "real", workspace.path / "real", None, None]
    incoming = Incoming(workspace.path, "", workspace.staging, is_sandboxed=True)
    for path, words in (("out/secret", "out of the workspace"), ("loop/x", "loop")):
        with pytest.raises(FilesRefused, match=words):
            incoming.write([SentFile(path=path, text="x")], is_gated=True)
    incoming.write([SentFile(path=path, text="sent ") for path in ("near/one", "far/two")], is_gated=True)
    await session.save(workspace)
    assert await session.turn("b", "cat near/one near/two; git -C tree status -s") == "sent sent ?? f\n"
    assert (other / "secret").read_text() == CANARY


@sandboxed
async def test_work_that_is_set_aside_can_be_read_and_a_new_home_is_set_up(session):
    await session.turn("a", setup="echo run >> runs")
    workspace = await session.open("a")
    home = session.grant.home
    remove(home)
    workspace = await session.open("a")
    assert await session.sh("cat runs; echo unsaved > f") == "run\nrun\n"
    moved = workspace.set_aside_if_over(0)
    await session.open("a")
    assert await session.sh(f"cat {moved}/f; ! touch {moved}/f 2>/dev/null") == "unsaved\n"

    await session.sh(f"mkdir {home}/hidden; head -c 1000000 /dev/urandom > {home}/hidden/f; chmod 0 {home}/hidden")
    assert disk_usage(home) > 1_000_000
