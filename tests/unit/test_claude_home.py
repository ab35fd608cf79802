import json
import os
import subprocess
import uuid

from turnpike_functions.agents.claude.home import Home


def test_tidying_takes_abandoned_plugin_files_and_spares_those_being_written(tmp_path):
    (store := tmp_path / "plugins" / "store").mkdir(parents=True)
    for name in ("kept.json", "kept.json.tmp.old", "kept.json.tmp.new"):
        (store / name).touch()
        if not name.endswith("new"):
            os.utime(store / name, (0, 0))
    Home(tmp_path, tmp_path / "workspaces").tidy(1, tmp_path / "scratch", [])
    assert sorted(path.name for path in store.iterdir()) == ["kept.json", "kept.json.tmp.new"]


def conversation(home, *entries):
    native_id = str(uuid.uuid4())
    (folder := home / "projects" / "-work" / native_id).mkdir(parents=True)
    folder.with_suffix(".jsonl").write_text("".join(json.dumps(e, separators=(",", ":")) + "\n" for e in entries))
    return native_id, folder


def test_a_conversation_takes_its_own_plans_and_not_those_that_a_tool_names_or_shared_notes(tmp_path):
    native_id, _ = conversation(tmp_path, {"slug": "own", "input": {"slug": "other"}}, {"slug": "../escape"})
    for name in ("plans/own.md", "plans/own-agent-1.md", "plans/other.md", "escape.md", "projects/-work/memory/a.md"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    home = Home(tmp_path, tmp_path / "workspaces")
    assert home.transcript_files(native_id)[1:] == ["plans/own-agent-1.md", "plans/own.md"]
    home.forget(native_id)
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == ["a.md", "escape.md", "other.md"]


def test_what_an_agents_commands_leave_among_its_files_breaks_neither_listing_nor_forgetting(tmp_path):
    native_id, folder = conversation(tmp_path, {})
    subprocess.run(["mkdir", "-p", "d/" * 1100], cwd=folder, check=True)
    os.mkfifo(folder / "fifo")
    (folder / "link").symlink_to(tmp_path)
    (folder / os.fsdecode(b"\xff")).touch()
    (folder / "output.txt").touch()
    home = Home(tmp_path, tmp_path / "workspaces")
    assert home.transcript_files(native_id)[1:] == [f"projects/-work/{native_id}/output.txt"]
    home.forget(native_id)
    assert list((tmp_path / "projects").iterdir()) == []
