"""What the steps of a turn ask of Redis, and what they leave behind when one of them fails."""

from dataclasses import replace

import pytest

from tests.harness.fake_agent import FakeProtocol, answer
from tests.harness.sessions import Session
from tests.harness.store import new_turn
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import AuthFailed
from turnpike_core.store.database import Database
from turnpike_core.store.keys import turn_key
from turnpike_core.values import jsonio
from turnpike_functions.agents.driver import Driver
from turnpike_functions.agents.protocol import Ending
from turnpike_functions.health import Health
from turnpike_functions.turn.attempt import Attempt
from turnpike_functions.turn.checkpoints import Checkpoints


@pytest.fixture
def clis(monkeypatch):
    """The CLIs that have answered. Each asks to be kept warm."""
    monkeypatch.setattr(FakeProtocol, "reusable", True)
    return []


def noting(clis):
    return lambda cli: clis.append(cli) or answer(cli)


def test_a_turn_runs_these_scripts_and_its_outcome_is_read_once(fleet, monkeypatch):
    run, scripts = Database.run, []

    def note(database, call, **options):
        if jsonio.loads(call.argv[0]).get("turn") == turn_key("claude", "turn"):
            scripts.append(call.script.file.removesuffix(".lua"))
        return run(database, call, **options)

    monkeypatch.setattr(Database, "run", note)
    fleet.add_services()
    Session(fleet.caller()).run(turn_id="turn")
    # How often these run depends on the machine's speed, and a reading of the meter may go with the settling.
    timed = {"preview", "claim", "append", "checkpoint", "spend"}
    assert [script for script in scripts if script not in timed] == ["admit", "prompted", "settle", "read_turn"]
    assert {*scripts, "spend"} > timed


async def test_a_fault_in_examining_the_handler_leaves_the_turn_its_own_ending(deployment, monkeypatch):
    async def refuse(cli):
        return Ending(Outcome(cost_usd=2).failed(AuthFailed("invalid key")))

    monkeypatch.setattr(Health, "has_sound_peer", lambda *_: 1 / 0)
    await deployment.add_handler(behave=refuse)
    outcome = await deployment.run("turn")
    assert (outcome.error_code, outcome.cost_usd) == ("auth_failed", 2)


async def test_a_turn_that_fails_in_its_workspace_ends_the_warm_agent_there(deployment, clis):
    await deployment.add_handler(behave=noting(clis))
    await deployment.run("first", "session")
    assert not clis[0].closed.is_set()

    routed = new_turn("routed", "session", workspace={})
    routed = replace(routed, spec=routed.spec.model_copy(update={"subdir": "absent"}))
    await deployment.broker.announce((await deployment.store.turns.admit(routed)).effects)
    assert ((await deployment.outcome("routed")).error_code, clis[0].closed.is_set()) == ("cwd_not_found", True)


async def test_a_warm_agent_stays_paused_while_its_files_are_written(deployment, clis, monkeypatch):
    await deployment.add_handler(behave=noting(clis))
    await deployment.run("first", "session")
    monkeypatch.setattr(FakeProtocol, "suits", lambda protocol, turn: True)
    steps, prepare, cover = [], Driver.prepare_again, Attempt.cover
    monkeypatch.setattr(Driver, "prepare_again", lambda *args: steps.append("prepare") or prepare(*args))
    monkeypatch.setattr(Attempt, "cover", lambda attempt, job: steps.append(job) or cover(attempt, job))
    assert (await deployment.run("second", "session")).result == "done"
    assert steps.index("prepare") < steps.index(clis[0].job)


@pytest.mark.parametrize("warm_processes", [0, 1])
async def test_an_agent_that_cannot_be_kept_is_ended_before_the_last_save(
    deployment, clis, monkeypatch, warm_processes
):
    save, ended = Checkpoints.save, []
    monkeypatch.setattr(Checkpoints, "save", lambda *args: ended.append(clis[0].closed.is_set()) or save(*args))
    await deployment.add_handler(behave=noting(clis), warm_processes=warm_processes)
    assert ((await deployment.run("turn")).result, ended) == ("done", [not warm_processes])
