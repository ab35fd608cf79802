"""Real agents are steered, and wait for a person while no machine is left."""

import pytest

from tests.e2e.workspaces.test_hand_over import hurry
from tests.harness import eventually, sandbox, scaled, script
from tests.harness.faults import agent_processes, site_fixtures
from tests.harness.sessions import ABORTED, ENDED, MAY_RUN_COMMANDS, Session, ending, unique

pytestmark = [pytest.mark.tools, pytest.mark.xdist_group("people")]

AGENTS = ("claude", "codex", "pi")
COLOUR = {
    "question": "Which colour?",
    "header": "Colour",
    "multiSelect": False,
    "options": [{"label": label, "description": label} for label in ("red", "blue")],
}


def prepare(fleet):
    fleet.settings |= {"agents": ",".join(AGENTS), "lease_seconds": scaled(5)}
    fleet.add_relay(config={"gate": ["codex", "pi"]})


module_fleet, site = site_fixtures(prepare, mixed=True)


@pytest.fixture(autouse=True)
def policy(site):
    """A command that deploys needs a person."""

    def decide(question):
        return {"decision": "needs_approval" if "deploy" in str(question["args"]) else "allow"}

    site.caller.serve("policy::check_permissions", decide)


def add_handler(site, **settings):
    return site.add_handler(agents=",".join(AGENTS), slots=8, **settings)


class Case:
    """A turn that writes a file, and then needs a person. Claude asks by its mode, the others by the gate."""

    def __init__(self, site, agent, step=None, **fields):
        self.site, self.marker, self.log = site, unique("marker"), site.fleet.shared / unique("deploy")
        permissions = {"sandbox_mode": "danger-full-access", "allowed_tools": ["Bash(touch *)"]}
        self.session = Session(site.caller, agent, iii_context=False, on_input="wait", **permissions, **fields)
        steps = [step] if step else [{"shell": "touch built"}, {"shell": f"ls built | tee -a {self.log}"}]
        self.request = {"prompt": f"{self.marker} {script(*steps, {'text': 'done'})}", "turn_id": unique()}
        self.session.start(**self.request)

    @property
    def last_request(self):
        return [request.text for request in self.site.model.requests if self.marker in request.text][-1]


def test_a_turn_waits_through_the_loss_of_every_machine_and_goes_on_with_its_answer(site):
    first = add_handler(site, hold_seconds=0)
    approved, denied = ([Case(site, agent) for agent in AGENTS] for _ in range(2))
    question = Case(site, "claude", {"tool": "AskUserQuestion", "input": {"questions": [COLOUR]}})
    plan = Case(site, "claude", {"tool": "ExitPlanMode", "text": "Paint it"}, permission_mode="plan")
    asked = {case: eventually(case.session.parked, timeout=90) for case in (*approved, *denied, question, plan)}
    assert [found["kind"] for found in asked.values()] == ["approval"] * 6 + ["question", "plan"]
    assert not agent_processes(site.fleet, first)

    first.kill()
    first.destroy_disk()
    site.fleet.relays[-1].kill()
    site.fleet.add_relay()
    site.caller.wait_for_function("pi::respond")
    replies = {case: case.session.run_later(**case.request) for case in asked}
    for case in (*approved, plan):
        case.session.respond(asked[case])
    for case in denied:
        case.session.respond(asked[case], "deny", reason="not on a Friday")
    question.session.respond(asked[question], answers={COLOUR["question"]: "turquoise"})
    add_handler(site, data_dir=first.data_dir, isolation=sandbox.preferred())

    for case, reply in replies.items():
        assert (ending(reply.result()), reply.result()["result"], reply.result().get("warnings")) == (
            ENDED,
            "done",
            None,
        )
        types = case.session.frame_types()
        assert [types.count(kind) for kind in ("input_requested", "input_resolved", "agent_end")] == [1, 1, 1]
        assert case.last_request.count(f"{case.marker} SCRIPT") == 1  # A plan's file is named after the prompt.
    assert [case.log.read_text() for case in approved] == ["built\n"] * 3
    assert [(case.log.exists(), "not on a Friday" in case.last_request) for case in denied] == [(False, True)] * 3
    assert ("turquoise" in question.last_request, "User has approved" in plan.last_request) == (True, True)


def test_a_message_ends_no_command_and_reaches_the_model_once_through_a_hand_over(site):
    first, turns = add_handler(site), []
    for agent in AGENTS:
        session, gates, marker = Session(site.caller, agent, **MAY_RUN_COMMANDS), (site.gate(), site.gate()), unique()
        turn_id = session.start(f"{marker} {script(gates[0].step, gates[1].step, {'text': 'done'})}")
        turns.append((session, turn_id, gates, marker))
    messages = []
    for session, _, gates, _ in turns:
        for gate, word in zip(gates, ("early", "late"), strict=True):
            gate.wait_entered()
            messages.append(session.run_later(f"ASIDE {word}", on_busy="steer"))
            eventually(lambda: session.status()["waiting"] == 1)  # noqa: B023
            if word == "early":
                gate.open()
                eventually(lambda: session.status()["waiting"] == 0)  # noqa: B023
    hurry(first)
    first.wait()
    for _, _, gates, _ in turns:
        gates[1].open()
    add_handler(site)

    for session, turn_id, gates, marker in turns:
        outcome = session.outcome(turn_id)
        assert [messages.pop(0).result() for _ in gates] == [outcome] * 2
        assert (ending(outcome), gates[0].entries, session.frame_types().count("agent_end")) == (ENDED, 1, 1)
        last = [request.text for request in site.model.requests if marker in request.text][-1]
        assert (last.count("ASIDE early"), last.count("ASIDE late")) == (1, 1)


def test_a_call_whose_turn_is_stopped_is_not_run_by_a_later_turn_or_a_fork(site):
    add_handler(site, hold_seconds=1800)
    add_handler(site, hold_seconds=0, pool="parking")
    held, parked = Case(site, "claude"), Case(site, "claude", pool="parking")
    eventually(held.session.open_input, timeout=90)
    eventually(parked.session.parked, timeout=90)
    for case in (held, parked):
        case.session.call("stop")
        outcome = case.session.outcome(case.request["turn_id"])
        assert (ending(outcome), outcome.get("warnings")) == (ABORTED, None)
    for session in (parked.session.fork(), parked.session, held.session):
        assert ending(session.run(on_input="deny", permission_mode="bypassPermissions")) == ENDED
    assert (held.log.exists(), parked.log.exists()) == (False, False)
