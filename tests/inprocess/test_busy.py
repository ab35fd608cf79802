"""Prompts sent to a busy session, and what a stop does to them."""

import re

from tests.harness import eventually, script
from tests.harness.sessions import ABORTED, ENDED, ending, refused, unique

NEVER = script({"hold": "never"})


def prompts(request):
    return re.findall(r"PROMPT (\w+)", request.text)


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
