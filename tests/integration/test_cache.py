"""Junk in a handler's cache costs only itself, and an agent's litter never holds up the loop."""

import asyncio
import os
import random
import subprocess
import sys
import threading
import uuid
from collections import Counter
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from tests.harness.litter import AWKWARD_TREE
from tests.harness.waiting import until
from turnpike_core.config.settings import Settings
from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.trees import remove
from turnpike_core.store.keys import session_key
from turnpike_core.values.units import KiB, MiB
from turnpike_functions import cache
from turnpike_functions.cache import Cache
from turnpike_functions.disk import disk_usage
from turnpike_functions.hosts import base
from turnpike_functions.hosts.local import LocalHost
from turnpike_functions.transcripts.staging import staging
from turnpike_functions.warm import Conversation, WarmPool
from turnpike_functions.workspaces import Workspaces


class TrustingAgent:
    """It takes any native id for a file's name, so only the cache keeps junk from it."""

    def __init__(self, home):
        self.home, self.unmeasurable, self.undeletable = home, set(), set()

    def transcript_files(self, native_id):
        if native_id in self.unmeasurable:
            raise RecursionError
        return [native_id] if (self.home / native_id).exists() else []

    def forget(self, native_id):
        if native_id in self.undeletable:
            raise PermissionError
        (self.home / native_id).unlink(missing_ok=True)


class Machine:
    def __init__(self, root, **settings):
        self.settings = settings = Settings(data_dir=root, agents=("claude",), min_free_bytes=1, **settings)
        self.agent, self.workspaces, self.stored = TrustingAgent(root / "home"), Workspaces(settings, None), {}
        self.agent.home.mkdir()
        self.live, self.warm = set(), WarmPool(settings)
        self.cache = self.another_handler(self.warm)

    def another_handler(self, warm=None, **settings):
        """The cache of a handler that has the same home."""
        own, store = self.settings.model_copy(update=settings), SimpleNamespace(sessions=self)
        return Cache(own, store, {"claude": self.agent}, self.workspaces, WarmPool(own) if warm is None else warm)

    async def incarnations(self, sessions):
        return [(self.stored.get(session), session in self.live) for session in sessions]

    async def turn(self, name, native_id=None, cache=None):
        key, native_id = session_key("claude", name), native_id or str(uuid.uuid4())
        async with (cache or self.cache).using(key, self.stored.setdefault(key, uuid.uuid4().hex)) as entry:
            entry.note(native_id)
            (transcript := self.agent.home / native_id).touch()
            (workspace := self.settings.workspaces_dir / key).mkdir(parents=True, exist_ok=True)
        return SimpleNamespace(name=name, key=key, entry=entry.path, transcript=transcript, workspace=workspace)


def left_of(session):
    return [path for path in (session.entry, session.transcript, session.workspace) if os.path.lexists(path)]


def spoil(path, chance):
    kept = path.read_bytes() if path.exists() else b""
    path.unlink(missing_ok=True)
    chance.choice(
        [
            lambda: path.write_bytes(b"\xff" + chance.randbytes(chance.choice([1, 5000]))),
            lambda: path.write_bytes(kept + b"\n" + chance.choice([b"../canary", b"..", b"a\0b", b"", b"x" * 2 * MiB])),
            lambda: (path / "inner").mkdir(parents=True),
            lambda: path.symlink_to(chance.choice([path, path.parents[2] / "canary"])),
            lambda: os.mkfifo(path),
            path.touch,
        ]
    )()


@pytest.mark.parametrize("seed", range(12))
async def test_each_bad_entry_costs_one_log_line_and_neither_the_other_entries_nor_a_turn(tmp_path, caplog, seed):
    chance, machine = random.Random(seed), Machine(tmp_path)
    (canary := tmp_path / "canary").write_text("alive")
    sessions = [await machine.turn(f"{seed}-{number}") for number in range(10)]
    chance.shuffle(sessions)
    unmeasurable, undeletable, spoiled, healthy = sessions[0], sessions[1], sessions[2:6], sessions[6:]
    machine.agent.unmeasurable.add(unmeasurable.transcript.name)
    machine.agent.undeletable.add(undeletable.transcript.name)
    strays = [healthy[0].entry.with_name(name) for name in (".DS_Store", "claude-x", session_key("newer", "s"))]
    for path in (*strays, *(session.entry for session in spoiled)):
        spoil(path, chance)
    for session in (undeletable, *spoiled[:2], *healthy[:2]):
        del machine.stored[session.key]
    machine.cache.removed("../../canary")

    await machine.cache.tidy()
    await machine.cache.tidy()
    assert [len(left_of(session)) for session in healthy] == [0, 0, 3, 3]
    assert [session.workspace.exists() for session in (undeletable, *spoiled)] == [False, False, False, True, True]
    assert all(map(os.path.lexists, strays))
    bad = [*(path.name for path in strays), *(session.key for session in sessions[:6])]
    lines = Counter(next(name for name in bad if name in record.getMessage()) for record in caplog.records)
    assert lines == Counter(bad)

    again = [await machine.turn(session.name) for session in sessions]
    machine.stored.clear()
    machine.agent.undeletable.clear()
    await machine.cache.tidy()
    assert [path for session in (*again, undeletable) for path in left_of(session)] == []
    assert canary.read_text() == "alive"


async def test_a_copy_with_unsaved_work_is_evicted_last_and_not_without_a_word(tmp_path, monkeypatch, caplog):
    machine = Machine(tmp_path, max_cache_bytes=150 * KiB)
    unsaved, older, newer = [await machine.turn(name) for name in ("unsaved", "older", "newer")]
    for age, session in enumerate((unsaved, older, newer), 10):
        os.utime(session.entry, (age, age))

    async def holds_unsaved(key):
        return key == unsaved.key

    monkeypatch.setattr(machine.workspaces, "holds_unsaved", holds_unsaved)
    await machine.cache.tidy()
    assert ([len(left_of(session)) for session in (unsaved, older, newer)], caplog.text) == ([3, 0, 3], "")

    (unsaved.workspace / "large").write_bytes(os.urandom(200 * KiB))
    os.utime(unsaved.entry, (20, 20))
    await machine.cache.tidy()
    assert [len(left_of(session)) for session in (unsaved, newer)] == [0, 3]
    assert [unsaved.key in line and "not saved" in line for line in caplog.messages] == [True]


async def test_new_unsaved_work_outlasts_the_caches_limit_but_not_a_full_disk(tmp_path, monkeypatch):
    machine = Machine(tmp_path, max_cache_bytes=1)
    monkeypatch.setattr(machine.workspaces, "holds_unsaved", AsyncMock(return_value=True))
    unsaved = await machine.turn("unsaved")
    await machine.cache.tidy()
    assert len(left_of(unsaved)) == 3
    monkeypatch.setattr(cache, "is_full", lambda *_: True)
    await machine.cache.tidy()
    assert left_of(unsaved) == []


async def test_a_session_that_alone_is_larger_than_the_cache_pushes_no_other_out(tmp_path):
    machine = Machine(tmp_path, max_cache_bytes=150 * KiB)
    older, large = [await machine.turn(name) for name in ("older", "large")]
    os.utime(older.entry, (10, 10))
    (large.workspace / "large").write_bytes(os.urandom(200 * KiB))
    await machine.cache.tidy()
    assert [len(left_of(session)) for session in (older, large)] == [3, 0]


async def test_of_an_agent_that_is_not_served_the_workspaces_are_evicted_and_the_transcripts_kept(tmp_path):
    machine = Machine(tmp_path, max_cache_bytes=150 * KiB)
    deleted, large, small = sessions = [await machine.turn(name) for name in ("deleted", "large", "small")]
    for session, size in ((deleted, KiB), (large, 200 * KiB), (small, KiB)):
        (session.workspace / "file").write_bytes(os.urandom(size))
    del machine.stored[deleted.key]
    settings = machine.settings.model_copy(update={"agents": ("codex",)})
    drivers = {"claude": None, "codex": machine.agent}
    other = Cache(settings, SimpleNamespace(sessions=machine), drivers, machine.workspaces, WarmPool(settings))

    await other.tidy()
    await other.tidy()
    assert [session.workspace.exists() for session in sessions] == [False, False, True]
    assert all(session.transcript.exists() for session in sessions)

    await machine.cache.tidy()
    assert left_of(deleted) == []


@pytest.mark.parametrize("change", ["deleted", "rewound"])
async def test_a_warm_agent_is_ended_though_the_news_was_lost_and_a_neighbour_took_the_files(tmp_path, change):
    machine, agent = Machine(tmp_path), SimpleNamespace(end=AsyncMock())
    session = await machine.turn("warm")
    machine.warm.park(session.key, "lease", Conversation(agent, None, machine.stored[session.key]))
    await machine.cache.tidy()
    assert machine.warm.holds(session.key)

    machine.stored[session.key] = None if change == "deleted" else "rewound"
    await machine.another_handler().tidy()
    await machine.cache.tidy()
    assert (left_of(session), agent.end.await_count) == ([], 1)


async def test_a_rewound_sessions_turn_waits_for_a_neighbour_that_is_deleting_its_old_files(tmp_path, monkeypatch):
    machine, deleting, may_finish = Machine(tmp_path), threading.Event(), threading.Event()
    session, forget = await machine.turn("rewound", "talk"), machine.agent.forget

    def slowly(native_id):
        if not deleting.is_set():
            deleting.set()
            assert may_finish.wait(30)
        forget(native_id)

    machine.agent.forget, machine.stored[session.key] = slowly, "rewound"
    tidying = asyncio.create_task(machine.another_handler().tidy())
    await until(deleting.is_set)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_DELETION_SECONDS", 0.1)
        with pytest.raises(AgentStartFailed, match="another handler on this disk"):
            await machine.turn("rewound", "talk")
    turn = asyncio.create_task(machine.turn("rewound", "talk"))
    may_finish.set()
    await asyncio.gather(turn, tidying)
    assert len(left_of(session)) == 3


async def test_stale_files_wait_for_the_turn_of_a_handler_that_shares_only_the_home(tmp_path):
    machine = Machine(tmp_path)
    session = await machine.turn("rewound", "talk")
    machine.stored[session.key], machine.live = "rewound", {session.key}
    await machine.turn("rewound", "talk", machine.another_handler(data_dir=tmp_path / "other"))
    await machine.cache.tidy()
    assert len(left_of(session)) == 3
    machine.live.clear()
    await machine.cache.tidy()
    assert left_of(session) == []


async def test_what_a_killed_handler_was_downloading_goes_with_the_session(tmp_path):
    machine = Machine(tmp_path)
    deleted, other = [await machine.turn(name) for name in ("deleted", "other")]
    home, lives = machine.agent.home, machine.stored
    async with staging(home, lives.pop(deleted.key)) as abandoned, staging(home, lives[other.key]) as in_use:
        await machine.cache.tidy()
        assert (abandoned.exists(), in_use.exists()) == (False, True)


def test_disk_usage_counts_at_any_depth_and_each_linked_file_once(tmp_path):
    fill = f"import os\nfor _ in range(1100): os.chdir('deep')\nopen('f', 'wb').write(os.urandom({MiB}))\n"
    fill += "os.link('f', 'g')"
    subprocess.run(["sh", "-ec", AWKWARD_TREE], cwd=tmp_path, check=True)
    try:
        empty = disk_usage(tmp_path)
        subprocess.run([sys.executable, "-c", fill], cwd=tmp_path, check=True)
        assert MiB <= disk_usage(tmp_path, tmp_path / "missing") - empty < 2 * MiB
    finally:
        remove(tmp_path)  # pytest could not


async def test_deleting_one_agents_temporary_files_holds_up_neither_the_loop_nor_another_session(tmp_path, monkeypatch):
    pool, deleting, may_finish = WarmPool(Settings(warm_processes=1)), threading.Event(), threading.Event()

    def slowly(path):
        if path.name == "littered":
            deleting.set()
            assert may_finish.wait(30)
        remove(path)

    monkeypatch.setattr(base, "remove", slowly)
    async with LocalHost.open() as host:
        for name in ("littered", "clean"):
            job = base.Job(host)
            job.scratch = tmp_path / name
            job.scratch.mkdir()
            pool.park(name, "old", Conversation(job, mirror=None, incarnation="life"))
        await until(deleting.is_set)
        own_next_turn = asyncio.create_task(pool.take("littered", "life", "new"))
        assert await pool.take("clean", "life", "new") is None
        assert ([path.name for path in tmp_path.iterdir()], own_next_turn.done()) == (["littered"], False)
        may_finish.set()
        await own_next_turn
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("agents", [("claude",), ()], ids=["served", "not served"])
async def test_a_sandboxs_home_is_evicted_and_no_id_of_its_choice_deletes_the_operators_files(tmp_path, agents):
    machine = Machine(tmp_path, isolation="sandbox")
    session = await machine.turn("s", "the-operators-own")
    (home := machine.settings.homes_dir / session.key).mkdir(parents=True)
    (home / "large").write_bytes(os.urandom(MiB))
    await machine.another_handler(agents=agents, max_cache_bytes=MiB // 2).tidy()
    assert not home.exists()
    assert session.transcript.exists()
