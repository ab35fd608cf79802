"""What becomes of a workspace when a save fails, when blobs are damaged, and when it is saved often."""

import os
from types import SimpleNamespace

import nats
import pytest

from tests.harness import workspaces
from tests.harness.disks import paths_in
from tests.harness.workspaces import sh
from turnpike_core.errors import (
    BlobsUnavailable,
    DiskFull,
    StoreFull,
    TranscriptTooLarge,
    WorkspaceLost,
    WorkspaceTooLarge,
)
from turnpike_core.snapshots import Snapshot, diff
from turnpike_core.snapshots.repo import SnapshotRepo
from turnpike_core.store.transcripts import TranscriptChange
from turnpike_functions.transcripts.mirror import TranscriptGrowth
from turnpike_functions.turn.checkpoints import Checkpoints

session, origin = workspaces.session, workspaces.origin


class Turn:
    """A turn's checkpoints over a real workspace, with stand-ins for Redis and for a transcript that always grows."""

    def __init__(self, session, workspace, acted=True):
        self.session, self.workspace, self.conversation_saved = session, workspace, False
        self.mirror = SimpleNamespace(growth=lambda *_, **__: TranscriptGrowth(TranscriptChange(replace=True)))
        self.mirror.has, self.mirror.stored = lambda *_: True, lambda _: None
        process = SimpleNamespace(native_id="id", prompt_mark=b"prompt")
        self.checkpoints = Checkpoints(self, None, process, self.mirror, workspace, lambda: acted, None)

    async def checkpoint(self, lease, change, snapshot, *_):
        self.conversation_saved |= change.replace
        self.session.stored = Snapshot.decode(snapshot) if snapshot else self.session.stored

    async def end(self):
        self.checkpoints.stop()
        saved = False
        try:
            await self.checkpoints.run()
            await self.checkpoints.save(await self.checkpoints.growth_up_to(None))
            saved = True
        finally:
            self.workspace.release(saved)


async def failed_turn(session, monkeypatch, error, script="echo work > app.js", **source):
    turn = Turn(session, await session.open("a", **source))
    sh(turn.workspace.path, script)

    def fail(*_, **__):
        raise error("as the test asked")

    faults = {
        BlobsUnavailable: (session.blobs, "put"),
        StoreFull: (turn, "checkpoint"),
        DiskFull: (SnapshotRepo, "write_stream"),
        TranscriptTooLarge: (turn.mirror, "growth"),
    }
    with monkeypatch.context() as patch:
        if error in faults:
            patch.setattr(*faults[error], fail)
        with pytest.raises(error):
            await turn.end()
    return turn


@pytest.mark.parametrize("error", [BlobsUnavailable, StoreFull, DiskFull])
async def test_work_whose_save_failed_outlasts_a_restart_and_a_crashed_turn_and_is_then_saved(
    session, monkeypatch, error
):
    await session.turn("a", "touch old")
    turn = await failed_turn(session, monkeypatch, error)
    assert (turn.workspace.not_saved, turn.conversation_saved) == (error.code, False)
    session.machines.clear()
    await session.open("a")
    await session.machines["a"].forget("key")
    assert await session.machines["a"].holds_unsaved("key")

    await Turn(session, await session.open("a"), acted=False).end()
    assert not await session.machines["a"].holds_unsaved("key")
    assert await session.turn("b", "ls") == "app.js\nold\n"


async def test_a_clone_whose_first_save_failed_is_not_cloned_over(session, origin, monkeypatch):
    repo = origin.create("app", {"f": "1"})
    await failed_turn(session, monkeypatch, BlobsUnavailable, repo=repo)
    assert await session.turn("a", "cat app.js", repo=repo) == "work\n"
    assert [file.path for file in (await diff(session.stored, session.blobs, max_bytes=1000)).files] == ["app.js"]


async def test_a_transcript_that_is_too_large_does_not_cost_the_files(session, monkeypatch):
    assert not (await failed_turn(session, monkeypatch, TranscriptTooLarge)).workspace.not_saved
    assert await session.turn("b", "cat app.js") == "work\n"


async def test_over_the_limit_what_fits_travels_and_the_rest_is_set_aside_if_the_session_moves_on(session, monkeypatch):
    session.settings["max_workspace_bytes"] = 100_000
    script = "for i in $(seq 30); do mkdir -p modules/$i; head -c 5000 /dev/zero > modules/$i/f; done; touch app.js"
    turn = await failed_turn(session, monkeypatch, WorkspaceTooLarge, script)
    assert turn.conversation_saved
    assert turn.workspace.not_saved == 'workspace_too_large, which left out "modules"'
    assert await session.turn("b", "find . -type f; touch later") == "./app.js\n"

    workspace = await session.open("a")
    assert sh(workspace.path, "find . -type f | sort") == "./app.js\n./later\n"
    (warning,) = workspace.warnings
    assert warning.code == "unsaved_work_set_aside"
    aside = warning.message.split('"')[1]
    assert sh(aside, "find modules -type f | wc -l").strip() == "30"
    assert await session.machines["a"].holds_unsaved("key")
    await session.machines["a"].delete("key")
    assert [path.name for path in paths_in(session.path("a").parent)] == [".turnpike"]


async def test_a_turn_without_tools_mends_a_blob_that_has_lost_a_chunk(session, nats_url):
    await session.turn("a", "head -c 600000 /dev/urandom > big")
    await session.turn("a", "echo 1 > f")
    async with await nats.connect(nats_url) as client:
        stream, js = session.blobs._remote.stream.name, client.jetstream()
        assert await js.delete_msg(stream, (await js.stream_info(stream)).state.first_seq + 1)
    await Turn(session, await session.open("a"), acted=False).end()
    assert await session.turn("b", "cat f; wc -c < big") == "1\n600000\n"


async def test_a_store_that_denies_questions_about_missing_blobs_still_takes_snapshots(session, monkeypatch):
    """S3 answers 403 for a missing key, unless the caller may list the whole bucket."""
    exists = session.blobs.exists

    async def exists_or_denied(name, size=None):
        if not await exists(name, size):
            raise BlobsUnavailable("403")
        return True

    monkeypatch.setattr(session.blobs, "exists", exists_or_denied)
    await session.turn("a", "echo 1 > f")
    await session.turn("a", "echo 2 > f")
    assert await session.turn("b", "cat f") == "2\n"


async def test_changed_bytes_are_mended_once_another_handler_has_met_them(session, tmp_path):
    await session.turn("a", "echo 1 > f")
    (pack,) = session.stored.packs
    (tmp_path / "rot").write_bytes(bytes(pack.size))
    await session.blobs.put(pack.blob, tmp_path / "rot")
    with pytest.raises(WorkspaceLost, match="damaged"):
        await session.open("b")
    await session.turn("a")
    assert await session.turn("b", "cat f") == "1\n"
    assert not await session.blobs.exists(f"{pack.blob}.damaged")


async def test_a_file_that_keeps_growing_takes_a_small_multiple_of_its_size_on_each_machine(session, monkeypatch):
    size, peaks, keep_only = 3_000_000, [], SnapshotRepo._keep_only

    def measure():
        for machine in "ab":
            peaks.append(sum(path.lstat().st_size for path in paths_in(session.root / machine)))

    # The snapshot repo is at its fullest just before it is pruned.
    monkeypatch.setattr(SnapshotRepo, "_keep_only", lambda *args: measure() or keep_only(*args))
    workspace = await session.open("a")
    (workspace.path / "log").write_bytes(os.urandom(size))
    for line in range(13):
        sh(workspace.path, f"echo {line} >> log")
        await session.save(workspace)
        measure()
    assert sum(pack.size for pack in session.stored.packs) < 1.1 * size
    assert await session.turn("b", "tail -n 1 log") == "12\n"
    measure()
    assert max(peaks) < 4.5 * size
