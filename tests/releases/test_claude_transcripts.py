"""A Claude session goes back and forth between a release's handler and today's, and keeps its whole history."""

import re

from tests.harness import script
from tests.harness.sessions import ENDED, MAY_RUN_COMMANDS, Session, ending, failed
from tests.releases.test_rolling_upgrade import release as release  # the fixture
from turnpike_core.store.keys import session_key


def test_each_side_resumes_the_whole_history_that_the_other_stored(fleet, release):
    fleet.add_relay(wait=False)
    fleet.add_handler("old", wait=False, agents="claude", pool="old", env=release.env)
    fleet.add_handler("new", wait=False, agents="claude", pool="new")
    fleet.wait_ready()
    claude = Session(fleet.caller(), **MAY_RUN_COMMANDS)

    def transcripts():
        names = fleet.redis.hkeys(f"turnpike:manifest:{session_key('claude', claude.id)}")
        return sum(name.endswith(b".jsonl") for name in names)

    def remembered(pool):
        assert ending(claude.run("Again", pool=pool)) == ENDED
        return re.findall("AHAH|OHOH", fleet.model.requests[-1].text)

    # Other options make the next turn start a new process, which notices the new repository.
    claude.run(script({"shell": "git init -q && git commit -q --allow-empty -m first"}), pool="old", max_turns=9)
    claude.run(script({"tool": "EnterWorktree", "input": {"name": "w"}}, {"text": "AH", "repeat": 2}))
    claude.run(script({"text": "OH", "repeat": 2}))
    assert (transcripts(), remembered("old")) == (2, ["OHOH"])
    assert (remembered("new"), transcripts()) == (["AHAH", "OHOH"], 1)

    task = {"tool": "TaskCreate", "input": {"subject": "A task", "description": "Stored in a folder of its own"}}
    claude.run(script(task), model="claude-sonnet-4-5")
    fleet.model.refuse(lambda request: "POISON" in request.text, 400)
    assert ending(claude.run("POISON")) == failed("request_refused")
    assert remembered("old") == ["AHAH", "OHOH"]
    claude.run(script({"tool": "TaskList"}))
    assert "A task" in claude.last_output()
