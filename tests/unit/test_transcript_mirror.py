"""The mirror against a dictionary of chunks, which is what Redis keeps of a transcript."""

import asyncio
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from tests.harness.examples import examples
from tests.harness.transcripts import Stored
from tests.harness.waiting import until
from turnpike_core.errors import TranscriptLost, TranscriptTooLarge
from turnpike_core.store.transcripts import StoredFile, StoredManifest
from turnpike_functions.transcripts.mirror import Mirror
from turnpike_functions.turn.checkpoints import Checkpoints


class Home:
    """An agent whose conversation is every file in the folder of that name."""

    def __init__(self, path):
        self.home = path

    def transcript_files(self, native_id):
        return sorted(str(path.relative_to(self.home)) for path in (self.home / native_id).rglob("*") if path.is_file())

    def forget(self, native_id):
        shutil.rmtree(self.home / native_id)

    def write(self, name, data, mode="ab"):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.home / name).open(mode) as file:
            file.write(data)

    def contents(self):
        return {name: (self.home / name).read_bytes() for name in self.transcript_files("talk")}


@pytest.fixture
def first(tmp_path):
    return Home(tmp_path / "first")


pieces = st.lists(st.sampled_from([b"\n", b"{}", b"\xff", b"x" * 2000]), max_size=5).map(b"".join)
names = st.sampled_from(["talk/main.jsonl", "talk/subagent.jsonl", "talk/output.txt"])


@settings(derandomize=True, deadline=None, max_examples=examples(60))
@given(st.lists(st.tuples(names, pieces, st.booleans()), min_size=1, max_size=12), st.dictionaries(names, pieces))
async def test_another_home_gets_all_whole_lines_and_whole_files_whatever_it_held(writes, leftovers):
    with tempfile.TemporaryDirectory() as directory:
        first, second, stored = Home(Path(directory, "first")), Home(Path(directory, "second")), Stored()
        mirror = Mirror(first, None, {}, 2**30)
        for name, data, save in writes:
            first.write(name, data)
            if save:
                stored.save(mirror)
        stored.save(mirror)
        for name, data in leftovers.items():
            second.write(name, data)

        await stored.restore(second)

        whole = {n: data[: data.rfind(b"\n") + 1] if ".jsonl" in n else data for n, data in first.contents().items()}
        assert second.contents() == whole


def test_only_what_a_file_has_gained_is_stored(first):
    mirror, stored = Mirror(first, None, {}, 2**30), Stored()
    first.write("talk/main.jsonl", b"old\n" * 100_000)
    stored.save(mirror)
    assert not mirror.growth("talk")
    first.write("talk/main.jsonl", b"new\n")
    change = stored.save(mirror)
    assert (change.first_chunks, len(b"".join(change.chunks)) < 30) == ({"talk/main.jsonl": 1}, True)


async def test_a_file_that_the_agent_rewrote_is_stored_again_whole(first, tmp_path):
    mirror, stored, second = Mirror(first, None, {}, 2**30), Stored(), Home(tmp_path / "second")
    first.write("talk/main.jsonl", b"one\n")
    stored.save(mirror)
    first.write("talk/main.jsonl", b"two\nthree\n", "wb")
    stored.save(mirror)
    await stored.restore(second)
    assert second.contents() == {"talk/main.jsonl": b"two\nthree\n"}


async def test_a_new_conversation_is_not_stored_before_it_holds_its_prompt(first):
    """It could not be resumed, and the session would be lost for good."""
    process = SimpleNamespace(native_id="talk", prompt_mark=b"the prompt")
    checkpoints = Checkpoints(None, None, process, Mirror(first, None, {}, 2**30), None, bool, None)
    first.write("talk/main.jsonl", b"bookkeeping\n")
    assert not await checkpoints.growth()
    first.write("talk/main.jsonl", b"the prompt\n")
    assert (await checkpoints.growth()).change.files["talk/main.jsonl"].size == 23


def test_a_mark_counts_only_in_a_whole_line_of_this_turn(first):
    mirror, stored = Mirror(first, None, {}, 2**30), Stored()
    first.write("talk/main.jsonl", b"earlier\n")
    stored.save(mirror)
    assert mirror.begin_turn()
    first.write("talk/main.jsonl", b"whole\ntorn")
    growth = mirror.growth("talk")
    assert [mirror.has(mark, growth) for mark in (b"earlier", b"whole", b"torn")] == [False, True, False]


@pytest.mark.parametrize("word", ["damaged", "incomplete"])
async def test_a_stored_transcript_that_is_not_whole_is_a_named_error_and_leaves_no_file(first, tmp_path, word):
    mirror, stored, second = Mirror(first, None, {}, 2**30), Stored(), Home(tmp_path / "second")
    for line in (b"one\n", b"two\n"):
        first.write("talk/main.jsonl", line)
        stored.save(mirror)
    stored.data["talk/main.jsonl", 1] = b"junk" if word == "damaged" else stored.data["talk/main.jsonl", 0]
    with pytest.raises(TranscriptLost, match=word):
        await stored.restore(second)
    assert second.contents() == {}


async def test_a_restore_writes_nothing_outside_the_home(first):
    with pytest.raises(TranscriptLost, match="outside"):
        await Stored({"../escaped": StoredFile()}).restore(first)


def test_the_limit_is_on_all_of_a_conversations_files_together(first):
    first.write("talk/main.jsonl", b"12345\n")
    first.write("talk/output.txt", b"12345")
    with pytest.raises(TranscriptTooLarge, match="11 bytes"):
        Mirror(first, None, {}, 10).growth("talk")


def test_files_that_the_agent_moves_or_deletes_are_stored_only_where_they_are_now(first):
    mirror, stored = Mirror(first, None, {}, 12), Stored()
    for name in ("talk/old/main.jsonl", "talk/old/output.txt", "talk/old/task.json"):
        first.write(name, b"one\n")
    stored.save(mirror)
    (first.home / "talk/old/task.json").unlink()
    assert mirror.growth("talk")
    stored.save(mirror)
    (first.home / "talk/old").rename(first.home / "talk/new")
    first.write("talk/new/main.jsonl", b"two\n")  # over the limit, if the old names counted too

    stored.save(mirror)

    assert sorted(stored.manifest) == ["talk/new/main.jsonl", "talk/new/output.txt"]
    assert mirror.begin_turn()


def test_a_file_that_moves_on_while_it_is_being_read_keeps_its_stored_copy(first):
    mirror, stored = Mirror(first, None, {}, 2**30), Stored()
    first.write("talk/old.jsonl", b"one\n")
    stored.save(mirror)
    (first.home / "talk/old.jsonl").rename(first.home / "talk/newest.jsonl")
    first.transcript_files = lambda native_id: ["talk/new.jsonl"]
    stored.save(mirror)
    assert list(stored.manifest) == ["talk/old.jsonl"]


async def test_a_file_that_is_replaced_by_one_with_the_same_end_is_stored_again(first, tmp_path):
    mirror, stored, second = Mirror(first, None, {}, 2**30), Stored(), Home(tmp_path / "second")
    first.write("talk/main.jsonl", b"one\n" + b"same\n" * 1000)
    stored.save(mirror)
    first.write("new", b"two\n" + b"same\n" * 1000)
    (first.home / "new").replace(first.home / "talk/main.jsonl")
    stored.save(mirror)
    await stored.restore(second)
    assert second.contents() == first.contents()


async def test_a_restore_spares_a_file_of_a_folder_that_an_older_release_did_not_store(first):
    stored = Stored()
    first.write("talk/main.jsonl", b"one\n")
    first.write("talk/new/output.txt", b"moved")
    stored.save(Mirror(first, None, {}, 2**30))
    for name in ("talk/plans/plan.md", "talk/old/output.txt", "talk/subagents/lost.jsonl"):
        first.write(name, b"x")
    await stored.restore(first)
    assert list(first.contents()) == ["talk/main.jsonl", "talk/new/output.txt", "talk/plans/plan.md"]


@pytest.mark.parametrize("went_further", [False, True])
async def test_files_that_the_cache_lost_track_of_go_if_they_may_be_from_before_a_rewind(first, went_further):
    first.write("talk/main.jsonl", b"one\n")
    (stored := Stored()).save(Mirror(first, None, {}, 2**30))
    first.write("talk/main.jsonl", b"two\n" * went_further)
    first.write("talk/plans/plan.md", b"x")
    await stored.restore(first, is_tracked=False)
    assert first.contents() == {"talk/main.jsonl": b"one\n"} | ({} if went_further else {"talk/plans/plan.md": b"x"})


@pytest.mark.parametrize("entry", ["", "junk", "1:2", "1:2:3:4", "-1:0:0", "4:0:99999999999", "9" * 5000 + ":0:0"])
async def test_a_manifest_entry_that_is_junk_is_a_named_error_and_the_local_copy_stays(first, entry):
    first.write("talk/main.jsonl", b"one\n")
    with pytest.raises(TranscriptLost, match="damaged"):
        await Stored(TypeAdapter(StoredManifest).validate_python({"talk/other.jsonl": entry})).restore(first)
    assert first.contents() == {"talk/main.jsonl": b"one\n"}


@pytest.mark.parametrize("name", ["", ".", "talk", "a\0b", "x" * 300, "talk/main.jsonl/below"])
async def test_a_stored_name_that_no_file_can_have_is_a_named_error(first, name):
    first.write("talk/main.jsonl", b"")
    with pytest.raises(TranscriptLost):
        await Stored({"talk/main.jsonl": StoredFile(), name: StoredFile()}).restore(first)


async def test_a_chunk_that_is_larger_than_any_real_one_is_not_unpacked(first):
    stored = Stored()
    stored.manifest["talk/main.jsonl"] = StoredFile(1, 0, 1)
    stored.data["talk/main.jsonl", 0] = zstandard.compress(bytes(2**23))
    with pytest.raises(TranscriptLost, match="damaged"):
        await stored.restore(first)


async def test_a_stopped_restore_changes_no_file_after_it_has_returned(first):
    listing, may_go_on = threading.Event(), threading.Event()

    def slow_listing(native_id):
        listing.set()
        may_go_on.wait(30)
        return []

    first.transcript_files = slow_listing
    restoring = asyncio.create_task(Stored({"talk/main.jsonl": StoredFile()}).restore(first))
    await until(listing.is_set)
    restoring.cancel()
    for _ in range(10):
        await asyncio.sleep(0)
    returned_early = restoring.done()
    may_go_on.set()
    with pytest.raises(asyncio.CancelledError):
        await restoring
    assert not returned_early


def test_a_mark_is_found_across_chunks_and_a_file_that_shrinks_meanwhile_ends_nothing(tmp_path):
    home, size = Home(tmp_path), 4 << 20
    home.write("talk/main.jsonl", b"x" * (size - 2) + b"MARK\n")
    mirror = Mirror(home, None, {}, 2 * size)
    growth = mirror.growth("talk")
    assert mirror.has(b"MARK", growth)
    shrink = f"import os\nfor size in [1, {size}] * 100: os.truncate('talk/main.jsonl', size); os.system('')"
    with subprocess.Popen([sys.executable, "-c", shrink], cwd=tmp_path) as agent:
        while agent.poll() is None:
            assert not mirror.has(b"ABSENT", growth)
