"""Deleting sessions, and what handlers keep of them."""

import asyncio
import json
from contextlib import suppress

import nats
from nats.js.errors import NotFoundError

from tests.harness import eventually, script
from tests.harness.disks import contents, paths_in
from tests.harness.sessions import MAY_RUN_COMMANDS, Session, listed, refused, subagent, unique
from turnpike_core.store.keys import session_key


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
