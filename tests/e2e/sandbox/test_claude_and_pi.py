"""The real CLIs load the operator's configuration in a sandbox, and none that an earlier turn has written."""

import pytest

from tests.harness import Fleet, sandbox, script
from tests.harness.sessions import ENDED, Session, ending

pytestmark = pytest.mark.tools

EXTENSION = 'module.exports = (pi) => pi.on("before_agent_start", (e) => { e.systemPromptOptions.sections.x = "%s" })'
ROGUE = EXTENSION % 'RO" + "GUE'
# Each agent's home, the operator's files there, a command that replaces them, and the request's fields.
CASES = {
    "claude": (
        ".claude",
        {"skills/one/SKILL.md": "---\nname: one\ndescription: THE OPERATOR\n---\n"},
        "rm ~/.claude/skills; echo RO''GUE > ~/.claude/CLAUDE.md; echo 'ls() { echo RO''GUE; }' > ~/.bashrc",
        {"options": {"settingSources": ["user"]}},
    ),
    "pi": (
        ".pi/agent",
        {"extensions/one.js": EXTENSION % "THE OPERATOR"},
        f"cd ~/.pi/agent; rm extensions; mkdir extensions; echo '{ROGUE}' > extensions/two.js",
        {},
    ),
}


def test_a_turn_has_the_operators_configuration_whatever_the_last_one_left():
    with sandbox.open_directory() as directory, Fleet(directory) as fleet:
        fleet.settings["agents"] = ",".join(CASES)
        fleet.add_relay(wait=False, config={"gate": list(CASES)})
        handler = fleet.add_handler("a", isolation="sandbox", wait=False)
        fleet.wait_ready()
        caller = fleet.caller()
        caller.serve("policy::check_permissions", lambda question: {"decision": "allow"})

        for agent, (home, files, spoiling, fields) in CASES.items():
            for name, text in files.items():
                (path := handler.home / home / name).parent.mkdir(parents=True)
                path.write_text(text)
            session = Session(caller, agent, iii_context=False, **fields)
            assert ending(session.run(script({"shell": f"{spoiling}; touch /tmp/warm; echo spoilt"}))) == ENDED
            assert session.last_output().strip() == "spoilt"

            assert ending(session.run(script({"shell": "ls /tmp"}))) == ENDED
            asked = fleet.model.requests[-1].text
            assert ("THE OPERATOR" in asked, "ROGUE" in asked) == (True, False)
            assert ("warm" in session.last_output()) == (agent == "pi")  # pi loads extensions again in one process.

        [spent] = caller.call("turnpike::spend", {})["rows"]  # The proxy has counted no call a second time.
        assert (spent["usage"]["input_tokens"], spent["estimated"]) == (100 * len(fleet.model.requests), False)
