"""A handler's loop and its turns, on real servers, with an agent that does what each test needs."""

import asyncio
import json

import pytest

from tests.harness.fake_agent import answer
from tests.harness.waiting import until
from turnpike_core.contract.turns import Outcome, TurnWarning
from turnpike_core.runtime.tasks import forever, within
from turnpike_core.store.keys import session_key, turn_key
from turnpike_core.store.leases import Lease, Leases
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.protocol import Ending
from turnpike_functions.turn.checkpoints import Checkpoints

JUNK = [b"", b"not json", b"\xff\xfe", b"[]", b"{}", b'{"turn": 7}', b'{"turn": "../../etc"}', b"[" * 50_000]


async def test_a_junk_message_costs_one_log_line_and_is_not_delivered_again(deployment, caplog):
    await deployment.add_handler()
    client, prefix, handler = deployment.broker.client, deployment.settings.prefix, await deployment.presence("a")
    await deployment.broker.queue.ensure("default", "claude")
    for junk in [*JUNK, json.dumps({"turn": turn_key("another", "turn")}).encode()]:
        await client.jetstream().publish(f"{prefix}.turns.default.claude", junk)
        for subject in ("removed", f"handlers.{handler.id}.stop", f"handlers.{handler.id}.offer"):
            await client.publish(f"{prefix}.{subject}", junk)

    assert (await deployment.run("turn")).result == "done"

    async def queue_is_empty():
        return not await deployment.broker.queue.pending("default", "claude")

    await until(queue_is_empty)
    assert caplog.text.count("reading the queue") == 1
    assert "Traceback" not in caplog.text


async def test_a_fault_in_one_turn_costs_only_that_turn(deployment):
    finish = asyncio.Event()

    async def behave(cli):
        if cli.turn.spec.prompt == "break":
            (cli.turn.cwd / "work").touch()
            raise RecursionError
        await finish.wait()
        return await answer(cli)

    await deployment.add_handler(behave=behave)
    await deployment.admit("healthy")
    assert (await deployment.run("broken", prompt="break")).error_code == "internal_error"
    assert (await deployment.store.sessions.read(session_key("claude", "broken"))).snapshot
    finish.set()
    assert (await deployment.outcome("healthy")).result == "done"


def with_request(**fields):
    return lambda spec: spec["request"].update(fields)


@pytest.mark.parametrize(
    ("from_the_future", "named"),
    [
        (with_request(sandbox="required"), "sandbox"),
        (with_request(on_busy="negotiate"), "on_busy"),
        (with_request(workspace={"depth": 1}), "workspace.depth"),
        (with_request(options={"telepathy": True}), "telepathy"),
        (lambda spec: spec.update(live={"tenants": {}}), "live.tenants"),
        (lambda spec: spec.update(config={"defaults": {"mood": "calm"}}), "defaults.mood"),
        (lambda spec: spec.update(sidecars=[]), "sidecars"),
    ],
)
async def test_a_handler_leaves_a_turn_that_it_does_not_wholly_understand(deployment, caplog, from_the_future, named):
    handler = await deployment.add_handler(slots=1)
    effects = await deployment.admit("newer", prompt="SECRET", announce=False)
    key = deployment.key("turn", turn_key("claude", "newer"))
    from_the_future(spec := json.loads(deployment.redis.hget(key, "spec")))
    deployment.redis.hset(key, "spec", json.dumps(spec))
    before = deployment.redis.hgetall(key)
    await deployment.broker.announce(effects)

    await until(lambda: "newer release" in caplog.text)
    assert (await deployment.run("usual")).result == "done"
    assert (deployment.redis.hgetall(key), handler.agent.prompts) == (before, ["hi"])
    assert await deployment.broker.queue.pending("default", "claude") >= 1
    assert (named in caplog.text, "SECRET" in caplog.text) == (True, False)


@pytest.mark.parametrize("fields", [{"allowed_tools": ["Read"] * 100_001}, {"options": {"skills": ["x"] * 100_001}}])
async def test_a_turn_that_only_an_earlier_release_would_admit_fails_by_name_at_once(deployment, fields):
    async def prepare(turn, job):
        Setup.of(turn)

    (await deployment.add_handler()).agent.prepare = prepare
    effects = await deployment.admit("earlier", announce=False, **fields)
    deployment.redis.hdel(deployment.key("turn", turn_key("claude", "earlier")), "release")
    await deployment.broker.announce(effects)
    outcome = await deployment.outcome("earlier")
    assert (outcome.error_code, "at most 100000 items" in outcome.result) == ("agent_start_failed", True)


async def test_turns_that_are_left_for_a_newer_handler_do_not_starve_the_others(deployment, monkeypatch):
    async def slowly(leases, turn):  # With the shorter pause, 20 turns stand for thousands.
        await asyncio.sleep(0.01)
        return await preview(leases, turn)

    preview = Leases.preview
    monkeypatch.setattr(Leases, "preview", slowly)
    monkeypatch.setattr("turnpike_functions.handler._RETRY_SECONDS", 0.001)
    for number in range(20):
        effects = await deployment.admit(f"newer-{number}", announce=False)
        deployment.redis.hset(deployment.key("turn", effects.invocations[0].turn), "format", 1000)
        await deployment.broker.queue.publish(effects.invocations[0])
    await deployment.admit("usual")
    await deployment.add_handler(slots=1)
    assert (await deployment.outcome("usual")).result == "done"


async def test_a_handler_leaves_a_session_whose_snapshot_it_does_not_wholly_understand(deployment, caplog):
    async def write(cli):
        (cli.turn.cwd / "file").touch()
        return await answer(cli)

    await deployment.add_handler(behave=write)
    await deployment.run("first", "session")
    key = deployment.key("session", session_key("claude", "session"))
    deployment.redis.hset(
        key, "snapshot", json.dumps(json.loads(deployment.redis.hget(key, "snapshot")) | {"lent": []})
    )
    await deployment.admit("second", "session")
    await until(lambda: "snapshot.lent" in caplog.text)
    assert (await deployment.turn("second")).state == "queued"


async def test_a_turn_whose_request_is_damaged_fails_by_name_and_frees_its_session(deployment):
    await deployment.add_handler(slots=1)
    effects = await deployment.admit("damaged", "session", announce=False)
    await deployment.admit("next", "session", on_busy="enqueue")
    deployment.redis.hset(deployment.key("turn", turn_key("claude", "damaged")), "spec", b"\xff{")
    await deployment.broker.announce(effects)
    assert (await deployment.outcome("damaged")).error_code == "stored_data_damaged"
    assert (await deployment.outcome("next")).result == "done"


async def test_a_busy_sessions_next_turn_does_not_jump_the_queue(deployment):
    go = asyncio.Event()

    async def behave(cli):
        await go.wait()
        return await answer(cli)

    handler = await deployment.add_handler(behave=behave, slots=1)
    for number in range(30):
        await deployment.admit(f"busy-{number}", "busy", "busy", on_busy="enqueue")
    await until(lambda: handler.agent.prompts)
    await deployment.admit("other", prompt="other")
    await until(lambda: deployment.broker.queue.pending("default", "claude"))
    go.set()
    await deployment.outcome("other")
    assert handler.agent.prompts[:2] == ["busy", "other"]


async def test_a_hand_over_while_the_prompt_is_being_recorded_moves_the_turn_with_its_warnings(deployment, monkeypatch):
    prompted, lacked = Leases.prompted, TurnWarning(code="tool_denied", message="Bash")

    async def drain_meanwhile(leases, *args, **kwargs):
        recorded = await prompted(leases, *args, **kwargs)
        monkeypatch.undo()
        leaving.shutdown.ask()
        await handing_over.wait()
        return recorded

    async def leave_off(cli):
        await cli.asked_to_hand_over.wait()
        return Ending(Outcome(warnings=[lacked]), unfinished=True)

    async def half_of_the_drain(seconds, *, hurried=0):
        await leaving.shutdown.asked.wait()
        if hurried:
            await forever()
        asyncio.get_running_loop().call_soon(handing_over.set)

    handing_over = asyncio.Event()
    leaving = await deployment.add_handler("leaving", leave_off)
    leaving.shutdown.after = half_of_the_drain
    monkeypatch.setattr(Leases, "prompted", drain_meanwhile)
    await deployment.admit("turn")
    await until(leaving.task.done)
    staying = await deployment.add_handler("staying")
    outcome = await deployment.outcome("turn")
    assert (outcome.result, outcome.warnings) == ("done", [lacked])
    assert (leaving.agent.prompts, staying.agent.prompts) == (["hi"], ["(carried on)"])


async def test_a_sessions_next_turn_waits_for_the_checkpoint_of_one_that_lost_its_lease(deployment, monkeypatch):
    saving, closed, order = asyncio.Event(), asyncio.Event(), []

    async def slow_to_end(checkpoints):
        monkeypatch.undo()
        saving.set()
        try:
            await forever()
        finally:  # as when a thread is still writing the snapshot
            await closed.wait()
            await within(0.5, next_began)
            order.append("checkpoint ended")

    async def behave(cli):
        if cli.turn.spec.prompt == "lost":
            cli.closed = closed
            await forever()
        order.append("next turn began")
        next_began.set()
        return await answer(cli)

    next_began = asyncio.Event()
    monkeypatch.setattr(Checkpoints, "run", slow_to_end)
    await deployment.add_handler(behave=behave)
    await deployment.admit("lost", "session", "lost")
    await saving.wait()
    token = deployment.redis.hget(deployment.key("turn", key := turn_key("claude", "lost")), "token").decode()
    await deployment.store.leases.settle(Lease(key, token), Outcome().aborted())
    await deployment.run("next", "session")
    assert order == ["checkpoint ended", "next turn began"]


async def test_a_turn_that_ends_between_two_handlers_has_the_usage_that_the_first_reported(deployment):
    async def leave_off(cli):
        await deployment.store.fleet.set_paused("default", True)
        await until(lambda: deployment.redis.hget(deployment.key("session", session), "native_id"))
        return Ending(Outcome(num_turns=1, usage={"input_tokens": 7}), unfinished=True)

    session = session_key("claude", "session")
    await deployment.add_handler(behave=leave_off)
    await deployment.admit("turn", "session")
    await until(lambda: deployment.redis.hget(deployment.key("session", session), "usage"))
    await deployment.store.turns.stop("claude", "session", None)
    assert (await deployment.outcome("turn")).usage == {"input_tokens": 7}
