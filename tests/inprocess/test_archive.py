"""Compression and the archive as callers and operators meet them: a relay does both by itself."""

import re

import pytest

from tests.harness import eventually, script
from tests.harness.faults import redis_contents
from tests.harness.parts import audit
from tests.harness.sessions import ENDED, Session, ending, listed, refused
from turnpike_core.blobs import open_blobs
from turnpike_core.store.keys import session_key


def metric(relay, name):
    return float(re.search(rf"^turnpike_{re.escape(name)} (.*)$", relay.get("/metrics")[1], re.MULTILINE)[1])


def archived(session):
    eventually(lambda: session.status().get("archived"), "the session to be archived")


def blob_of(fleet, session):
    return fleet.run(fleet.deployment.store.archives.find, session_key("claude", session.id)).blob


@pytest.fixture
def blobs(fleet):
    return open_blobs(fleet.deployment.settings, fleet.deployment.broker.client)


def test_a_settled_turn_is_compressed_and_nothing_is_archived_unless_asked(fleet):
    fleet.add_services()
    session = Session(fleet.caller())
    live = session.bind()
    session.run()
    stream = fleet.key("feed", session_key("claude", session.id), "agent")
    eventually(lambda: fleet.redis.xlen(stream) == 0 and not fleet.redis.exists(fleet.key("uncompressed")))
    session.run()
    live.wait_for("agent_end", count=2)
    assert (session.replay(), "archived" in session.status()) == (live.payloads, False)
    assert metric(fleet.relays[0], 'archive_moves_total{direction="archived"}') == 0


def test_an_idle_session_is_archived_and_goes_on_as_if_it_had_not_been(fleet, blobs):
    relay, _ = fleet.add_relay(archive_after_seconds=0.3), fleet.add_handler("a")
    fleet.add_handler("b", pool="elsewhere")
    session = Session(fleet.caller())
    first = {"prompt": "PLUM " + script({"shell": "echo kept > note"}, {"text": "done"}), "turn_id": "first"}
    first["account"] = "research"
    reply, result, events, status = session.run(**first), session.result("first"), session.replay(), session.status()

    archived(session)
    assert (session.record, session.status()["last_turn"]) == (status["record"], status["last_turn"])
    assert listed(session)[0] == [session.id]
    assert (metric(relay, "archived_sessions"), metric(relay, "archived_bytes") > 0) == (1, True)
    assert session.run(**first) == reply
    archived(session)
    assert session.result("first") == result
    archived(session)
    assert session.replay() == events
    archived(session)
    assert ending(session.run(script({"shell": "cat note"}, {"text": "done"}), pool="elsewhere")) == ENDED
    assert (session.last_output(), "PLUM" in fleet.model.requests[-1].text) == ("kept", True)
    assert metric(relay, 'archive_moves_total{direction="woken"}') >= 4

    archived(session)
    used = audit(fleet.redis, fleet.key() + ":").blobs
    assert fleet.run(blobs.exists, blob_of(fleet, session))
    session.call("sessions::delete")
    assert not [name for name in used if fleet.run(blobs.exists, name)]
    assert session_key("claude", session.id) not in repr(redis_contents(fleet.redis, fleet.key("*")))
    assert (metric(relay, "archived_sessions"), metric(relay, "archived_bytes")) == (0, 0)


def test_a_lost_archive_is_named_to_the_caller_and_counted(fleet, blobs):
    relay, _ = fleet.add_relay(archive_after_seconds=0.1), fleet.add_handler("a")
    (session := Session(fleet.caller())).run()
    archived(session)
    fleet.run(blobs.delete, blob := blob_of(fleet, session))
    with refused("archive_lost", session.id, blob):
        session.run()
    assert metric(relay, 'relay_archive_failures_total{work="waking"}') == 1


def test_events_leave_the_blob_store_too_when_their_retention_ends(fleet, blobs, monkeypatch):
    monkeypatch.setattr("turnpike_core.store.archives._SPARE_LEASES", 0)
    fleet.add_relay(archive_after_seconds=0.1)
    fleet.add_handler("a")
    (session := Session(fleet.caller())).run()
    archived(session)
    with_events, feed = blob_of(fleet, session), f"feed:{session_key('claude', session.id)}"
    fleet.redis.zadd(fleet.key("lifetimes"), dict.fromkeys([feed, f"{feed}:raw", f"{feed}:agent"], 0))
    eventually(lambda: not fleet.run(blobs.exists, with_events))
    archived(session)
    assert session.replay() == []
