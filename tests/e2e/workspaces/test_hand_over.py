"""A running turn changes machines, and its caller sees one turn."""

import pytest

from tests.harness import eventually, scaled, script
from tests.harness.faults import Gate, drain, site_fixtures, transcript_files
from tests.harness.sessions import ABORTED, AGENTS, ENDED, MAY_RUN_COMMANDS, Session, ending, failed, unique

pytestmark = pytest.mark.xdist_group("hand-over")


def prepare(fleet):
    fleet.settings |= {"lease_seconds": scaled(3), "max_continuations": 1}
    fleet.add_relay()


module_fleet, site = site_fixtures(prepare, mixed=True)


def new_session(site, agent="claude"):
    return Session(site.caller, agent, iii_context=False, **MAY_RUN_COMMANDS)


def hurry(handler):
    """Two signals skip the part of the drain in which turns may finish."""
    drain(handler)
    handler.terminate()


def saved(session):
    return {file["path"] for file in session.call("workspace::diff")["files"]}


def assert_one_turn(site, session, marker):
    types = [frame["type"] for frame in session.events()]
    assert (types.count("turn_end"), types.count("agent_end")) == (1, 1)
    assert {request.text.count(marker) for request in site.model.requests} == {1}


@pytest.mark.parametrize(("agent", "moves"), [("claude", (2, 5, 8)), ("codex", (4,))])
def test_ten_steps_run_once_each_while_their_handlers_are_drained_one_after_another(site, agent, moves):
    session, marker, outside = new_session(site, agent), unique("marker"), site.fleet.shared / unique("steps")
    gates = {number: Gate(site.fleet.shared) for number in moves}
    waits = {number: f"{gate.command}; " for number, gate in gates.items()}
    steps = [{"shell": f"{waits.get(n, '')}echo {n} | tee -a steps {outside}"} for n in range(10)]
    # Codex is caught while it waits for the model, so there the model has to take a moment.
    steps = [step | ({"hold": f"after-{n - 1}"} if n - 1 in moves else {}) for n, step in enumerate(steps)]
    options = {"agents": agent, "drain_seconds": scaled(12)}

    handler = site.add_handler(**options)
    reply = session.run_later(f"{marker} {script(*steps, {'shell': 'cat steps'}, {'text': 'all done'})}")
    for number, gate in gates.items():
        gate.wait_entered()
        drain(handler)
        leaving, handler = handler, site.add_handler(**options)
        eventually(lambda leaving=leaving: "handing over" in leaving.log)
        gate.open()
        assert leaving.wait() == 0
        leaving.destroy_disk()
        site.model.release(f"after-{number}")

    assert (ending(reply.result()), reply.result()["result"]) == (ENDED, "all done")
    assert reply.result()["handler"] == handler.name
    once_each = [str(number) for number in range(10)]
    assert outside.read_text().split() == session.last_output().split() == once_each
    assert_one_turn(site, session, marker)


@pytest.mark.parametrize("agent", AGENTS)
def test_a_command_that_outlasts_the_drain_is_cut_short_and_the_turn_goes_on_elsewhere(site, agent):
    session, marker, gate = new_session(site, agent), unique("marker"), Gate(site.fleet.shared)
    leaving = site.add_handler(agents=agent)
    steps = {"shell": f"echo begun > note; {gate.command}"}, {"shell": "cat note"}, {"text": "done"}
    reply = session.run_later(f"{marker} {script(*steps)}")
    gate.wait_entered()
    hurry(leaving)
    assert leaving.wait() == 0
    assert session.status()["live"]

    successor = site.add_handler(agents=agent)
    assert (ending(reply.result()), reply.result()["handler"]) == (ENDED, successor.name)
    assert (session.last_output(), gate.entries) == ("begun", 1)
    assert_one_turn(site, session, marker)


def test_a_turn_that_is_stopped_between_two_handlers_keeps_its_files_and_its_cost(site):
    session, gate = new_session(site), Gate(site.fleet.shared)
    leaving = site.add_handler()
    reply = session.run_later(script({"shell": f"touch note; {gate.command}"}))
    gate.wait_entered()
    hurry(leaving)
    assert leaving.wait() == 0

    assert session.call("stop")["stopped"]
    assert ending(reply.result()) == ABORTED
    assert saved(session) == {"note"}
    assert session.record["total_cost_usd"] > 0


@pytest.mark.parametrize("agent", AGENTS)
def test_with_on_crash_continue_a_turn_outlives_its_handler(site, agent):
    session, marker = new_session(site, agent), unique("marker")
    doomed = site.add_handler(agents=agent)
    steps = {"shell": "echo first >> note"}, {"hold": "crash", "shell": "cat note"}, {"text": "done"}
    reply = session.run_later(f"{marker} {script(*steps)}", on_crash="continue")
    wait_until_saved(site, session, "crash")
    doomed.kill()
    doomed.destroy_disk()
    eventually(lambda: not site.model.held("crash"))
    site.model.release("crash")

    successor = site.add_handler(agents=agent)
    assert (ending(reply.result()), reply.result()["handler"]) == (ENDED, successor.name)
    assert session.last_output() == "first"
    assert_one_turn(site, session, marker)


def test_a_turn_that_keeps_losing_its_handler_is_continued_only_so_often(site):
    session = new_session(site)
    reply = session.run_later(script({"shell": "touch note"}, {"hold": "never"}), on_crash="continue")
    for _ in range(2):
        doomed = site.add_handler()
        wait_until_saved(site, session, "never")
        doomed.kill()
        eventually(lambda: not site.model.held("never"))

    assert ending(reply.result()) == failed("handler_lost")
    assert saved(session) == {"note"}


def wait_until_saved(site, session, hold):
    """The agent waits at `hold`, and a checkpoint has been stored that has all of its work until then."""
    eventually(lambda: site.model.held(hold))
    (handler,) = (handler for handler in site.added if handler.running)

    def transcript_is_stored():
        results = (b"tool_result", b"function_call_output")
        return any(result in stored for stored, _ in transcript_files(site, handler, session) for result in results)

    eventually(lambda: transcript_is_stored() and "note" in saved(session))
