"""Looking at sessions, listing them, and how long they are kept."""

import time

from tests.harness import InvocationError, eventually, scaled, script
from tests.harness.faults import stay_for
from tests.harness.sessions import Session, listed, refused, unique
from tests.harness.watched import WatchedSession, succeeded


def test_status_says_where_a_turn_is_since_when_and_how_many_wait(pooled, session, live):
    live(pools={"batch": {"max_running": 0}})
    turn_id = session.start(script({"hold": "never"}), pool="batch")
    queued = {"turn_id": turn_id, "state": "queued", "pool": "batch", "handler": None}
    since = session.result(turn_id)["admitted_at_ms"]
    assert session.status()["turn"] == queued | {"since_ms": since, "held_by": "pool"}

    for _ in range(2):
        session.start(on_busy="enqueue")
    live()
    eventually(lambda: pooled.model.held("never"))
    status = session.status()
    assert since < status["turn"].pop("since_ms") <= time.time() * 1000
    assert (status["live"], status["waiting"]) == (True, 2)
    assert status["turn"] == queued | {"state": "running", "handler": "b"}
    session.call("stop")
    session.outcome(turn_id)


def test_the_list_is_filtered(session, unserved):
    prefix = unique()
    done, working, broken = (Session(session.caller, session.agent, f"{prefix}-{n}") for n in range(3))
    done.start(pool=unserved, parent_session_id=session.id)
    done.call("stop")
    working.start(pool=unserved)
    eventually(lambda: time.time() * 1000 > working.record["updated_at_ms"] + 1)
    broken.run(cwd="/no/such/directory")

    for query, found in [
        ({}, [done, working, broken]),
        ({"status": "done"}, [done]),
        ({"status": "working"}, [working]),
        ({"status": "error"}, [broken]),
        ({"pool": unserved}, [done, working]),
        ({"pool": unserved, "status": "error"}, []),
        ({"parent_session_id": session.id}, [done]),
        ({"updated_since_ms": broken.record["updated_at_ms"]}, [broken]),
    ]:
        assert listed(session, prefix=prefix, **query) == ([one.id for one in found], None), query
    for query, code, words in [
        ({"cursor": "bogus"}, "unknown_cursor", "bogus"),
        ({"cursor": "9999999999"}, "unknown_cursor", "9999999999"),
        ({"pool": "nowhere"}, "unknown_pool", "nowhere"),
        ({"limit": 0}, "invocation_failed", "limit"),
        ({"status": "asleep"}, "invocation_failed", "status"),
    ]:
        with refused(code, words):
            listed(session, **query)


def test_paging_neither_skips_nor_repeats_while_sessions_come_and_go(session, unserved):
    prefix = unique()

    def add(name):
        added = Session(session.caller, session.agent, f"{prefix}{name}", pool=unserved)
        added.start()
        added.call("stop")
        return added

    a, b, c = map(add, "abc")
    page, cursor = listed(session, prefix=prefix, limit=2)
    assert page == [a.id, b.id]
    add("a")
    for newest in (b, c):
        newest.call("sessions::delete")
    d, e, f = map(add, "def")
    page, cursor = listed(session, prefix=prefix, limit=2, cursor=cursor)
    assert page == [d.id, e.id]
    assert listed(session, prefix=prefix, limit=2, cursor=int(cursor)) == ([f.id], None)


def test_pages_end_where_the_bus_would_cut_them(fleet):
    fleet.add_relay(agents="claude", max_bus_bytes=16_384)
    caller = fleet.caller()
    sessions = [Session(caller, "claude", letter * 3000) for letter in "abcdef"]
    for session in sessions + sessions[:1] * 2:
        session.start()
        session.call("stop")
    page, cursor = listed(sessions[0])
    rest, end = listed(sessions[0], cursor=cursor)
    assert (page + rest, end) == ([session.id for session in sessions], None)
    assert sessions[0].call("events::list")["has_more"]
    assert [(event["seq"], event["session_id"]) for event in sessions[0].replay()] == [
        (seq, sessions[0].id) for seq in range(6)
    ]


def error_code(call):
    try:
        call()
    except InvocationError as error:
        return error.code
    return None


def test_events_and_outcomes_expire_after_their_turn_while_the_session_lives_on(fleet):
    fleet.add_services(agents="claude", feed_retention_seconds=1, turn_retention_seconds=scaled(3))
    session = WatchedSession(fleet.caller())

    def epoch_of_a_turn():
        reply = session.play_later({"shell": "touch file"}, {"hold": "end"}, prompt="Remember PLUM.")
        eventually(lambda: fleet.model.held("end"))
        first = eventually(session.replay)[0]
        stay_for(1.5, session.replay)
        released_at = time.monotonic()
        fleet.model.reset()
        succeeded(reply.result())
        assert first["seq"] == 0
        return first["epoch"], released_at

    old_epoch, released_at = epoch_of_a_turn()
    eventually(lambda: not session.replay())
    with refused("unknown_cursor", "expired"):
        session.call("events::list", epoch=old_epoch)
    eventually(lambda: error_code(session.turn) == "unknown_turn")
    assert time.monotonic() - released_at >= scaled(3)
    assert session.saved_files() == {"file"}
    assert epoch_of_a_turn()[0] != old_epoch
    assert session.record["turns"] == 4
