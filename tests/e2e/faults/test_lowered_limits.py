"""Each limit can be set, and what oversteps it gets an error that names it, while others carry on."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import eventually, scaled, script
from tests.harness.faults import site_fixtures
from tests.harness.sessions import AGENTS
from tests.harness.watched import failure
from turnpike_core.values.units import MiB
from turnpike_dev.services import settings_environment

pytestmark = pytest.mark.xdist_group("lowered-limits")

BUS_BYTES = 1_000_000
OLD_SDK_PYTHON = Path(__file__).parents[3] / ".tools/python-sdk/bin/python"
OLD_SDK_CALLER = """
import json, os, sys
from iii import InitOptions, register_worker
options = InitOptions(otel={"enabled": False}, enable_metrics_reporting=False)
call = {"function_id": "claude::run", "payload": json.loads(sys.argv[2]), "timeout_ms": int(sys.argv[3])}
print(json.dumps(register_worker(sys.argv[1], options).trigger(call)), flush=True)
os._exit(0)
"""
LONG_ANSWER = {"text": "0123456 ", "repeat": 150_000}


def prepare(fleet):
    fleet.add_services(max_bus_bytes=BUS_BYTES, max_line_bytes="2MiB", max_transcript_bytes="8MiB")


module_fleet, site = site_fixtures(prepare)


def test_replies_and_events_over_the_bus_limit_are_cut_down_marked_and_kept_whole(site, tmp_path):
    session, whole = site.session(), LONG_ANSWER["text"] * LONG_ANSWER["repeat"]
    for reply in (session.succeed(LONG_ANSWER), session.turn()["outcome"]):
        assert BUS_BYTES / 4 < len(reply["result"]) < BUS_BYTES
        assert whole.startswith(reply["result"])
    assert session.turn()["truncated"]

    session.collected.wait_for("agent_end")
    eventually(lambda: site.caller.stream("agent::events", session.id)[-1]["type"] == "agent_end")
    for frames in (session.collected.events, site.caller.stream("agent::events", session.id)):
        assert [frame["type"] for frame in frames] == ["message_complete", "turn_end", "agent_end"]
        assert all(frame["truncated"] and frame["original_bytes"] > len(whole) for frame in frames)
    page = session.call("events::list")
    assert (page["truncated"], page["next_seq"], page["has_more"]) == (True, 1, True)

    tail = [sys.executable, "-m", "turnpike_cli", "tail", session.id, "--json"]
    printed = subprocess.check_output(tail, cwd=tmp_path, env=settings_environment(site.fleet.settings))
    assert json.loads(printed.splitlines()[1])["event"]["message"]["content"][0]["text"] == whole


@pytest.mark.tools
def test_an_old_sdk_that_drops_its_socket_at_1_mib_gets_its_reply(site, tmp_path):
    request = json.dumps({"prompt": script(LONG_ANSWER), "iii_context": False})
    command = [OLD_SDK_PYTHON, "-c", OLD_SDK_CALLER, site.fleet.engine.url, request, str(int(scaled(60_000)))]
    printed = subprocess.check_output(command, env={"HOME": str(tmp_path), "OTEL_ENABLED": "false"})
    reply = json.loads(printed.splitlines()[-1])
    assert (reply["stop_reason"], reply["truncated"], reply["original_bytes"] > MiB) == ("end", True, True)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_line_over_the_limit_fails_its_turn_by_name_and_the_session_goes_on(site, agent):
    session = site.session(agent)
    session.succeed(prompt="Remember PLUM.")
    assert "max_line_bytes" in failure(session.play({"text": "0123456 ", "repeat": 270_000}), "line_too_long")
    session.succeed(prompt="Which fruit?")
    assert "PLUM" in site.model.requests[-1].text


def test_a_transcript_over_the_limit_fails_that_session_alone_until_it_starts_afresh(site):
    session, neighbour = site.session(), site.session()
    neighbour.begin({"hold": "neighbour"})
    session.succeed({"shell": "touch kept"})
    (path,) = site.fleet.handlers["a"].home.glob(f".claude/projects/*/{session.record['claude_session_id']}.jsonl")
    reply = session.play({"shell": f"""yes '{{"type":"padding"}}' | head -n 500000 >> {path}"""})
    assert "max_transcript_bytes is 8388608" in failure(reply, "transcript_too_large")
    site.model.release("neighbour")
    assert neighbour.ended()["result"] == "reply 1"
    assert session.succeed(new_conversation=True)["result"] == "reply 1"
    assert session.saved_files() == {"kept"}
