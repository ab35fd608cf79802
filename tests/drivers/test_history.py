"""Forks, rewinds and deletions as a caller makes them, on three handlers with the real CLIs."""

import math
import re

import pytest

from tests.harness import Fleet, eventually, sandbox, script
from tests.harness.agents import files_holding
from tests.harness.examples import examples
from tests.harness.sessions import CLAUDE_REQUEST_USD, ENDED, MAY_RUN_COMMANDS, SUBAGENTS, Session, ending, unique
from tests.harness.tools import installed_agents

pytestmark = pytest.mark.xdist_group("history")

# OpenCode takes seconds of CPU for each start, so its forks are tested on its driver alone.
AGENTS = ["claude", "codex", pytest.param("pi", marks=pytest.mark.tools)]
FORKS = examples(10, least=4)
SLOTS = math.ceil((FORKS + 1) / 3)  # With their parent, the forks need all three handlers.
# Each of these is a turn that takes the earlier ones out of what the model sees.
FORGETTING = {
    "claude": [{"prompt": "/compact"}, {"prompt": "/clear"}],
    "codex": [{"prompt": "hi", "codex_config": {"model_auto_compact_token_limit": 50}}],
}


@pytest.fixture(scope="module")
def running_three(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("three")) as fleet:
        fleet.settings["agents"] = [name for name in installed_agents() if name != "opencode"]
        fleet.add_relay(wait=False)
        for number, name in enumerate("abc"):
            (temporary := fleet.directory / f"t{name}").mkdir()
            sandbox.give_away(temporary)
            isolation = sandbox.alternating(number)
            fleet.add_handler(name, wait=False, slots=SLOTS, env={"TMPDIR": temporary}, isolation=isolation)
        fleet.wait_ready()
        yield fleet


@pytest.fixture
def three(request, running_three):
    with running_three.lent_to(request) as fleet:
        yield fleet


@pytest.fixture(params=AGENTS)
def parent(request, three):
    return Session(three.caller(), request.param, **MAY_RUN_COMMANDS)


def writing(word, *steps, hold=None):
    """A prompt whose turn leaves the word in a file, in a tool's output and in the conversation."""
    return f"say {word} " + script(*steps, {"shell": f"echo {word} >> words; cat words", "hold": hold})


def run(session, prompt, **fields):
    reply = session.run(prompt, **fields)
    assert ending(reply) == ENDED, reply
    return reply


def heard(fleet, word):
    """The words of the prompts in the model's last request for the turn that had this one."""
    request = next(request for request in reversed(fleet.model.requests) if f"say {word} " in request.text)
    return re.findall(r"say (\S+) SCRIPT", request.text)


def on_disk(fleet, *words):
    folders = (*(handler.directory for handler in fleet.handlers.values()), *fleet.directory.glob("t?"))
    return [path for folder in folders for word in words for path in files_holding(folder, word.encode())]


def gone(fleet, *words):
    def is_gone():
        assert on_disk(fleet, *words) == []
        return True

    eventually(is_gone, f"{words} to leave the handlers' disks")


def test_forks_run_at_once_with_their_own_history_and_files_and_outlive_their_parent(three, parent):
    shared, later, together = unique("shared"), unique("later"), unique()
    first = run(parent, writing(shared, *SUBAGENTS.get(parent.agent, ())))
    going_on = parent.start(writing(later, hold=together))
    forks = {unique("own"): parent.fork(after_turn_id=first["turn_id"]) for _ in range(FORKS)}
    turns = {word: one.start(writing(word, hold=together)) for word, one in forks.items()}
    eventually(lambda: three.model.held(together) == FORKS + 1, "the parent and all its forks to ask the model")
    three.model.release(together)

    outcomes = [one.outcome(turns[word]) for word, one in forks.items()] + [parent.outcome(going_on)]
    for (word, one), outcome in zip([*forks.items(), (later, parent)], outcomes, strict=True):
        assert ending(outcome) == ENDED
        assert heard(three, word) == one.last_output().split() == [shared, word]
    assert {outcome["handler"] for outcome in outcomes} == set("abc")
    native_ids = {outcome[key] for outcome in outcomes for key in outcome if re.fullmatch(r"\w+_\w+_id", key)}
    assert len(native_ids) == FORKS + 1
    word, one = forks.popitem()
    inherited, own = one.call("turns::list")["turns"]
    assert (inherited["turn_id"], own["prompt"]) == (
        first["turn_id"],
        writing(word, hold=together),
    )
    assert own["usage"]["input_tokens"] == 200
    assert one.record.get("total_cost_usd", 0) == pytest.approx(own["cost_usd"] or 0)
    assert parent.agent != "claude" or own["cost_usd"] == pytest.approx(2 * CLAUDE_REQUEST_USD)

    assert on_disk(three, later)
    for session in (parent, *forks.values()):
        session.call("sessions::delete")
    gone(three, later, *forks)
    run(one, writing(again := unique("again")))
    assert heard(three, again) == one.last_output().split() == [shared, word, again]
    assert three.model.requests[-1].text.count("has been forked") == 1

    grandchild = one.fork()
    one.call("sessions::delete")
    gone(three, shared)
    run(grandchild, writing(last := unique("last")))
    assert heard(three, last) == grandchild.last_output().split() == [shared, word, again, last]
    assert three.model.requests[-1].text.count("has been forked") == 2
    grandchild.call("sessions::delete")
    gone(three, shared)


def test_a_rewind_is_exact_across_subagents_compactions_and_new_conversations(three, parent):
    kept, undone, fresh, after = map(unique, ("kept", "undone", "fresh", "after"))
    first = run(parent, writing(kept))
    second = run(parent, writing(undone, *SUBAGENTS.get(parent.agent, ())))
    for request in FORGETTING.get(parent.agent, ()):
        run(parent, **request)
    run(parent, writing(fresh), new_conversation=True)
    spent = parent.record.get("total_cost_usd", 0)

    parent.call("sessions::rewind", after_turn_id=first["turn_id"])

    gone(three, undone)
    assert parent.record["usage"] == first["usage"]
    reply = run(parent, writing(after))
    assert heard(three, after) == parent.last_output().split() == [kept, after]
    assert (reply["result"], "has been forked" in three.model.requests[-1].text) == ("reply 4", False)
    own = parent.call("turns::list")["turns"][-1]
    assert own["usage"]["input_tokens"] == 200
    assert reply.get("total_cost_usd", 0) == pytest.approx(spent + (own["cost_usd"] or 0))

    # The next turn follows at once, so its handler may not have heard of this rewind, and has the agent warm.
    parent.call("sessions::rewind", after_turn_id=second["turn_id"])
    run(parent, writing(last := unique("last")))
    assert heard(three, last) == parent.last_output().split() == [kept, undone, last]
    parent.call("sessions::delete")
    gone(three, kept)
