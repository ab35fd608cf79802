"""How long Redis keeps things, and handlers of two versions on one Redis."""

import sys

from tests.harness import InvocationError, eventually, scaled
from tests.harness.faults import stay_for
from tests.harness.sessions import AGENTS, refused
from tests.harness.watched import WatchedSession, succeeded

NEXT_VERSION = "import turnpike_core.store.keys as keys; keys.FORMAT += 1; import turnpike_cli.__main__"


def error_code(call):
    try:
        call()
    except InvocationError as error:
        return error.code
    return None


def test_feeds_turns_and_sessions_each_expire_in_their_time_and_an_expired_session_says_so(fleet):
    retention = {"feed": 1, "turn": 3, "session": 5}
    _, handler = fleet.add_services(
        agents="claude", **{f"{kind}_retention_seconds": scaled(seconds) for kind, seconds in retention.items()}
    )
    caller = fleet.caller()
    session, busy = WatchedSession(caller), WatchedSession(caller)
    busy.succeed(prompt="Remember PEAR.")
    busy.begin({"hold": "longer than any retention"})
    session.succeed({"shell": "touch file"}, prompt="Remember PLUM.")
    old_epoch = session.collected.wait_for("agent_end") and session.collected.payloads[0]["epoch"]

    eventually(lambda: not session.replay())
    succeeded(session.ended())
    with refused("unknown_cursor", "expired"):
        session.call("events::list", epoch=old_epoch)
    eventually(lambda: error_code(session.turn) == "unknown_turn")
    assert session.saved_files() == {"file"}

    status = eventually(lambda: (status := session.status()).get("expired") and status)
    assert (status["live"], status["record"]) == (False, None)
    for ask in (session.play, session.replay, session.saved_files):
        with refused("session_expired", session.id, "new_conversation"):
            ask()
    assert [record["session_id"] for record in caller.call("claude::sessions::list")["sessions"]] == [busy.id]
    assert fleet.redis.keys(f"*{session.key}*") == [f"turnpike:session:{session.key}".encode()]
    eventually(lambda: not list(handler.directory.rglob(f"*{session.key}*")), "the handler to drop its copy")

    assert session.succeed(new_conversation=True)["result"] == "reply 1"
    assert session.collected.wait_for("agent_end", count=2)
    assert session.collected.payloads[-1]["epoch"] != old_epoch
    fleet.model.release("longer than any retention")
    assert succeeded(busy.ended())["result"] == "reply 2"


def upgrade(service):
    service.stop()
    service.command = [sys.executable, "-c", NEXT_VERSION, service.role]
    service.start()


def test_a_handler_that_is_too_old_for_a_turn_leaves_it_to_another(fleet):
    relay, old = fleet.add_services(handlers=["old"], agents="claude", slots=1)
    caller, old_relay = fleet.caller(), relay.command
    session, other = WatchedSession(caller), WatchedSession(caller)
    session.succeed(prompt="Remember PLUM.")

    upgrade(relay)
    session.begin()
    eventually(lambda: "newer format" in old.log)
    relay.stop()
    relay.command = old_relay
    relay.start()
    assert other.succeed()["handler"] == "old"  # the turn that it cannot take is not in the way
    assert (session.turn()["state"], session.turn()["phases_ms"]["starting"]) == ("queued", 0)

    new = fleet.add_handler("new", wait=False, agents="claude")
    new.kill()
    upgrade(new)
    assert succeeded(session.ended())["handler"] == "new"
    assert "PLUM" in fleet.model.requests[-1].text

    # The old relay admits this turn in the old format, but its session has been written in the new one.
    new.stop()
    session.begin()
    stay_for(1.5, lambda: session.turn()["state"] == "queued")
    new.start()
    assert succeeded(session.ended())["handler"] == "new"


def test_handlers_run_the_pinned_clis_whatever_is_on_their_path(fleet, tmp_path):
    for agent in AGENTS:
        (tmp_path / agent).write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / agent).chmod(0o755)
    fleet.add_services(env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    caller = fleet.caller()
    for agent in AGENTS:
        WatchedSession(caller, agent).succeed()
