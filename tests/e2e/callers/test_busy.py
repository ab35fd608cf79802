"""Prompts sent to a real agent's busy session, and to a full queue."""

import re

import pytest

from tests.harness import eventually, scaled, script
from tests.harness.examples import examples
from tests.harness.sessions import ABORTED, ENDED, Session, ending, refused
from turnpike_core.store.keys import turn_key

NEVER = script({"hold": "never"})


def prompts(request):
    return re.findall(r"PROMPT (\w+)", request.text)


# Codex gets fewer, since each of its turns starts a process.
@pytest.mark.parametrize(("session", "count"), [("claude", examples(50, least=9)), ("codex", 9)], indirect=["session"])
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


def test_a_full_queue_refuses_a_turn_by_name(claude, live):
    live(pools={"batch": {"max_running": 0, "max_queued": 1}})
    turn = claude.start(pool="batch")
    with refused("queue_full", '"batch"', "max_queued"):
        Session(claude.caller).start(pool="batch")
    live()
    assert ending(claude.outcome(turn)) == ENDED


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
