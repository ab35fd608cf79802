"""Prompts sent to a busy session, and what a stop does to them."""

import re

import pytest

from tests.harness import eventually, scaled, script
from tests.harness.sessions import ABORTED, ENDED, ending, refused, unique
from turnpike_core.store.keys import turn_key

NEVER = script({"hold": "never"})


def prompts(request):
    return re.findall(r"PROMPT (\w+)", request.text)


# Codex gets fewer, since each of its turns starts a process.
@pytest.mark.parametrize(("session", "count"), [("claude", 50), ("codex", 9)], indirect=["session"])
def test_enqueued_prompts_are_one_conversation_though_a_handler_dies(pooled, session, add_handlers, count):
    pool, *handlers = add_handlers(3, agents=session.agent, lease_seconds=scaled(2))
    alive = {handler.name: handler for handler in handlers}
    third = count // 3
    holds = {third: script({"hold": "die"}), 2 * third: script({"hold": "leave"})}
    session.fields |= {"pool": pool, "on_busy": "enqueue", "on_crash": "continue"}
    turns = [session.start(f"PROMPT {n} {holds.get(n, '')}") for n in range(count)]

    def handler_at(hold):
        eventually(lambda: pooled.model.held(hold), timeout=90)
        return alive.pop(session.status()["turn"]["handler"])

    dying = handler_at("die")
    assert session.status()["waiting"] == count - third - 1
    stored = f"turnpike:turn:{turn_key(session.agent, turns[third])}"
    eventually(lambda: pooled.redis.hexists(stored, "resumable"), "the turn's first checkpoint")
    dying.kill()
    eventually(lambda: not pooled.model.held("die"))
    pooled.model.release("die")
    leaving = handler_at("leave")
    leaving.terminate()
    eventually(lambda: not leaving.is_ready())
    pooled.model.release("leave")

    replies = [session.outcome(turn) for turn in turns]
    assert [(ending(reply), reply["result"]) for reply in replies] == [(ENDED, f"reply {n + 1}") for n in range(count)]
    assert {reply["handler"] for reply in replies} == {handler.name for handler in handlers}
    assert prompts(pooled.model.requests[-1]) == [str(n) for n in range(count)]
    answers = [frame["message"]["content"][0]["text"] for frame in session.events() if frame["type"] == "turn_end"]
    assert answers == [reply["result"] for reply in replies]


def test_the_turns_that_wait_behind_a_live_one_are_bounded(pooled, session, unserved):
    limit = pooled.settings["max_waiting"]
    turns = [session.start(pool=unserved, on_busy="enqueue") for _ in range(1 + limit)]
    with refused("queue_full", session.id, "max_waiting"):
        session.start(on_busy="enqueue")
    assert session.status()["waiting"] == limit

    turns.append(urgent := session.start(on_busy="interrupt"))
    assert session.status()["turn"]["turn_id"] == urgent
    assert session.call("stop")["stopped"]
    assert {ending(session.outcome(turn)) for turn in turns} == {ABORTED}
    assert [frame["type"] for frame in session.events()] == ["turn_end", "agent_end"] * len(turns)
    assert not session.status()["live"]


def test_an_interrupt_stops_the_live_turn_and_goes_before_those_that_wait(pooled, session):
    live = session.run_later(f"PROMPT first {NEVER}")
    eventually(lambda: pooled.model.held("never"))
    waiting = session.start("PROMPT waiting", on_busy="enqueue")
    assert ending(session.run("PROMPT urgent", on_busy="interrupt")) == ENDED
    assert (ending(live.result()), ending(session.outcome(waiting))) == (ABORTED, ENDED)
    assert prompts(pooled.model.requests[-1]) == ["first", "urgent", "waiting"]


def test_an_interrupt_supersedes_one_that_has_not_begun(pooled, claude):
    live = claude.start(NEVER)
    eventually(lambda: pooled.model.held("never"))
    pooled.handlers["a"].freeze()  # so that the live turn is slow to stop
    try:
        early, late = (claude.start(f"PROMPT {name}", on_busy="interrupt") for name in ("early", "late"))
    finally:
        pooled.handlers["a"].thaw()
    assert [ending(claude.outcome(turn)) for turn in (live, early, late)] == [ABORTED, ABORTED, ENDED]
    assert prompts(pooled.model.requests[-1]) == ["late"]


def test_a_stop_with_a_turn_id_hits_that_turn_alone(pooled, session):
    first = session.start(NEVER)
    dropped, last = (
        session.start(prompt, on_busy="enqueue", model=model)
        for prompt, model in (("PROMPT dropped", "unused"), (script({"hold": "go"}), None))
    )
    eventually(lambda: pooled.model.held("never"))
    assert session.call("stop", turn_id=dropped)["stopped"]
    assert ending(session.outcome(dropped)) == ABORTED
    status = session.status()
    assert (status["turn"]["turn_id"], status["waiting"], status["record"]["status"]) == (first, 1, "working")

    assert session.call("stop", turn_id=first)["stopped"]
    eventually(lambda: pooled.model.held("go"))
    late = session.call("stop", turn_id=first)
    assert (late["stopped"], late["reason"]) == (False, "no live run")
    with refused("unknown_turn", "no-such-turn"):
        session.call("stop", turn_id="no-such-turn")
    with refused("unknown_turn", last):
        session.call("stop", session_id=unique(), turn_id=last)

    pooled.model.release("go")
    assert [ending(session.outcome(turn)) for turn in (first, last)] == [ABORTED, ENDED]
    assert (prompts(pooled.model.requests[-1]), session.record["model"]) == ([], "")
