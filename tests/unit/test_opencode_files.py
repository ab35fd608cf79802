"""An OpenCode conversation's log and folder, without the CLI."""

import os
import resource

import pytest

from turnpike_core.agents.opencode.contract import OpenCodeConfig
from turnpike_core.errors import InvalidRequest, TranscriptLost
from turnpike_functions.agents.opencode import log
from turnpike_functions.agents.opencode.bare import BareOpenCode
from turnpike_functions.agents.opencode.home import MAX_OUTPUT_BYTES, Folder
from turnpike_functions.agents.opencode.log import Log

SESSION = {"type": "session", "id": "ses_1"}


@pytest.fixture
def folder(tmp_path):
    (folder := Folder.of(tmp_path, "ses_1")).open()
    return folder


def call(status, output=""):
    return {"type": "part", "id": "prt_1", "data": {"state": {"status": status, "metadata": {"output": output}}}}


def test_a_command_that_prints_for_long_does_not_make_the_log_grow(folder):
    (writer := Log(folder.log, "ses_1", {})).append([SESSION, call("running")])
    size = folder.log.stat().st_size
    writer.append([call("running", "more") | {"time_updated": None}])
    assert folder.log.stat().st_size == size

    writer.append([call("completed", "all")])
    assert log.read(folder.log, "ses_1")["prt_1"] == call("completed", "all")
    writer.append([{"type": "deleted", "id": "prt_1"}])
    assert log.read(folder.log, "ses_1") == {"ses_1": SESSION}


def test_a_write_that_the_disk_cuts_short_can_be_repeated(folder):
    (writer := Log(folder.log, "ses_1", {})).append([SESSION])
    large, limits = call("completed", "x" * 2**21), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writer.append([large])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.append([large])
    assert log.read(folder.log, "ses_1")["prt_1"] == large


def test_a_pipe_in_the_logs_place_holds_up_no_write(folder):
    os.mkfifo(folder.log)
    with pytest.raises(OSError, match="No such device"):
        Log(folder.log, "ses_1", {}).append([SESSION])


@pytest.mark.parametrize("text", ["", '{"type":"session","id":"ses_2"}\n', '{"type":"session","id":"ses_1"}\njunk\n'])
def test_a_foreign_or_damaged_log_is_no_fresh_start(folder, text):
    folder.log.write_text(text)
    with pytest.raises(TranscriptLost, match="new_conversation"):
        log.read(folder.log, "ses_1")


def test_only_finished_outputs_of_a_bounded_size_travel(folder):
    Log(folder.log, "ses_1", {}).append([SESSION])
    for name, size in {"tool_small": 1, "tool_huge": MAX_OUTPUT_BYTES + 1, "tool_running": 1}.items():
        with (folder.live_outputs / name).open("wb") as file:
            file.truncate(size)
    assert [folder.keep_output(folder.live_outputs / name) for name in ("tool_small", "tool_huge")] == [True, False]
    assert [name.rpartition("/")[2] for name in folder.transcript_files()] == ["conversation.jsonl", "tool_small"]


@pytest.mark.parametrize("native_id", ["", "..", "ses_1/../..", "ses_1\n"])
def test_an_odd_id_names_no_folder(tmp_path, native_id):
    assert Folder.of(tmp_path, native_id) is None


def test_an_export_to_a_home_without_a_usable_database_says_so(folder):
    bare = BareOpenCode(folder.home, {})
    with pytest.raises(OSError, match="has no database"):
        bare.deliver(folder, "ses_1", "")
    (folder.home / "opencode" / "opencode.db").write_text("junk" * 100)
    with pytest.raises(OSError, match="cannot be used"):
        bare.collect(folder, "ses_1")


def test_the_approval_gate_is_refused_by_name():
    with pytest.raises(InvalidRequest, match="approval_gate"):
        OpenCodeConfig.parse({"approval_gate": True})
