"""Messages for a live turn: each reaches the model once, or becomes the next turn."""

import re

import pytest

from tests.harness import eventually, script
from tests.harness.sessions import ABORTED, ENDED, Session, ending, refused, unique
from turnpike_core.store.keys import turn_key


def heard(request):
    return re.findall(r"ASIDE (\w+)", request.text)


def sent(session):
    return [(frame["message_id"], frame["text"]) for frame in session.events() if frame["type"] == "steering_sent"]


def busy(fleet, session, *then, **fields):
    """Start a turn whose model holds its first request. Returns the turn's id, and what releases the model."""
    turn_id = session.start(script({"hold": (hold := unique()), "shell": "true"}, *then), **fields)
    eventually(lambda: fleet.model.held(hold))
    return turn_id, lambda: fleet.model.release(hold)


def steer(fleet, session, word, **fields):
    """Returns the message's id, once the agent has been given it."""
    turn_id = session.start(f"ASIDE {word}", on_busy="steer", **fields)
    eventually(lambda: f"ASIDE {word}" in fleet.model.messages)
    return turn_id


def test_a_message_joins_the_live_turn_once_however_often_it_is_sent(pooled, session):
    turn_id, release = busy(pooled, session, {"hold": "last", "text": "done"})
    later = session.start("later", on_busy="enqueue")
    message = {"prompt": "ASIDE first", "on_busy": "steer", "turn_id": unique()}
    held_call = session.run_later(**message)
    eventually(lambda: pooled.model.messages)
    assert session.start(**message) == message["turn_id"]
    second = steer(pooled, session, "second")
    assert [turn["turn_id"] for turn in session.status()["waiting_turns"]] == [message["turn_id"], second, later]

    release()
    eventually(lambda: session.status()["waiting"] == 1)
    assert (session.result(second)["state"], held_call.done()) == ("running", False)
    session.start(**message)
    pooled.model.release("last")
    outcome = session.outcome(turn_id)
    assert held_call.result() == session.outcome(second) == session.run(**message) == outcome
    assert (outcome["result"], ending(session.outcome(later))) == ("done", ENDED)
    assert heard(pooled.model.requests[-1]) == ["first", "second"]
    assert sent(session) == [(message["turn_id"], "ASIDE first"), (second, "ASIDE second")]
    assert session.frame_types()[:3] == ["steering_sent", "steering_sent", "function_execution_start"]
    assert [turn["turn_id"] for turn in session.call("turns::list")["turns"]] == [turn_id, later]
    assert len(session.fork(after_turn_id=second).call("turns::list")["turns"]) == 1
    with refused("turn_conflict"):
        session.run(**message | {"prompt": "another"})

    session.call("sessions::delete")
    assert not pooled.redis.exists(pooled.key("turn", turn_key(session.agent, second)))


def test_with_no_live_turn_it_is_an_ordinary_turn_and_a_queued_turn_gets_it_with_its_prompt(
    pooled, claude, add_handlers, live
):
    assert claude.run("ASIDE alone", on_busy="steer", turn_id=(own := unique()))["turn_id"] == own
    live(pools={(pool := unique("pool")): {}})
    turn_id = claude.start(script({"hold": "go", "shell": "true"}), pool=pool)
    message = claude.start("ASIDE early", on_busy="steer")
    add_handlers(pool=pool)
    eventually(lambda: pooled.model.messages)
    pooled.model.release("go")
    assert claude.outcome(message)["turn_id"] == turn_id
    assert heard(pooled.model.requests[-1]) == ["alone", "early"]


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("on_crash", ["continue", "fail"])
def test_a_lost_handler_neither_loses_nor_repeats_a_message(
    pooled, claude, add_handlers, steady_relay, on_crash, is_saved
):
    pool, first = add_handlers()
    turn_id, release = busy(pooled, claude, {"hold": "last", "text": "done"}, pool=pool, on_crash=on_crash)
    eventually(lambda: pooled.redis.hget(pooled.key("turn", turn_key("claude", turn_id)), "resumable"))
    messages = [steer(pooled, claude, word) for word in ("one", "two")]
    if is_saved:
        release()
        eventually(lambda: claude.status()["waiting"] == 0)
    first.kill()
    pooled.model.messages.clear()
    pooled.lose_lease("claude", turn_id)
    add_handlers(pool=pool)
    if on_crash == "continue" and not is_saved:
        eventually(lambda: len(pooled.model.messages) == 2)
    release()
    pooled.model.release("last")

    joined = turn_id if is_saved or on_crash == "continue" else messages[0]
    assert claude.outcome(messages[0])["turn_id"] == joined
    claude.outcome(messages[1])
    claude.run("ASIDE three")
    assert heard(pooled.model.requests[-1]) == ["one", "two", "three"]
    if on_crash == "continue":  # The first handler may have been lost before it stored its frames.
        assert sent(claude)[-2:] == list(zip(messages, ("ASIDE one", "ASIDE two"), strict=True))


@pytest.mark.parametrize("how", ["session", "turn", "message", "interrupt"])
def test_a_stop_ends_a_message_with_its_turn(pooled, claude, how):
    claude.run()
    turn_id, _ = busy(pooled, claude)
    message = steer(pooled, claude, "late")
    if how == "interrupt":
        claude.run(on_busy="interrupt")
    else:
        assert claude.call("stop", turn_id={"turn": turn_id, "message": message}.get(how))["stopped"]
    outcome = claude.outcome(message)
    assert (ending(outcome), outcome["turn_id"]) == (ABORTED, turn_id)
    assert (claude.status()["live"], claude.frame_types().count("agent_end")) == (False, 2 + (how == "interrupt"))
    assert not any(map(heard, pooled.model.requests))


def test_a_lost_nudge_only_delays_a_message(pooled, claude, add_handlers, monkeypatch):
    async def deaf(*_):
        pass

    monkeypatch.setattr("turnpike_core.broker.Broker.hear_nudges", deaf)
    pool, _ = add_handlers(lease_seconds=3)
    turn_id, release = busy(pooled, claude, pool=pool)
    message = steer(pooled, claude, "slow")
    release()
    assert claude.outcome(message)["turn_id"] == turn_id


def test_pis_own_functions_use_the_same_inbox_and_reply_as_the_stock_workers_do(fleet):
    fleet.add_services(agents="pi")
    session = Session(fleet.caller(), "pi")
    idle = {"session_id": session.id, "reason": "no live run"}
    assert session.call("steer", prompt="ASIDE none") == idle | {"steered": False}
    assert session.call("follow_up", prompt="ASIDE none") == idle | {"queued": False}
    assert session.record is None

    turn_id, release = busy(fleet, session, {"text": "first"}, {"text": "second"})
    assert session.call("follow_up", prompt="ASIDE afterwards") == {"session_id": session.id, "queued": True}
    assert session.call("steer", prompt="ASIDE soon") == {"session_id": session.id, "steered": True}
    eventually(lambda: len(fleet.model.messages) == 2)
    release()
    assert session.outcome(turn_id)["result"] == "second"
    assert list(map(heard, fleet.model.requests)) == [[], ["soon"], ["soon", "afterwards"]]
    assert not session.status()["live"]


def test_what_cannot_steer_is_refused_by_name(fleet):
    fleet.add_relay(agents="claude,opencode", max_waiting=1)
    claude, opencode = Session(caller := fleet.caller()), Session(caller, "opencode")
    with refused("cannot_steer", "OpenCode"):
        opencode.start(on_busy="steer")
    for field, value in (("files", [{"path": "a", "text": ""}]), ("new_conversation", True)):
        with refused("cannot_steer", field):
            claude.start(on_busy="steer", **{field: value})
    with refused("cannot_steer", "task"):
        claude.call("task", task="hi", on_busy="steer")
    assert claude.record is opencode.record is None

    turn_id = claude.start()
    fleet.redis.hset(name := fleet.key("turn", turn_key("claude", turn_id)), "steered", 1000)
    with refused("queue_full", "1000 times"):
        claude.start(on_busy="steer")
    fleet.redis.hdel(name, "steered")
    claude.start(on_busy="steer")
    with refused("queue_full", "max_waiting"):
        claude.start(on_busy="steer")


def test_what_was_left_out_of_a_message_shows_in_the_turns_warnings(pooled, claude):
    turn_id, release = busy(pooled, claude)
    content = [{"type": "text", "text": "ASIDE listen"}, {"type": "audio"}]
    claude.call("start", messages=[{"role": "user", "content": content}], on_busy="steer")
    eventually(lambda: pooled.model.messages)
    release()
    assert [warning["code"] for warning in claude.outcome(turn_id)["warnings"]] == ["input_not_delivered"]
