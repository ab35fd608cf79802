"""Sessions from one repository share its packs. Each session here has machines, and so a clone cache, of its own."""

import asyncio
import os
from pathlib import Path

import pytest

from tests.harness import workspaces
from tests.harness.git_server import CREDENTIALS_ENV, git
from tests.harness.workspaces import sh
from turnpike_core.errors import BlobsUnavailable, WorkspaceFailed
from turnpike_core.snapshots.compaction import base_of, size_of
from turnpike_core.snapshots.format import damage_report, stored_index
from turnpike_core.snapshots.git import GitFailed
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_functions.workspaces.handler_git import HandlerGit

session, origin, held = workspaces.session, workspaces.origin, workspaces.held

STATE = "git fsck --strict; git for-each-ref; git rev-parse --symbolic-full-name HEAD; git status -s; git ls-files -s"


def noise(size):
    return os.urandom(size).hex()


@pytest.fixture
def repo(origin):
    url = origin.create("app", {"large": noise(1_000_000), "f": "1"})
    origin.commit("app", {"f": "2"})
    git(origin.root / "app", "tag", "-am", "First", "v1", "HEAD~")
    return url


def add_ref(origin, ref, files):
    git(origin.root / "app", "checkout", "-q", "--detach")
    git(origin.root / "app", "update-ref", ref, commit := origin.commit("app", files))
    git(origin.root / "app", "checkout", "-q", "main")
    return commit


async def started(held, name, **source):
    await (one := held(name)).turn("a", **source)
    return one


def added_by(one, *earlier):
    return size_of(set(one.stored.packs).difference(*(other.stored.packs for other in earlier)))


@pytest.fixture
def downloads(session, monkeypatch):
    asked, get = [], session.blobs.get
    monkeypatch.setattr(session.blobs, "get", lambda name, file: asked.append(name) or get(name, file))
    return asked


def sharing_a_cache(one, cache):
    one.path("a").parent.mkdir(parents=True)
    (one.root / "a" / "clones").symlink_to(cache)
    return one


def large_files(root):
    return [file for file in root.rglob("*") if file.lstat().st_size > 100_000]


async def objects_in(one, packs):
    """The id of every object that these packs hold."""
    store = SnapshotRepo(one.root / "inspected", one.root)
    store.prepare()
    await store.fetch(one.stored.model_copy(update={"packs": packs}), one.blobs)
    return (await store.git("cat-file", "--batch-all-objects", "--batch-check=%(objectname)")).decode().split()


@pytest.mark.parametrize("refs", [(None, "v1"), ("refs/pull/1/head", "topic")])
async def test_a_further_session_adds_little_and_equals_a_fresh_clone(held, session, origin, repo, refs):
    add_ref(origin, "refs/pull/1/head", {"f": "proposed"})
    add_ref(origin, "refs/heads/long-lived", {"other": noise(100_000)})
    first = await started(held, "first", repo=repo, ref=refs[0])
    origin.commit("app", {"f": "3"})
    add_ref(origin, "refs/heads/topic", {"g": "new"})
    second = await started(held, "second", repo=repo, ref=refs[1])
    assert added_by(second, first) < added_by(first) / 100

    await first.delete()
    unshared = await session.turn("plain", STATE, repo=repo, ref=refs[1])
    assert await second.turn("b", STATE) == unshared


async def test_a_machine_downloads_a_base_once_and_asks_the_origin_only_for_the_rest(held, origin, repo, downloads):
    first = await started(held, "first", repo=repo)
    (base,), cache = base_of(first.stored.packs), origin.root.parent / "cache"
    origin.commit("app", {"f": "3"})
    max(large_files(origin.root / "app" / ".git")).unlink()  # The origin could no longer serve a whole clone.
    cache.mkdir()

    async def downloads_for(name, script):
        one = sharing_a_cache(held(name), cache)
        downloads.clear()
        assert await one.turn("a", f"git fsck; cat f; {script}", repo=repo) == "3"
        return one, downloads.copy()

    spoil_packs = "for f in .git/objects/pack/*; do chmod u+w $f; echo spoilt > $f; done"
    assert (await downloads_for("new", spoil_packs))[1] == [base.blob, stored_index(base.blob)]
    warm, asked = await downloads_for("warm", "")
    assert asked == []
    assert await warm.turn("b", "git fsck; git status -s; cat f") == "3"

    sh(cache, "chmod u+w *.base/pack; printf spoilt | dd of=$(echo *.base)/pack bs=1 seek=9999 conv=notrunc")
    assert (await downloads_for("damaged", ""))[1] == [base.blob, stored_index(base.blob)]
    assert await warm.machines["a"].trim_clones(0) == 0
    assert not large_files(cache)


@pytest.mark.parametrize("drop", ["git reset -q --hard HEAD~2", "git tag -d v1; git rev-parse HEAD > .git/shallow"])
async def test_a_machine_keeps_nothing_of_a_base_whose_history_the_origin_has_dropped(held, origin, repo, drop):
    origin.commit("app", {"secret": "a password"})
    origin.commit("app", {"secret": ""})
    secret = git(origin.root / "app", "rev-parse", "HEAD~:secret")
    first = await started(held, "first", repo=repo)
    sh(origin.root / "app", drop)
    second = await started(held, "second", repo=repo)
    assert first.stored.packs[0].size not in [file.stat().st_size for file in large_files(second.root)]
    for path in (second.path("a") / ".git", *second.root.glob("a/clones/*.git")):
        sh(path, f"git --git-dir=. fsck; ! git --git-dir=. cat-file -e {secret}")


async def test_a_clone_that_was_cancelled_with_a_base_in_it_is_never_used(held, origin, repo, monkeypatch):
    dropped, remote = origin.commit("app", {"secret": "a password"}), HandlerGit.remote
    await started(held, "first", repo=repo)
    sh(origin.root / "app", "git reset -q --hard HEAD~")

    async def cancelled_after_fetching(self, directory, verb, *arguments, **options):
        output = await remote(self, directory, verb, *arguments, **options)
        if verb == "fetch":
            raise asyncio.CancelledError
        return output

    with monkeypatch.context() as patch:
        patch.setattr(HandlerGit, "remote", cancelled_after_fetching)
        with pytest.raises(asyncio.CancelledError):
            await (second := held("second")).open("a", repo=repo)
    sh(cached := next(second.root.glob("a/clones/*.git")), f"git --git-dir=. cat-file -e {dropped}")
    await second.turn("a", f"! git cat-file -e {dropped}", repo=repo)
    sh(cached, f"! git --git-dir=. cat-file -e {dropped}")


async def test_much_new_history_is_stored_once_and_so_are_submodules(held, origin, repo):
    origin.link("app", {"lib": (origin.create("lib", {"code": noise(300_000)}), "lib")})
    first = await started(held, "first", repo=repo)
    origin.commit("app", {"new": noise(100_000)})
    second, third = await started(held, "second", repo=repo), await started(held, "third", repo=repo)
    assert 200_000 < added_by(second, first) < 300_000
    assert added_by(third, second) < added_by(first) / 100
    assert await third.turn("b", "git fsck; git -C lib fsck; git status -s; wc -c < lib/code") == "600000\n"


async def test_a_base_has_only_what_the_origin_still_gives_and_goes_with_its_last_user(held, origin, repo, deployment):
    dropped = add_ref(origin, "refs/heads/mistake", {"secret": noise(100_000)})
    first = await started(held, "first", repo=repo, setup="head -c 99999 /dev/urandom > built")
    git(origin.root / "app", "branch", "-qD", "mistake")
    second = await started(held, "second", repo=repo)
    trunk, branches = base_of(first.stored.packs)
    assert base_of(second.stored.packs) == (trunk,)
    sh(second.path("a"), f"! git cat-file -e {dropped}")
    private = sh(first.path("a"), "git hash-object built .git/config .git/logs/HEAD").split()
    assert not set(private) & set(await objects_in(first, (trunk, branches)))

    await first.delete()
    assert [await first.blobs.exists(pack.blob) for pack in (trunk, branches)] == [True, False]
    await second.delete()
    assert [await first.blobs.exists(name) for name in (trunk.blob, stored_index(trunk.blob))] == [False, False]
    assert not deployment.redis.keys(deployment.key("bases", "*"))


async def test_a_base_is_of_no_use_to_a_handler_until_the_origin_lets_it_in(held, repo, downloads, monkeypatch):
    await started(held, "first", repo=repo)
    monkeypatch.delenv("GIT_CONFIG_COUNT")
    with pytest.raises(WorkspaceFailed, match="could not be cloned"):
        await (second := held("second")).open("a", repo=repo)
    assert not downloads
    assert not large_files(second.root)

    login, config = second.root / "login", second.root / "gitconfig"
    git(second.root, "config", "-f", login, "credential.helper", CREDENTIALS_ENV["GIT_CONFIG_VALUE_0"])
    git(second.root, "config", "-f", config, f"includeIf.hasconfig:remote.*.url:{repo}.path", login)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))  # Only a repository with this remote has the password.
    await second.open("a", repo=repo)
    assert downloads


@pytest.mark.parametrize("fault", ["lost", "rotten"])
async def test_a_bad_base_is_replaced_for_new_sessions_and_mended_for_the_old(held, repo, tmp_path, fault):
    first = await started(held, "first", repo=repo)
    bad = first.stored.packs[0]
    (tmp_path / "rot").write_bytes(bytes(bad.size))
    await (first.blobs.delete(bad.blob) if fault == "lost" else first.blobs.put(bad.blob, tmp_path / "rot"))
    second = held("second")
    if fault == "lost":  # Even a machine that has a copy builds nothing on it.
        sharing_a_cache(second, first.root / "a" / "clones")
    await second.turn("a", repo=repo)
    assert bad not in second.stored.packs
    third = await started(held, "third", repo=repo)
    assert added_by(third, second) < added_by(second) / 100
    await first.turn("a")
    assert await first.turn("b", "cat f") == await third.turn("b", "cat f") == "2"


async def test_an_entry_that_promises_more_than_its_pack_has_spoils_no_clone(held, origin, repo, deployment):
    first = await started(held, "first", repo=repo)
    stored, newer = git(origin.root / "app", "rev-parse", "HEAD"), origin.commit("app", {"f": "3"})
    part = deployment.key("part", "blob", first.stored.packs[0].blob)
    deployment.redis.hset(part, "about", deployment.redis.hget(part, "about").decode().replace(stored, newer))
    second = await started(held, "second", repo=repo)
    assert await second.turn("b", "git fsck; git show HEAD:f") == "3"
    assert not deployment.redis.keys(deployment.key("bases", "*"))


async def test_a_session_starts_while_the_blob_store_is_away(held, repo, monkeypatch):
    await started(held, "first", repo=repo)

    async def unavailable(*_):
        raise BlobsUnavailable("no answer")

    with monkeypatch.context() as patch:
        for method in ("exists", "get", "put"):
            patch.setattr((second := held("second")).blobs, method, unavailable)
        workspace = await second.open("a", repo=repo)
    await second.save(workspace)
    assert await second.turn("b", "git fsck; cat f") == "2"


async def test_a_handler_whose_own_git_fails_does_not_condemn_a_base(held, repo, monkeypatch):
    first, run = await started(held, "first", repo=repo), SnapshotRepo.git
    await first.blobs.put(stored_index(first.stored.packs[0].blob), Path(os.devnull))  # A bad index is made anew.

    async def killed_while_unpacking(self, *arguments, **options):
        if arguments[0] == "index-pack":
            raise GitFailed("status -9")
        return await run(self, *arguments, **options)

    monkeypatch.setattr(SnapshotRepo, "git", killed_while_unpacking)
    with pytest.raises(GitFailed):
        await first.open("b")
    assert not await first.blobs.exists(damage_report(first.stored.packs[0].blob))
