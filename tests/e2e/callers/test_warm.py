"""What makes a follow-up turn cheap, and that none of it shows to the caller."""

import base64
import random
from pathlib import Path

import psutil
import pytest

from tests.harness import eventually, sandbox, scaled, script
from tests.harness.sessions import CLAUDE_REQUEST_USD, ENDED, Session, ending, unique
from turnpike_core.broker.queue import ACK_SECONDS
from turnpike_core.store.keys import session_key


def cli_of(session, **fields):
    """Run a turn, and return the id of the Claude process that ran it."""
    assert ending(session.run(script({"shell": sandbox.OWN_PID}), **fields)) == ENDED
    return sandbox.outer_pid(session.last_output())


def queued_seconds(session, reply):
    return session.result(reply["turn_id"])["phases_ms"]["queued"] / 1000


def test_a_session_stays_with_its_handler_unless_that_is_busy_frozen_or_dead(pooled, claude, add_handlers):
    pool, *handlers = add_handlers(2, slots=1)
    by_name, patience = {handler.name: handler for handler in handlers}, pooled.settings["affinity_seconds"]
    (home,) = {claude.run(pool=pool)["handler"] for _ in range(5)}
    (away,) = by_name.keys() - {home}

    def leave(name):
        (neighbour,) = [one for one, turn in turns.items() if one.result(turn)["handler"] == name]
        neighbour.call("stop")
        neighbour.outcome(turns[neighbour])

    neighbours = [Session(claude.caller, pool=pool) for _ in handlers]
    turns = {neighbour: neighbour.start(script({"hold": "never"})) for neighbour in neighbours}
    eventually(lambda: pooled.model.held("never") == 2)
    leave(away)
    reply = claude.run()
    assert (reply["handler"], reply["result"]) == (away, "reply 6")
    assert queued_seconds(claude, reply) < patience
    leave(home)

    by_name[away].freeze()
    reply = claude.run()
    assert (reply["handler"], reply["result"]) == (home, "reply 7")
    assert patience <= queued_seconds(claude, reply) < patience + ACK_SECONDS + scaled(2)
    by_name[away].thaw()

    by_name[home].kill()
    reply = claude.run()
    assert (reply["handler"], reply["result"]) == (away, "reply 8")
    assert queued_seconds(claude, reply) < patience
    assert len(pooled.model.requests) == 8 + 2


def test_a_warm_turn_costs_the_same_and_starts_in_the_same_directory(claude, tmp_path):
    (tmp_path / "below").mkdir()
    process = cli_of(claude, cwd=str(tmp_path))
    assert psutil.Process(process).status() == psutil.STATUS_STOPPED
    assert cli_of(claude) == process
    reply = claude.run(script({"shell": "cd below"}))
    assert (reply["num_turns"], reply["total_cost_usd"]) == (6, pytest.approx(6 * CLAUDE_REQUEST_USD))
    claude.run(script({"shell": "pwd"}))
    assert claude.last_output() == str(tmp_path)


def test_a_process_does_not_outlast_its_options_or_its_session(claude, tmp_path):
    process = cli_of(claude)
    for change in ({"model": "claude-haiku-4-5"}, {"cwd": str(tmp_path)}, {"options": {"env": {"TZ": "UTC"}}}):
        claude.fields |= change
        earlier, process = process, cli_of(claude)
        assert not psutil.pid_exists(earlier), change
    assert cli_of(claude) == process
    claude.call("sessions::delete")
    eventually(lambda: not psutil.pid_exists(process))


def test_a_warm_process_answers_to_the_gate_as_it_is_now(claude, tmp_path):
    def configure(**value):
        claude.caller.call("configuration::set", {"id": "claude-code", "value": value})
        claude.caller.call("claude::on-config-change")

    claude.fields["pool"] = "batch"
    verdicts = iter(["allow", "allow", "deny"])
    claude.caller.serve("policy::check_permissions", lambda question: {"decision": next(verdicts)})
    ungated = cli_of(claude, cwd=str(tmp_path))
    configure(approval_gate=True)
    try:
        assert ungated != cli_of(claude) == cli_of(claude)
        claude.run(script({"shell": "touch forbidden"}))
    finally:
        configure()
    assert "denied by approval gate" in claude.last_output()
    assert not (tmp_path / "forbidden").exists()


def test_a_session_that_comes_back_does_not_meet_its_stale_process(pooled, claude):
    stale = cli_of(claude)
    claude.run("Remember PLUM " + script({"shell": "echo from-b > note"}), pool="batch")
    assert psutil.pid_exists(stale)
    reply = claude.run(script({"shell": "cat note"}), pool="default")
    assert (reply["handler"], reply["result"], claude.last_output()) == ("a", "reply 6", "from-b")
    assert "Remember PLUM" in pooled.model.requests[-1].text
    assert not psutil.pid_exists(stale)
    assert claude.run(pool="batch")["result"] == "reply 7"


def test_warm_processes_are_bounded_in_number(claude, add_handlers):
    pool, _ = add_handlers(warm_processes=1, isolation=sandbox.preferred())
    oldest, newest = cli_of(claude, pool=pool), cli_of(Session(claude.caller, **claude.fields), pool=pool)
    eventually(lambda: not psutil.pid_exists(oldest))
    assert psutil.pid_exists(newest)


@pytest.mark.parametrize("setting", [{"warm_seconds": 0.2}, {"warm_processes": 0}], ids=["aged", "switched off"])
def test_a_session_goes_on_without_its_warm_process(claude, add_handlers, setting):
    pool, _ = add_handlers(**setting)
    process = cli_of(claude, pool=pool)
    eventually(lambda: not psutil.pid_exists(process))
    assert claude.run()["result"] == "reply 3"


@pytest.mark.parametrize("pool", ["default", "batch"])
def test_a_warm_process_that_has_died_costs_no_turn(claude, pool):
    process = psutil.Process(cli_of(claude, pool=pool))
    process.kill()
    eventually(lambda: sandbox.has_ended(process))
    assert claude.run()["result"] == "reply 3"


def test_a_claude_turn_without_a_tool_call_takes_no_snapshot(claude):
    def changed():
        return [file["path"] for file in claude.call("workspace::diff")["files"]]

    claude.run(script({"shell": "touch first; pwd"}))
    Path(claude.last_output(), "from-outside").touch()
    claude.run()
    assert changed() == ["first"]
    claude.run(script({"shell": "true"}))
    assert changed() == ["first", "from-outside"]


def test_the_bytes_written_to_redis_for_a_turn_do_not_grow_with_the_session(pooled, session):
    def written(**fields):
        """What the scripts write under the session's keys during a turn."""
        key, end, total = session_key(session.agent, session.id), unique(), 0
        with pooled.redis.monitor() as monitor:
            assert ending(session.run(**fields)) == ENDED
            pooled.redis.echo(end)
            while end not in (command := monitor.next_command()["command"]):
                is_block = f"{key} blocks " in command  # The relay compresses an earlier turn's events.
                total += len(command) * (command.startswith(("HSET", "XADD")) and key in command and not is_block)
        return total

    def at_home_and_away(home, away):
        return written(pool=home), written(pool=away)

    session.run()
    short = at_home_and_away("default", "batch")
    history = base64.b64encode(random.Random(0).randbytes(150_000)).decode()
    assert written(prompt=history) > len(history)
    long = at_home_and_away("batch", "default")
    assert all(0 < late < 1.5 * early for early, late in zip(short, long, strict=True)), (short, long)
