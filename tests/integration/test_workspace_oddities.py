"""Whatever an agent makes either travels or is named in a warning."""

import os
import random
import shutil

import pytest

from tests.harness import workspaces
from tests.harness.workspaces import contents, sh
from tests.unit.test_trees import dig
from turnpike_core.errors import WorkspaceFailed
from turnpike_core.runtime.trees import remove
from turnpike_core.snapshots import diff, export, repo
from turnpike_functions.workspaces import scanner

session = workspaces.session

REPOSITORY = "git init -q; printf '.claude/worktrees/\\nbuilt\\n' > .gitignore; echo 1 > f; git add .; git commit -qm 1"
WORKTREE = ".claude/worktrees/fix"


async def warnings_of(session, machine, script=""):
    workspace = await session.open(machine)
    sh(workspace.path, script)
    await session.save(workspace)
    workspace.release(True)
    return {warning.code: warning.message for warning in workspace.warnings}


@pytest.fixture
def deep_session(session):
    yield session
    for child in session.root.iterdir():  # pytest's own clean-up recurses
        remove(child)


async def test_a_tree_1100_deep_is_saved_restored_compared_exported_and_deleted(deep_session):
    session, deep = deep_session, "d/" * 1100
    assert not await warnings_of(session, "a", f"mkdir -p {deep} e/{deep}; echo 1 > {deep}f")
    assert await session.turn("b", f"test -d e/{deep}; cat {deep}f") == "1\n"
    assert [file.path for file in (await diff(session.stored, session.blobs, max_bytes=10**6)).files] == [deep + "f"]
    await export(session.stored, session.blobs, session.root / "out")
    assert sh(session.root / "out", f"cat {deep}f") == "1\n"
    await session.turn("b", "rm -r d e; touch f")
    assert await session.turn("a", "ls") == "f\n"


async def test_a_tree_deeper_than_path_max_is_a_warning_and_the_rest_travels(deep_session):
    session = deep_session
    await session.turn("a", "git init -q; touch f")
    for parent in ("", ".git"):
        dig(session.path("a") / parent, 25, "d" * 200)
    message = (await warnings_of(session, "a", "touch g"))["files_left_behind"]
    assert message.count("its path is too long") == 2
    assert await session.turn("b", f"ls; echo file > {'d' * 200}") == "f\ng\n"
    assert await session.turn("a", "cat ddd*") == "file\n"
    dig(session.path("a"), 1100)
    await session.machines["a"].forget("key")
    assert not session.path("a").exists()


async def test_names_that_git_refuses_travel_change_and_go(session):
    script = """mkdir -p .Git/sub x/.GIT y/.gitmodules fixture/.git; echo 1 > .Git/sub/f; echo 1 > x/.GIT/key
        chmod 600 x/.GIT/key; echo https://me:pw@host/ > .Git/config; echo 1 > y/.gIt; ln -s nowhere .gitmodules
        ln -s .. y/.gitmodules/link; echo 1 > fixture/.git/junk; git init -q .Git/inner; echo 1 > .Git/inner/f"""
    await session.turn("a", "echo plain > .gitmodules")
    assert not await warnings_of(session, "a", f"rm .gitmodules; {script}")
    assert await session.turn("b", "cat fixture/.git/junk; git -C .Git/inner status -s") == "1\n?? f\n"
    assert contents(session.path("b")) == contents(session.path("a"))
    found = await diff(session.stored, session.blobs, max_bytes=10**6)
    assert found.truncated
    assert ".Git/sub/f" in [file.path for file in found.files]

    await session.turn("b", "rm -r x .gitmodules; echo 2 > .Git/sub/f; echo plain > .gitmodules")
    await session.open("a")
    assert contents(session.path("a")) == contents(session.path("b"))


@pytest.mark.parametrize("seed", range(3))
async def test_any_mix_of_names_that_git_treats_specially_arrives(session, seed):
    names = [".Git", ".GIT", ".git ", ".git.", "git~1", ".g\u200cit", ".gitmodules", ".GitModules", "gitmod~1", "a"]
    names += [".gitattributes", ".mailmap", ".git\\x", ".git::$INDEX_ALLOCATION", "aux", "*", ":!x", "\n", "index"]
    chance, workspace = random.Random(seed), await session.open("a")
    for _ in range(80):
        path = workspace.path.joinpath(*chance.choices(names, k=chance.randint(1, 3)))
        if os.path.lexists(path) or any(os.path.lexists(p) and not p.is_dir() for p in path.parents):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        chance.choice([path.mkdir, path.touch, lambda path=path: path.symlink_to("nowhere")])()
    await session.save(workspace)
    assert contents((await session.open("b")).path) == contents(workspace.path)


async def test_special_files_are_named_unless_they_are_ignored(session, monkeypatch):
    monkeypatch.setattr(scanner, "_SETTLED_NS", 0)  # so that directories are remembered between the turns
    script = "echo '*.fifo' > .gitignore; mkdir -p new/inner; touch new/f; mkfifo pipe new/inner/pipe quiet.fifo"
    message = (await warnings_of(session, "a", script))["files_left_behind"]
    assert message.endswith('"new/inner/pipe" (a socket, pipe or device), "pipe" (a socket, pipe or device)')
    assert not await warnings_of(session, "a", "rm pipe new/inner/pipe")


async def test_a_pipe_that_git_waits_on_for_ever_ends_the_save_by_name(session, monkeypatch):
    workspace = await session.open("a")
    os.mkfifo(workspace.path / ".gitignore")
    monkeypatch.setattr(repo, "_GIT_SECONDS", 0.3)
    with pytest.raises(WorkspaceFailed, match="did not finish within"):
        await workspace.snapshot()


async def test_an_ignored_worktree_travels_and_works_under_another_root(session):
    work = f"git worktree add -q {WORKTREE}; cd {WORKTREE}; echo 2 > f; echo new > new; touch built doomed"
    await session.turn("a", f"{REPOSITORY}; {work}")
    before = session.stored
    shutil.move(session.root / "a", session.root / "away")
    status = f"git worktree prune; cd {WORKTREE}; git status -s --ignored; git rev-parse --absolute-git-dir"
    assert await session.turn("b", status) == f" M f\n?? doomed\n?? new\n{session.path('b')}/.git/worktrees/fix\n"
    assert session.stored == before

    await session.turn("b", f"cd {WORKTREE}; rm doomed; git add .; git commit -qm 2")
    shutil.move(session.root / "away", session.root / "a")
    assert await session.turn("a", status) == f"!! built\n{session.path('a')}/.git/worktrees/fix\n"
    assert await session.turn("a", f"git log --format=%s fix; cat {WORKTREE}/new") == "2\n1\nnew\n"

    await session.turn("b", f"git worktree remove {WORKTREE}")
    assert await session.turn("a", "find .claude -type f") == ""


async def test_a_worktree_outside_the_workspace_is_named(session):
    found = await warnings_of(session, "a", f"{REPOSITORY}; git worktree add -q {session.root}/elsewhere")
    assert "a worktree outside the workspace" in found["files_left_behind"]
