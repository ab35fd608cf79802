"""A clone brings its submodules and LFS files, from wherever `workspace.repo` itself could come, or says why not."""

import asyncio
import secrets
import shutil

import pytest

from tests.harness import scaled, workspaces
from tests.harness.git_server import SSH_ENV, bad_link, git, git_server
from tests.harness.workspaces import sh
from turnpike_core.snapshots import diff
from turnpike_functions.workspaces import clones

session, origin = workspaces.session, workspaces.origin

ATTRIBUTES = {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n"}


async def changed(session):
    return [file.path for file in (await diff(session.stored, session.blobs, max_bytes=100_000)).files]


def warned(workspace, code):
    assert {warning.code for warning in workspace.warnings} == {code}
    return [warning.message for warning in workspace.warnings]


async def test_nested_submodules_are_filled_travel_and_are_no_part_of_the_diff(session, origin):
    origin.create("group/inner", {"code": "inner\n"})
    origin.create("group/library", {"code": "pinned\n"})
    origin.link("group/library", {"in ner*": ("../inner", "group/inner")})
    repo = origin.create("app", {"f": "1"})
    origin.link("app", {"vendor/lib": ("../group/library", "group/library")})
    origin.commit("group/library", {"code": "newer\n"})

    workspace = await session.open("a", repo=repo)
    assert workspace.warnings == []
    await session.save(workspace)
    workspace.release(True)
    assert await changed(session) == []
    shutil.rmtree(session.root / "a")

    look = "git status -s; cat vendor/lib/code vendor/lib/in*/code; git submodule status --recursive | cut -c1"
    assert await session.turn("b", look) == "pinned\ninner\n \n \n"
    work = "cd vendor/lib/in*; test -f .git; echo more >> code; git commit -qam More; git push -q origin HEAD:main"
    await session.turn("b", work)
    assert await changed(session) == ["vendor/lib/in ner*/code"]
    assert git(origin.root / "group/inner", "log", "-1", "--format=%s") == "More"


async def test_a_submodule_reaches_no_path_or_transport_that_the_operator_has_not_allowed(session, origin):
    library = origin.create("library", {"code": "1"})
    origin.create("allowed/library", {"code": "1"})
    origin.create("outer", {"f": "1"})
    origin.link("outer", {"nested": (str(origin.root / "library"), "library")})
    session.settings["repo_paths"] = (str(origin.root / "allowed"),)
    with bad_link() as canary:
        refused = {
            "path": str(origin.root / "library"),
            "file": f"file://{origin.root}/allowed/../library",
            "transport": f"git://127.0.0.1:{canary.port}/library",
            "helper": f"ext::touch {session.root}/ran",
            "password": library.replace("//", "//dev:dummy-git-password@"),
        }
        repo = origin.create("app", {"f": "1"})
        origin.link("app", {path: (url, "library") for path, url in refused.items()})
        origin.link(
            "app", {"ok": (f"{origin.root}/allowed/library", "allowed/library"), "outer": ("../outer", "outer")}
        )
        workspace = await session.open("a", repo=repo)
    assert sh(workspace.path, "find . -name code; git status -s") == "./ok/code\n"
    messages = warned(workspace, "submodule_not_fetched")
    assert sorted(message.split('"')[1] for message in messages) == sorted([*refused, "outer/nested"])
    assert all("rules for workspace.repo" in message and "dummy" not in message for message in messages)
    assert (canary.connections, (session.root / "ran").exists()) == (0, False)


async def test_a_submodule_that_cannot_be_had_is_a_warning_and_the_rest_are_filled(session, origin):
    session.settings |= {"idle_seconds": scaled(2), "max_workspace_bytes": 500_000}
    origin.create("library", {"code": "1"})
    origin.create("large", {"code": secrets.token_hex(300_000)})
    repo = origin.create("app", {"f": "1"})
    with bad_link() as silent:
        links = {name: (f"http://127.0.0.1:{silent.port}/{name}", "library") for name in ("quiet", "quiet2")}
        links |= dict.fromkeys(("off", "unlisted", "works"), ("../library", "library"))
        links |= {"gone": ("../gone", "library"), "large": ("../large", "large"), "lost": ("../library", "large")}
        origin.link("app", links)
        modules = "git config -f .gitmodules"
        sh(origin.root / "app", f"{modules} submodule.off.update none; {modules} --remove-section submodule.unlisted")
        origin.commit("app", {})
        workspace = await session.open("a", repo=repo)
    why = {message.split('"')[1]: message for message in warned(workspace, "submodule_not_fetched")}
    assert why.keys() == {"gone", "large", "lost", "quiet", "quiet2", "unlisted"}
    assert "idle_seconds" in why["quiet"]
    assert "MAX_WORKSPACE_BYTES" in why["large"]
    assert silent.connections == 1
    assert sh(workspace.path, "find . -name code; git status -s") == "./works/code\n"
    assert await session.save(workspace)


async def test_only_so_many_submodules_are_filled(session, origin, monkeypatch):
    monkeypatch.setattr(clones, "_MAX_SUBMODULES", 1)
    origin.create("library", {"code": "1"})
    repo = origin.create("app", {"f": "1"})
    origin.link("app", dict.fromkeys("xy", ("../library", "library")))
    assert "only the first 1" in warned(await session.open("a", repo=repo), "submodule_not_fetched")[0]


async def test_lfs_files_are_fetched_also_in_submodules_travel_and_are_no_part_of_the_diff(session, origin):
    origin.create("library", ATTRIBUTES | {"b.bin": origin.lfs_pointer("inner\n")})
    settings = {".lfsconfig": f"[lfs]\nurl = {origin.address}/elsewhere\n"}
    repo = origin.create("app", ATTRIBUTES | settings | {"a.bin": origin.lfs_pointer("outer\n")})
    origin.link("app", {"lib": ("../library", "library")})
    workspace = await session.open("a", repo=repo)
    assert workspace.warnings == []
    await session.save(workspace)
    workspace.release(True)
    shutil.rmtree(origin.root)
    look = "git status -s; rm a.bin; git checkout -q a.bin; cat a.bin lib/b.bin; test -x .git/hooks/pre-push"
    assert await session.turn("b", look) == "outer\ninner\n"
    assert await changed(session) == []


async def test_lfs_files_that_the_server_lacks_are_a_warning(session, origin):
    files = {"a.bin": origin.lfs_pointer("lost")}
    shutil.rmtree(origin.root / "lfs")
    workspace = await session.open("a", repo=origin.create("app", ATTRIBUTES | files))
    assert '"a.bin"' in warned(workspace, "lfs_not_fetched")[0]


@pytest.mark.parametrize("cause", ["not installed", "too large", "set to skip", "idle_seconds"])
async def test_lfs_files_that_cannot_be_fetched_stay_pointers_with_a_warning(session, origin, monkeypatch, cause):
    files = {"a.bin": (pointer := origin.lfs_pointer("x" * 300_000))}
    with bad_link() as silent:
        if cause == "not installed":
            (session.root / "bin").mkdir()
            (session.root / "bin" / "git").symlink_to(shutil.which("git"))
            monkeypatch.setenv("PATH", str(session.root / "bin"))
        elif cause == "too large":
            session.settings["max_workspace_bytes"] = 500_000
        elif cause == "set to skip":
            monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
        else:
            session.settings["idle_seconds"] = scaled(2)
            files[".lfsconfig"] = f"[lfs]\nurl = http://127.0.0.1:{silent.port}/lfs\n"
        workspace = await session.open("a", repo=origin.create("app", ATTRIBUTES | files))
    assert cause in warned(workspace, "lfs_not_fetched")[0]
    assert (workspace.path / "a.bin").read_text() == pointer


@pytest.mark.parametrize("url", ["http://127.0.0.1:{port}/lfs", "ssh://127.0.0.1:{port}/lfs", "file://{root}/app"])
async def test_lfsconfig_reaches_no_path_or_transport_that_the_operator_has_not_allowed(
    session, tmp_path, monkeypatch, url
):
    session.settings["repo_transports"] = ("git", "https")
    (config := tmp_path / "gitconfig").write_text('[filter "lfs"]\nprocess = git-lfs filter-process\n')
    for name, value in (SSH_ENV | {"GIT_CONFIG_GLOBAL": str(config)}).items():  # as Debian's git-lfs sets it up
        monkeypatch.setenv(name, value)
    with git_server(tmp_path / "origin", "git") as origin, bad_link() as canary:
        settings = {".lfsconfig": f"[lfs]\nurl = {url.format(port=canary.port, root=origin.root)}\n"}
        repo = origin.create("app", ATTRIBUTES | settings | {"a.bin": origin.lfs_pointer("1")})
        async with asyncio.timeout(scaled(30)):
            workspace = await session.open("a", repo=repo)
    assert "rules for workspace.repo" in warned(workspace, "lfs_not_fetched")[0]
    assert canary.connections == 0
