"""Short runs on real processes: some that must pass, and some of a sabotaged copy that must not."""

import os
import re
import shutil
from pathlib import Path

import pytest

import turnpike_core
from tests.chaos.checker import check
from tests.chaos.index import Index
from tests.chaos.nemesis import KINDS
from tests.chaos.plan import Move, Plan, Reply, Session, Strike, Turn, draw
from tests.chaos.run import run
from tests.chaos.summary import summary
from tests.harness import scaled
from tests.harness.tools import NEWEST, installed_agents

pytestmark = pytest.mark.timeout(scaled(400))

_LEASE_CHECK = re.compile(r"(?<!function )holds_lease\(turn\)|turn.state == 'running' and turn.token == token")


def assert_history_was_exercised(history):
    index = Index(history)
    seen = {request.turn for request in history.requests if request.file} & index.lineage.after_restore
    assert {index.turns[turn].session in index.lineage.forks for turn in seen} == {True, False}
    assert history.archive_moves["woken"]
    assert history.deleted_early
    assert [bool(stock.whole) for stock in history.stocks] == [True, False]


def test_the_promises_hold_under_each_fault(tmp_path_factory):
    plan = draw(seed=13, turns=70, faults=len(KINDS), kinds=KINDS, callers=5, agents=installed_agents())
    strikes = {strike.kind: strike for strike in plan.strikes}
    strikes["relay_flooded"].leases = 0.1  # a full flood takes as long as all the other faults together
    strikes["neighbour_silent"].pick = 0  # all four, and first, so that the run outlasts the relay's wait for them
    # The wipe comes early too, so that it excuses few of the blobs that are checked in the end.
    plan.strikes.sort(key=lambda strike: (strike.kind != "neighbour_silent", strike.kind != "nats_wiped"))
    directory = tmp_path_factory.mktemp("chaos")
    history = run(plan, directory, callers=5, isolation="mixed")
    violations = check(history)
    assert not violations, f"{summary(history, violations)}\nThe history and the logs are in {directory}"
    assert {fault.kind for fault in history.faults} == set(KINDS)
    felt = {fault.kind for fault in history.faults if fault.effects}
    assert felt == {"neighbour_silent", "replies_dropped", "nats_junk", "relay_flooded"}
    assert history.exits
    assert len(history.turns) >= 70
    assert any(request.file for request in history.requests)
    agents = {turn.id: turn.agent for turn in history.turns}
    assert {agents[request.turn] for request in history.requests} == set(plan.agents)
    assert_history_was_exercised(history)
    # A fault may spoil one agent's few chances, so `untested` would ask too much of so short a run.
    assert any(request.messages for request in Index(history).history.requests)
    assert {command.turn for command in history.commands} & {turn.id for turn in history.turns if turn.replies}


@pytest.mark.tools
def test_the_promises_hold_on_clusters_of_the_newest_valkey_and_nats(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PATH", str(NEWEST / "bin"), prepend=os.pathsep)
    kinds = ("redis_failed_over", "redis_slot_moved", "nats_leader_killed", "handler_killed")
    plan = draw(seed=2, turns=16, faults=len(kinds), kinds=kinds, callers=3, agents=["claude"])
    directory = tmp_path_factory.mktemp("chaos")
    history = run(plan, directory, callers=3, handlers=2, servers="cluster")
    violations = check(history)
    assert not violations, f"{summary(history, violations)}\nThe history and the logs are in {directory}"
    assert {fault.kind for fault in history.faults} == set(kinds)
    assert "Valkey version=9" in next(directory.glob("node-0-0/*log")).read_text()


@pytest.fixture
def scripts(tmp_path):
    """A copy of the Lua scripts, which services use if `tmp_path` is their `PYTHONPATH`."""
    return shutil.copytree(Path(turnpike_core.__file__).parent, tmp_path / "turnpike_core") / "store" / "lua"


def test_the_checker_fails_when_the_lease_check_is_taken_out(scripts, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("tests.chaos.stock._SWEEPING_SECONDS", 0)  # What the sabotage leaves is never cleared up.
    checks = 0
    for script in scripts.glob("*.lua"):
        if script.name != "claim.lua":  # there it tells a repeated claim from a new one
            text, count = _LEASE_CHECK.subn("true", script.read_text())
            script.write_text(text)
            checks += count
    assert checks

    # The turn is long enough to be under way when its handler is frozen, and is settled before the handler wakes.
    turn = Turn(id="s0t1", agent="claude", session="s0", writes=10, pause=scaled(0.5))
    after = Turn(id="s0t2", agent="claude", session="s0")
    moves = [Move(kind="run", turns=[one], delay=0, choice=False) for one in (turn, after)]
    freeze = Strike(kind="handler_frozen", leases=2, delay=scaled(1), at_once=True, pick=0)
    plan = Plan(sessions=[Session(id="s0", agent="claude", moves=moves)], strikes=[freeze])
    history = run(plan, tmp_path_factory.mktemp("chaos"), callers=1, handlers=2, env={"PYTHONPATH": tmp_path})
    violations = check(history)
    assert {"P2", "P5"} <= {violation.promise for violation in violations}, summary(history, violations)


def test_the_checker_fails_when_the_check_for_a_delivered_message_is_taken_out(scripts, tmp_path, tmp_path_factory):
    checkpoint = scripts / "checkpoint.lua"
    checkpoint.write_text(checkpoint.read_text().replace("ipairs(args.delivered)", "ipairs({})"))

    # The turn waits for a person until it is parked, so the message is in good time however slow the machine is.
    turn = Turn(id="s0t1", agent="claude", session="s0", writes=1, replies=[Reply(parked=True)])
    message = Turn(id="s0t2", agent="claude", session="s0", on_busy="steer")
    move = Move(kind="steer", turns=[turn, message], delay=0, choice=False, pick=1)
    plan = Plan(sessions=[Session(id="s0", agent="claude", moves=[move])], strikes=[])
    history = run(plan, tmp_path_factory.mktemp("chaos"), callers=1, handlers=1, env={"PYTHONPATH": tmp_path})
    violations = check(history)
    both = ("P11", "the message s0t2 reached the model in s0t1, and became a turn too")
    assert both in violations, summary(history, violations)
