"""`turnpike::handlers::drain`: a first SIGTERM, from anywhere."""

import asyncio

import pytest

from tests.harness import eventually, script
from tests.harness.fake_agent import answer
from tests.harness.sessions import ENDED, ending, refused, unique
from tests.harness.waiting import until
from turnpike_core.queries.handlers import drain
from turnpike_core.store.fleet import Presence


def ask(caller, handler):
    return caller.call("turnpike::handlers::drain", {"handler": handler})


def shown(caller, name):
    return [found for found in caller.call("turnpike::fleet")["handlers"] if found["name"] == name]


@pytest.fixture
def add_presence(pooled):
    """Adds a handler that has only its heartbeat."""
    store, added = pooled.deployment.store, []

    def add(name, **fields):
        added.append(presence := Presence(id=unique(), name=name, pool="default", slots=1, **fields))
        pooled.run(store.leases.renew, [], presence)
        return presence

    yield add
    for presence in added:
        pooled.run(store.fleet.leave, presence.id)


def test_a_drained_handler_finishes_its_turn_and_leaves_and_its_successor_stays(pooled, caller, claude, add_handlers):
    pool, handler = add_handlers(lease_seconds=600)  # Only the nudge can bring a heartbeat this soon.
    turn_id = claude.start(script({"hold": "work", "text": "done"}), pool=pool)
    eventually(lambda: pooled.model.held("work"))
    [before] = shown(caller, handler.name)

    reply = ask(caller, handler.name)
    assert (reply["id"], reply["name"], reply["draining"], reply["left"]) == (before["id"], handler.name, True, False)
    eventually(lambda: ask(caller, before["id"])["running"] == 1 and not handler.is_ready())
    pooled.model.release("work")
    assert (ending(claude.outcome(turn_id)), handler.wait()) == (ENDED, 0)
    assert ask(caller, handler.name) == ask(caller, before["id"]) == reply | {"running": 0, "left": True}

    handler.start()
    assert ask(caller, before["id"])["left"]
    assert claude.run()["handler"] == handler.name
    assert [found["draining"] for found in shown(caller, handler.name)] == [False]


async def test_the_heartbeat_finds_a_request_whose_nudge_is_lost_and_no_repeat_hurries_the_drain(deployment):
    finish = asyncio.Event()

    async def behave(cli):
        await finish.wait()
        return await answer(cli)

    handler = await deployment.add_handler(behave=behave, lease_seconds=1)
    await deployment.admit("turn")
    await until(lambda: handler.agent.prompts)
    await drain(deployment.store, "a")
    await until(handler.shutdown.asked.is_set)
    for _ in range(2):  # The second heartbeat shows that the handler has acted on the first.
        await drain(deployment.store, "a")
        beat = deployment.redis.hvals(deployment.key("handlers"))
        await until(lambda beat=beat: deployment.redis.hvals(deployment.key("handlers")) != beat)
    assert not handler.shutdown.hurried.is_set()
    finish.set()
    await handler.exited()
    assert (await deployment.outcome("turn")).result == "done"


def test_the_fleet_shows_a_drain_before_the_handler_has_heard_and_the_note_does_not_stay(pooled, caller, add_presence):
    presence, notes = add_presence(unique(), can_drain=True), pooled.key("drains")
    ask(caller, presence.id)
    assert [found["draining"] for found in shown(caller, presence.name)] == [True]

    pooled.run(pooled.deployment.store.fleet.leave, presence.id)
    pooled.redis.hset(notes, presence.id, f"1 {presence.model_dump_json()}")
    eventually(lambda: not pooled.redis.hexists(notes, presence.id))
    with refused("unknown_handler", presence.name):
        ask(caller, presence.name)


def test_a_request_that_could_miss_its_handler_is_refused_and_drains_none(pooled, caller, add_presence):
    twins, older = [add_presence("twin", can_drain=True) for _ in range(2)], add_presence("older", format=1)
    with refused("ambiguous_handler", '"twin"', *(twin.id for twin in twins)):
        ask(caller, "twin")
    with refused("cannot_drain", '"older"', "SIGTERM"):
        ask(caller, older.id)
    for unknown in ("", "*", "a.>"):
        with refused("unknown_handler", f'"{unknown}"'):
            ask(caller, unknown)
    assert not any(found["draining"] for found in caller.call("turnpike::fleet")["handlers"])

    ask(caller, twins[1].id)
    assert {found["id"] for found in shown(caller, "twin") if found["draining"]} == {twins[1].id}
