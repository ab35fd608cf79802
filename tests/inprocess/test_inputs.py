"""A turn that waits for a person: on its handler at first, and then on none."""

import asyncio
import json

import pytest

from tests.harness import eventually, scaled, script
from tests.harness.faults import Gate, drain, redis_contents
from tests.harness.inprocess import Deployment
from tests.harness.sessions import ABORTED, ENDED, Session, ending, failed, refused, unique
from tests.harness.waiting import until
from turnpike_core.contract.inputs import Answer
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import InputExpired
from turnpike_core.store.keys import turn_key
from turnpike_functions.agents.protocol import Allow, Ending, Later
from turnpike_functions.turn.prompts import CARRY_ON

QUESTION = {"tool": "ask", "input": {"questions": [{"question": "Which?"}, {"question": "Why?"}]}}
INPUT_FRAMES = ["input_requested", "input_resolved"]


@pytest.fixture
def waiting(caller):
    return Session(caller, on_input="wait")


@pytest.fixture
def parking(waiting, add_handlers):
    """A session whose handler gives up a waiting turn at once."""
    waiting.fields["pool"], _ = add_handlers(hold_seconds=0)
    return waiting


@pytest.fixture(params=["waiting", "parking"])
def either(request):
    """A session, and a function that gives its input once that is to be answered."""
    session = request.getfixturevalue(request.param)
    return session, session.parked if request.param == "parking" else session.open_input


@pytest.fixture
def deploy(tmp_path):
    """A step, and a function that counts how often it has run."""
    (log := tmp_path / "deployed").touch()
    return {"shell": f"echo >> {log}"}, lambda: len(log.read_text())


def input_frames(session):
    return [frame for frame in session.events() if frame["type"] in INPUT_FRAMES]


def test_an_approved_call_runs_once_and_the_caller_sees_one_turn(either, deploy):
    (session, asked), (step, runs) = either, deploy
    events, reply = session.bind(), session.run_later(script(step, {"text": "done"}), turn_id=(turn_id := unique()))
    found = asked()
    call = {"kind": "approval", "function_id": "fake::shell", "args": {"command": step["shell"]}, "questions": []}
    assert found.items() >= (call | {"session_id": session.id, "turn_id": turn_id}).items()
    assert found["expires_at_ms"] - found["since_ms"] == 86_400_000
    assert session.result(turn_id)["state"] == session.call("turns::list")["turns"][0]["state"] == "needs_input"
    assert (session.status()["turn"]["since_ms"], session.run()["busy"], runs()) == (found["since_ms"], True, 0)

    answer = {"input_id": found["input_id"], "turn_id": turn_id, "decision": "allow"}
    assert session.respond(found) == answer | {"accepted": True}
    assert session.respond(found, "deny") == answer | {"accepted": False}
    assert (ending(reply.result()), reply.result()["result"], runs()) == (ENDED, "done", 1)
    assert "warnings" not in reply.result()
    assert session.respond(found, "deny") == answer | {"accepted": False}

    events.wait_for("agent_end")
    assert events.payloads == session.replay()
    types, (requested, resolved) = session.frame_types(), input_frames(session)
    assert (types[:3], types.count("agent_end")) == (["function_execution_start", *INPUT_FRAMES], 1)
    assert requested.items() >= (call | {"function_call_id": session.events()[0]["function_call_id"]}).items()
    assert resolved == {"type": "input_resolved", "input_id": found["input_id"], "decision": "allow", "by": "person"}
    assert session.call("inputs::list") == {"inputs": [], "next_cursor": None}
    assert ("needs_input" in session.result(turn_id)["phases_ms"]) == ("pool" in session.fields)


def test_the_model_reads_why_a_call_was_denied_or_that_nobody_answered(pooled, either, deploy):
    (session, asked), (step, runs) = either, deploy
    turn_id = session.start(script(step))
    session.respond(asked(), "deny", reason='not on a Friday "é"\n')
    assert ending(session.outcome(turn_id)) == ENDED
    assert "denied by a person: not on a Friday" in pooled.model.requests[-1].text

    assert ending(session.run(script(step), input_timeout_ms=1)) == ENDED
    assert ("nobody answered within input_timeout_ms" in pooled.model.requests[-1].text, runs()) == (True, 0)
    expired = input_frames(session)[-1]
    assert expired["by"] == "timeout"
    with refused("input_expired", "input_timeout_ms"):
        session.respond(expired)


def test_a_denial_does_not_answer_a_later_call_that_is_the_same(parking, deploy):
    step, runs = deploy
    turn_id = parking.start(script(step, step))
    parking.respond(first := parking.parked(), "deny", reason="run the tests first")
    parking.respond(parking.open_input(after=first))
    assert (ending(parking.outcome(turn_id)), runs()) == (ENDED, 1)


def test_an_answer_must_fit_its_input(pooled, either):
    session, asked = either
    turn_id, answers = session.start(script(QUESTION, {"tool": "plan"})), {"Why?": "because", "Which?": "the red one"}
    question = asked()
    assert (question["kind"], question["questions"]) == ("question", ["Which?", "Why?"])
    for wrong in ({}, {"Which?": "red"}, answers | {"When?": "now"}):
        with refused("wrong_answer", "is a question"):
            session.respond(question, answers=wrong)
    with refused("wrong_answer", "denial"):
        session.respond(question, "deny", answers=answers)
    for input_id in ("", "nonsense", question["input_id"][:-16] + "0" * 16, "0" * 32 + question["input_id"][32:]):
        with refused("unknown_input"):
            session.respond({"input_id": input_id})
    with refused("unknown_input"):
        Session(session.caller, "codex").respond(question, answers=answers)
    assert session.respond(question, answers=answers)["accepted"]

    plan = session.open_input(after=question)
    assert plan["kind"] == "plan"
    with refused("wrong_answer", "not a question"):
        session.respond(plan, answers=answers)
    session.respond(plan)
    assert ending(session.outcome(turn_id)) == ENDED
    assert "the red one" in pooled.model.requests[-1].text


def test_an_approval_is_for_one_call_with_those_arguments(pooled, parking, deploy):
    step, runs = deploy
    turn_id = parking.start(script(step, step))
    parking.respond(first := parking.parked())
    second = parking.open_input(after=first)
    assert (second["args"], runs()) == (first["args"], 1)

    parking.parked()
    pooled.model.changes_calls = True
    parking.respond(second)
    changed = parking.open_input(after=second)
    assert changed["args"] != first["args"]
    parking.respond(changed, "deny")
    (warning,) = parking.outcome(turn_id)["warnings"]
    assert (warning["code"], second["input_id"] in warning["message"], runs()) == ("approval_unused", True, 1)


def test_a_stop_withdraws_the_input_and_leaves_nothing_of_it(pooled, either, deploy):
    (session, asked), (step, runs) = either, deploy
    turn_id = session.start(script(step))
    found = asked()
    session.call("stop")
    with refused("input_expired", "withdrawn"):
        session.respond(found)
    assert (ending(session.outcome(turn_id)), runs()) == (ABORTED, 0)
    assert session.frame_types()[-4:] == [*INPUT_FRAMES, "turn_end", "agent_end"]
    session.call("sessions::delete")
    assert found["input_id"][:32] not in repr(redis_contents(pooled.redis, pooled.key("*")))


def test_a_parked_turn_takes_no_slot_and_no_place_in_its_pool(pooled, caller, add_handlers, live):
    pool, _ = add_handlers(hold_seconds=0, slots=1)
    live(pools={pool: {"max_running": 1, "queue_seconds": 3600}}, on_input="wait")
    sessions = [Session(caller, pool=pool) for _ in range(3)]
    turns = [session.start(script({"shell": "true"})) for session in sessions]
    found = [session.parked() for session in sessions]
    load = json.loads(pooled.relays[0].get(f"/load?pool={pool}")[1])
    assert (load["queued"], load["running"]) == (0, 0)
    assert "turnpike_turns_needing_input 3.0" in pooled.relays[0].get("/metrics")[1]
    assert ending(Session(caller, pool=pool).run(script({"shell": "true"}), on_input="deny")) == ENDED

    page = caller.call("claude::inputs::list", {"limit": 2})
    sessions[0].respond(found[0])
    rest = caller.call("claude::inputs::list", {"cursor": page["next_cursor"]})
    assert (page["inputs"] + rest["inputs"], rest["next_cursor"]) == (found, None)
    with refused("unknown_cursor"):
        caller.call("claude::inputs::list", {"cursor": "x"})
    for session, asked in zip(sessions, found, strict=True):
        session.respond(asked)
    assert {ending(session.outcome(turn)) for session, turn in zip(sessions, turns, strict=True)} == {ENDED}


def test_a_parked_turns_files_are_evicted_like_an_idle_sessions(waiting, add_handlers):
    waiting.fields["pool"], handler = add_handlers(hold_seconds=0, max_cache_bytes=1)
    reply = waiting.run_later(script({"shell": "echo kept > notes"}, {"shell": "cp notes copy"}, {"text": "done"}))
    waiting.respond(first := waiting.parked())
    second = eventually(lambda: (found := waiting.parked())["input_id"] != first["input_id"] and found)
    eventually(lambda: not list(handler.data_dir.rglob("notes")), "the workspace to be evicted")
    waiting.respond(second)
    assert ending(reply.result()) == ENDED
    assert waiting.call("workspace::read", path="copy")["text"] == "kept\n"


def test_waiting_is_neither_idleness_nor_duration(waiting, add_handlers):
    limit = scaled(1.5)
    pool, _ = add_handlers(hold_seconds=limit + 0.3, idle_seconds=limit)
    turn_id = waiting.start(script({"shell": "true"}), pool=pool, max_duration_ms=int(limit * 1000))
    waiting.respond(waiting.parked())
    assert ending(waiting.outcome(turn_id)) == ENDED


def test_a_drain_parks_a_waiting_turn_at_once(waiting, add_handlers):
    pool, handler = add_handlers(hold_seconds=1800)
    turn_id = waiting.start(script({"shell": "true"}), pool=pool)
    found = waiting.open_input()
    drain(handler)
    handler.terminate()
    assert (handler.wait(), waiting.parked()) == (0, found)
    waiting.respond(found)
    add_handlers(pool=pool)
    assert ending(waiting.outcome(turn_id)) == ENDED


def test_a_waiting_turn_outlives_its_handler_and_an_approval_does_not_run_a_call_twice(
    pooled, waiting, add_handlers, steady_relay, tmp_path
):
    pool, first = add_handlers()
    turn_id = waiting.start(script((gate := Gate(tmp_path)).step), pool=pool)
    found = waiting.open_input()
    first.kill()
    pooled.lose_lease("claude", turn_id)
    assert waiting.parked() == found

    waiting.respond(found)
    _, second = add_handlers(pool=pool)
    gate.wait_entered()
    second.kill()
    pooled.lose_lease("claude", turn_id)
    assert (ending(waiting.outcome(turn_id)), gate.entries) == (failed("handler_lost"), 1)


def test_the_model_is_told_of_a_denial_once(pooled, waiting, add_handlers, steady_relay):
    pool, first = add_handlers(hold_seconds=0)
    turn_id = waiting.start(script({"shell": "true"}, {"hold": "go"}), pool=pool, on_crash="continue")
    waiting.respond(waiting.parked(), "deny", reason="too risky")
    eventually(lambda: not pooled.redis.hexists(pooled.key("turn", turn_key("claude", turn_id)), "input"))
    first.kill()
    pooled.lose_lease("claude", turn_id)
    pooled.model.release("go")
    add_handlers(pool=pool)
    assert ending(waiting.outcome(turn_id)) == ENDED
    assert (pooled.model.requests[-1].turn.prompt, pooled.model.requests[-1].text.count("too risky")) == (CARRY_ON, 1)


def test_the_policy_decides_which_calls_wait(fleet, deploy):
    (step, runs), decisions = deploy, ["needs_approval", "allow", "deny", "needs_approval"]
    (caller := fleet.caller()).serve("policy::check_permissions", lambda _: {"decision": decisions.pop(0)})
    fleet.add_relay(config={"gate": ["codex"]}, agents="codex,opencode")
    fleet.add_handler("a", agents="codex", hold_seconds=0)
    session = Session(caller, "codex")
    session.run(script(step))
    assert ("cannot wait" in session.last_output(), input_frames(session)) == (True, [])

    turn_id = session.start(script(step, step, step), on_input="wait")
    session.respond(session.parked())
    assert (ending(session.outcome(turn_id)), runs(), decisions, len(input_frames(session))) == (ENDED, 2, [], 2)
    with refused("invocation_failed", "on_input", "OpenCode"):
        Session(caller, "opencode").start(on_input="wait")


def test_a_call_that_cannot_be_shown_whole_is_denied(waiting):
    assert ending(waiting.run(script({"tool": "plan", "input": {"plan": "x" * 2**20}}))) == ENDED
    assert ("make smaller calls" in waiting.last_output(), input_frames(waiting)) == (True, [])


async def test_calls_are_put_to_a_person_one_at_a_time_and_an_abandoned_one_is_withdrawn(tmp_path, redis_url, nats_url):
    verdicts, give_up = {}, asyncio.Event()

    async def behave(cli):
        async def ask(name):
            verdicts[name] = await cli.ask("fake::shell", {"name": name}, for_policy=False, for_person="approval")

        abandoned, *others = (asyncio.create_task(ask(name)) for name in ("abandoned", "allowed", "first", "second"))
        await give_up.wait()
        abandoned.cancel()
        await asyncio.wait(others)
        return Ending(Outcome(result="all done, as far as the agent knows"))

    async def open_input(name):
        async def listed():
            found, _ = await site.store.inputs.list("claude", None, after="0", count=9, max_bytes=2**20)
            return [one.input for one in found if [one.input.args["name"]] * len(found) == [name]]

        return (await until(listed))[0].input_id

    async with Deployment.open(tmp_path, redis_url, nats_url) as site:
        handler = await site.add_handler(behave=behave)
        await site.admit("turn", on_input="wait")
        abandoned = await open_input("abandoned")
        give_up.set()
        response = await site.store.inputs.respond("claude", await open_input("allowed"), Answer(decision="allow"))
        await site.broker.announce(response.effects)
        with pytest.raises(InputExpired):
            await site.store.inputs.respond("claude", abandoned, Answer(decision="allow"))
        await open_input("first")
        handler.shutdown.ask()
        handler.shutdown.ask()
        await handler.exited()
        assert list(verdicts.items()) == [("allowed", Allow(by_person=True)), ("first", Later()), ("second", Later())]
        assert (await site.turn("turn")).state == "needs_input"
