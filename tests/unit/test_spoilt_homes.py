"""Junk where a transcript belongs costs a named error at most, and never a wait."""

import os
from functools import partial

import pytest

from tests.harness.transcripts import Stored
from tests.harness.workspaces import sh
from turnpike_core.errors import TranscriptNotSaved, TranscriptTooLarge
from turnpike_core.runtime.trees import make_directory
from turnpike_functions.agents import jsonl
from turnpike_functions.transcripts import homes, mirror
from turnpike_functions.transcripts.mirror import Mirror

LOG = "talk/main.jsonl"


class Agent:
    """It lists its files without looking at them."""

    is_sandboxed = True

    def __init__(self, user_home, names=(LOG,)):
        self.environment, self.home, self.names = {"HOME": str(user_home)}, user_home / "a" / "b", list(names)
        self.reset_home = partial(make_directory, user_home, "a/b")
        self.reset_home()

    def transcript_files(self, native_id):
        return self.names


@pytest.mark.parametrize(
    "junk",
    [f"mkdir talk; mkfifo {LOG}", f"mkdir -p {LOG}/deep", "touch talk", "mkfifo talk", "ln -s talk talk"],
)
async def test_a_restore_replaces_junk_and_spares_the_rest_of_the_home(tmp_path, junk):
    agent, stored = Agent(tmp_path), Stored()
    sh(agent.home, f"{junk}; touch ../installed")
    with pytest.raises(TranscriptNotSaved, match="plain"):
        Mirror(agent, "talk", {}, 100).growth("talk")
    stored.put(LOG, b"{}\n")
    await homes.reset_and_restore(agent, partial(stored.restore, agent))
    assert (agent.home / LOG).read_bytes() == b"{}\n"
    assert (tmp_path / "a" / "installed").exists()


@pytest.mark.parametrize("name", ["../../canary", "{}/canary", "\udcff"])
async def test_a_name_from_an_agents_files_leads_nowhere(tmp_path, name):
    (canary := tmp_path / "canary").write_text("alive\n")
    agent = Agent(tmp_path, [name.format(tmp_path)])
    with pytest.raises(TranscriptNotSaved, match="outside its home"):
        Mirror(agent, "talk", {}, 100).growth("talk")
    (stored := Stored()).put("canary", b"")
    await stored.restore(agent)
    assert canary.exists()


def test_neither_a_sparse_file_nor_many_empty_ones_are_read(tmp_path, monkeypatch):
    agent = Agent(tmp_path, ["log.jsonl"])
    (log := agent.home / "log.jsonl").touch()
    os.truncate(log, 1 << 40)
    with pytest.raises(TranscriptTooLarge, match="bytes"):
        Mirror(agent, "talk", {}, 100).growth("talk")
    monkeypatch.setattr(jsonl, "_MAX_LINE_BYTES", 100_000)
    for read in (jsonl.forwards, jsonl.backwards):
        with pytest.raises(OSError, match="a line of more than"):
            next(read(log))
    monkeypatch.setattr(mirror, "_MAX_SANDBOX_FILES", 0)
    with pytest.raises(TranscriptTooLarge, match="files"):
        Mirror(agent, "talk", {}, 100).growth("talk")


def test_an_edit_waits_on_no_pipe(tmp_path):
    sh(tmp_path, "echo old > log.jsonl; mkfifo log.tmp pipe.jsonl")
    jsonl.replace(tmp_path / "log.jsonl", [b"new\n"])
    assert list(jsonl.forwards(tmp_path / "log.jsonl")) == [(0, b"new\n")]
    for read in (jsonl.forwards, jsonl.backwards):
        with pytest.raises(OSError, match="not a regular file"):
            next(read(tmp_path / "pipe.jsonl"))
