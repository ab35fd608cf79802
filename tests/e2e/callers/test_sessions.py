"""Looking at sessions, listing them and deleting them."""

import asyncio
import json
import time
from contextlib import suppress

import nats
from nats.js.errors import NotFoundError

from tests.harness import eventually, script
from tests.harness.disks import contents, paths_in
from tests.harness.sessions import MAY_RUN_COMMANDS, Session, refused, subagent, unique
from turnpike_core.config.settings import Settings
from turnpike_core.contract.turns import Record
from turnpike_core.store import Store
from turnpike_core.store.keys import session_key
from turnpike_core.store.transcripts import TranscriptChange


def listed(session, **query):
    page = session.caller.call(f"{session.agent}::sessions::list", query)
    return [record["session_id"] for record in page["sessions"]], page["next_cursor"]


def test_status_says_where_a_turn_is_since_when_and_how_many_wait(pooled, session, live):
    live(pools={"batch": {"max_running": 0}})
    turn_id = session.start(script({"hold": "never"}), pool="batch")
    queued = {"turn_id": turn_id, "state": "queued", "pool": "batch", "handler": None}
    since = session.result(turn_id)["admitted_at_ms"]
    assert session.status()["turn"] == queued | {"since_ms": since}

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


def test_a_bare_list_has_ten_thousand_sessions_and_a_cursor(fleet):
    async def store_sessions():
        async with Store.open(Settings(redis_url=fleet.redis_server.url)) as store:
            for name in names:
                await store.sessions.bring_in("claude", Record(session_id=name), TranscriptChange(), None)

    names = [f"s{n}" for n in range(10_003)]
    fleet.add_relay(wait=False, agents="claude")
    asyncio.run(store_sessions())
    fleet.wait_ready()
    session = Session(fleet.caller())
    page, cursor = listed(session)
    assert page == names[:10_000]
    assert listed(session, cursor=cursor) == (names[10_000:], None)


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


def redis_keys_with(client, *needles):
    read = {
        b"hash": client.hgetall,
        b"string": client.get,
        b"set": client.smembers,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"zset": lambda key: client.zrange(key, 0, -1),
        b"stream": client.xrange,
        b"none": lambda key: None,
    }
    held = {key: repr((key, read[client.type(key)](key))) for key in client.scan_iter(count=1000)}
    return [key for key, text in held.items() if any(needle in text for needle in needles)]


def files_with(handlers, *needles):
    found = contents(path for handler in handlers for path in paths_in(handler.directory))
    return [path for path, data in found if any(needle.encode() in bytes(path) + data for needle in needles)]


def blob_bytes(fleet):
    async def ask():
        async with await nats.connect(fleet.settings["nats_url"]) as client:
            with suppress(NotFoundError):
                return (await client.jetstream().stream_info("OBJ_turnpike-blobs")).state.bytes
            return 0

    return asyncio.run(ask())


def test_delete_leaves_nothing_in_redis_the_blobs_the_handlers_or_the_console(pooled, session, repos):
    marker, blobs_before = unique("MARKER"), blob_bytes(pooled)
    steps = [{"shell": f"echo {marker} > note; git add note; git commit -m {marker}; yes {marker} | head -n 9000"}]
    if session.agent == "claude":
        steps.append(subagent(marker, background=False))
    first = session.run(script(*steps, {"text": marker}), workspace={"repo": repos.create("app", {"a": "a"})})
    session.run(marker, new_conversation=True)
    last = session.start(script({"shell": "cat note"}, {"hold": "go", "text": marker}), pool="batch")
    dropped = session.start(marker, on_busy="enqueue")
    session.call("stop", turn_id=dropped)
    with refused("session_busy", "stop it first"):
        session.call("sessions::delete")
    pooled.model.release("go")
    assert session.outcome(last)["result"] == marker

    def mirrored():
        scopes = (f"{session.agent}_sessions", f"{session.agent}_turns")
        return json.dumps([session.caller.call("state::get", {"scope": scope, "key": session.id}) for scope in scopes])

    # Transcripts and snapshots are compressed, so they are looked for by their names too.
    handlers, needles = [pooled.handlers[name] for name in "ab"], (marker, session_key(session.agent, session.id))
    assert redis_keys_with(pooled.redis, marker)
    assert all(files_with([handler], marker) for handler in handlers)
    assert blob_bytes(pooled) > blobs_before
    eventually(lambda: session.id in mirrored())

    assert session.call("sessions::delete") == {"session_id": session.id, "deleted": True}
    assert redis_keys_with(pooled.redis, session.id, *needles) == []
    assert blob_bytes(pooled) == blobs_before
    assert mirrored() == "[null, null]"

    def disks_are_clean():
        assert files_with(handlers, *needles) == []
        return True

    eventually(disks_are_clean)
    for turn_id in (first["turn_id"], last, dropped):
        with refused("unknown_turn"):
            session.result(turn_id)
    assert (session.record, listed(session, prefix=session.id)) == (None, ([], None))
    assert not session.call("sessions::delete")["deleted"]

    afresh = session.run(script({"shell": "cat note"}), pool="batch")
    assert (afresh["result"], "No such file" in session.last_output()) == ("reply 2", True)
    assert marker not in pooled.model.requests[-1].text


def test_a_handler_that_missed_a_delete_catches_up_when_it_starts(claude, add_handlers):
    pool, handler = add_handlers()
    claude.run(marker := unique("MARKER"), pool=pool)
    handler.kill()
    claude.call("sessions::delete")
    assert files_with([handler], marker)
    handler.start()
    eventually(lambda: not files_with([handler], marker))


def test_a_full_cache_lets_go_of_the_least_used_session_which_still_resumes(caller, add_handlers):
    pool, handler = add_handlers(max_cache_bytes="3MiB")
    old, new = (Session(caller, pool=pool, **MAY_RUN_COMMANDS) for _ in range(2))
    for session in (old, new):
        session.run(script({"shell": f"yes {session.id} | head -c 2000000 > large"}))
    eventually(lambda: not files_with([handler], session_key("claude", old.id)))
    assert files_with([handler], session_key("claude", new.id))
    assert old.run(script({"shell": "head -n 1 large"}))["result"] == "reply 4"
    assert old.last_output() == old.id
