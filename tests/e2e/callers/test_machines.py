"""A session among machines: its transcript, its directory, its lock, and waiting for servers and handlers."""

import re
from pathlib import Path

import pytest

from tests.harness import eventually, script
from tests.harness.disks import paths_in
from tests.harness.faults import answers_of, home_of
from tests.harness.parts import transcript_keys
from tests.harness.sessions import ABORTED, ENDED, Session, ending, failed, subagent
from turnpike_core.store.keys import session_key


def transcript(home, native_id):
    """The conversation's files in a home, by their names within its project folder, with `~` for the home."""
    paths = (path for path in paths_in(home / ".claude" / "projects") if path.is_file())
    files = {str(path)[str(path).index(native_id) :]: path.read_bytes() for path in paths if native_id in str(path)}
    return {name: data.replace(bytes(home), b"~") for name, data in files.items()}


def test_a_session_outlives_its_handlers_disk_and_a_lost_transcript_is_named(pooled, claude, add_handlers):
    pool, first = add_handlers()
    assert claude.run("Remember PLUM", pool=pool)["handler"] == first.name
    first.kill()
    first.destroy_disk()
    reply = claude.run("Which fruit?", pool="batch")
    assert (reply["handler"], reply["result"]) == ("b", "reply 2")
    assert "Remember PLUM" in pooled.model.requests[-1].text

    assert pooled.redis.delete(transcript_keys(pooled.redis, session_key("claude", claude.id))[-1])
    for _ in range(2):
        lost = claude.run("Which fruit?", pool="default")
        assert ending(lost) == failed("transcript_lost")
        assert "new_conversation" in lost["result"]
    assert len(pooled.model.requests) == 2

    afresh = claude.run("Hello", new_conversation=True)
    assert (afresh["result"], afresh["num_turns"]) == ("reply 1", 3)
    assert claude.run(pool="batch")["result"] == "reply 2"
    assert "PLUM" not in pooled.model.requests[-1].text


def test_history_follows_the_session_between_directories(pooled, session, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    session.run("Remember PLUM", cwd=str(tmp_path / "a"))
    assert session.run(cwd=str(tmp_path / "b"), pool="batch")["result"] == "reply 2"

    raw = session.replay("raw")
    missing = session.run(cwd=str(tmp_path / "missing"))
    assert ending(missing) == failed("cwd_not_found")
    assert f'"{tmp_path / "missing"}" does not exist on handler b' in missing["result"]
    assert session.replay("raw") == raw

    assert ending(session.run(script({"shell": "pwd"}))) == ENDED
    assert session.last_output() == session.record["cwd"] == str(tmp_path / "b")
    assert "Remember PLUM" in pooled.model.requests[-1].text


def test_without_a_cwd_each_session_has_a_workspace(pooled, claude):
    claude.run(script({"shell": "touch mine; pwd"}))
    assert Path(claude.last_output()).is_relative_to(pooled.handlers["a"].data_dir / "workspaces")
    other = Session(claude.caller, **claude.fields)
    other.run(script({"shell": "ls mine"}))
    assert "No such file" in other.last_output()


def test_the_transcript_travels_with_subagents_files_and_spilled_output(pooled, claude, tmp_path):
    helper = subagent("SUBAGENT " + script({"text": "found it"}), background=False)
    native_id = claude.run(script({"shell": "seq 100000"}, helper, {"text": "ok"}))["claude_session_id"]
    on_a = transcript(home_of(pooled.handlers["a"], claude), native_id)
    assert any("subagents/" in name and b"found it" in data for name, data in on_a.items())
    assert any("tool-results/" in name and b"\n99999\n" in data for name, data in on_a.items())

    reply = claude.run(pool="batch", cwd=str(tmp_path))
    assert (ending(reply), reply["handler"], reply["claude_session_id"]) == (ENDED, "b", native_id)
    on_b = transcript(home_of(pooled.handlers["b"], claude), native_id)
    assert on_b.keys() == on_a.keys()
    assert [name for name, data in on_a.items() if not on_b[name].startswith(data)] == []


def test_busy_live_and_stop_reach_a_turn_on_another_handler(pooled, session):
    call = session.run_later(script({"hold": "never"}), pool="batch")
    eventually(lambda: pooled.model.held("never"))
    elsewhere = Session(pooled.caller(), session.agent, session.id, pool="default")
    assert elsewhere.run()["busy"]
    assert (elsewhere.status()["live"], elsewhere.status()["turn"]["handler"]) == (True, "b")
    assert elsewhere.call("stop")["stopped"]
    assert ending(call.result()) == ABORTED
    assert not elsewhere.status()["live"]
    eventually(lambda: not pooled.model.held("never"))


@pytest.mark.parametrize("moment", ["queued", "starting", "streaming", "in a tool"])
def test_a_stopped_turn_is_aborted_and_not_carried_on(request, pooled, claude, tmp_path, moment):
    claude.fields["cwd"] = str(tmp_path)
    raw, stopped_work = claude.bind("raw"), {"shell": "touch carried-on"}
    match moment:
        case "queued":
            turn = claude.start(script(stopped_work), pool=request.getfixturevalue("unserved"))
        case "starting":
            (slow := tmp_path / "slow-cli").write_text(f"#!/bin/sh\ntouch {tmp_path}/begun\nexec sleep 600\n")
            slow.chmod(0o755)
            turn = claude.start(script(stopped_work), options={"pathToClaudeCodeExecutable": str(slow)})
        case "streaming":
            endless = {"text": "word ", "chunks": 5000, "delay": 0.1, **stopped_work}
            turn = claude.start(script(endless), options={"includePartialMessages": True})
            raw.wait_for(lambda line: line.get("event", {}).get("type") == "content_block_delta")
        case _:
            turn = claude.start(script({"shell": "touch begun; sleep 600; touch carried-on"}, stopped_work))
    if moment in ("starting", "in a tool"):
        eventually((tmp_path / "begun").exists)

    assert claude.call("stop") == {"session_id": claude.id, "stopped": True}
    assert ending(claude.outcome(turn)) == ABORTED
    assert claude.record["status"] == "done"
    turn_end, agent_end = claude.events()[-2:]
    assert (turn_end["message"]["stop_reason"], agent_end["type"]) == ("aborted", "agent_end")
    assert "sleep" not in answers_of(pooled.local.strays(), "name").values()

    asked = len(pooled.model.requests)
    assert claude.run(script({"text": "next"}), pool="batch")["result"] == "next"
    assert len(pooled.model.requests) == asked + 1
    assert not (tmp_path / "carried-on").exists()


def test_services_wait_for_their_servers_and_turns_wait_for_a_handler(fleet):
    servers = {"Redis": fleet.redis_server, "NATS": fleet.nats_server, "the engine": fleet.engine}
    for server in servers.values():
        server.kill()
    config = {"claude": {"defaults": {"model": "claude-haiku-4-5", "append_system_prompt": "FROM THE FILE"}}}
    relay = fleet.add_relay(wait=False, agents="claude", config=config)
    handler = fleet.add_handler("a", wait=False, agents="claude", pool="other")

    def awaited(service):
        """The servers that it has named, with their addresses."""
        lines = re.findall(r"waiting for .*", service.log)
        return {name for name, server in servers.items() if any(name in x and f":{server.port}" in x for x in lines)}

    started = set()
    while len(started) < len(servers):
        for name in eventually(lambda: awaited(relay) - started, "the relay to say what it waits for"):
            assert not relay.is_ready()
            if name != "the engine" and not started:
                eventually(lambda: awaited(handler), "the handler to say what it waits for")
            servers[name].start()
            started.add(name)
    fleet.wait_ready()

    sessions = [Session(fleet.caller(), "claude", name) for name in ("s1", "s2")]
    turns = [session.start() for session in sessions]
    assert sessions[0].status()["turn"].items() >= {"state": "queued", "pool": "default", "handler": None}.items()
    listed = sessions[0].caller.call("claude::sessions::list")
    assert listed == {"sessions": [session.record for session in sessions], "next_cursor": None}
    assert sessions[1].call("stop")["stopped"]

    fleet.add_handler("late", agents="claude")
    assert [ending(sessions[0].outcome(turn)) for turn in turns] == [ENDED, ABORTED]
    (request,) = fleet.model.requests
    assert request["model"].startswith("claude-haiku-4-5")
    assert "FROM THE FILE" in request.text
