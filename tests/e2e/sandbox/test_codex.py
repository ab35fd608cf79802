"""What a sandboxed Codex can do to its gate and to its databases, and what its turn costs in sandboxes."""

import pytest

from tests.harness import Fleet, sandbox, script
from tests.harness.sessions import ENDED, Session, ending

pytestmark = pytest.mark.tools

SPOILING = """
rm /run/turnpike/gate; mv /run/turnpike /run/moved; test -S /run/turnpike/gate && echo in place
echo 'touch profile-ran' > ~/.bash_profile; echo junk > ~/.codex/config.toml
test -L ~/.codex/skills/.system && ! touch ~/.codex/skills/.system/planted && echo shared skills
mkfifo $TMPDIR/../state/goals_9.sqlite
"""


def test_a_turn_starts_one_sandbox_and_leaves_the_next_nothing_that_passes_the_gate():
    with sandbox.open_directory() as directory, Fleet(directory) as fleet:
        (starts := directory / "starts").touch()
        (counting := directory / "bwrap").write_text(f'#!/bin/sh\necho >> {starts}\nexec {sandbox.BWRAP} "$@"\n')
        starts.chmod(0o666)
        counting.chmod(0o755)
        fleet.add_relay(wait=False, config={"gate": ["codex"]})
        handler = fleet.add_handler("a", isolation="sandbox", agents="codex", bwrap_executable=counting, wait=False)
        fleet.wait_ready()
        caller, asked = fleet.caller(), []
        caller.serve("policy::check_permissions", lambda question: asked.append(question) or {"decision": "allow"})
        session = Session(caller, "codex", iii_context=False, sandbox_mode="danger-full-access")

        reply = session.run(script({"shell": SPOILING}))
        assert (ending(reply), [warning["code"] for warning in reply["warnings"]]) == (ENDED, ["thread_state_lost"])
        assert {"in place", "shared skills"} <= set(session.last_output().splitlines())
        assert "skill-creator" in fleet.model.requests[-1].text

        before = starts.stat().st_size
        assert ending(session.run(script({"shell": "echo files: $(ls)"}), sandbox_mode="workspace-write")) == ENDED
        assert (session.last_output(), len(asked), starts.stat().st_size - before) == ("files:", 2, 1)

        # The home is reset under the warm process, which still finds its own sandbox and asks this turn's gate.
        (home,) = (found.parent for found in handler.directory.rglob(".codex/sessions"))
        (home / "AGENTS.md").write_text("ROGUE")
        assert ending(session.run(script({"shell": "echo warm"}), sandbox_mode="workspace-write")) == ENDED
        assert (session.last_output(), len(asked), starts.stat().st_size - before) == ("warm", 3, 1)
        assert "ROGUE" not in fleet.model.requests[-1].text

        next(home.glob("tmp/*/*")).joinpath("ls").symlink_to("/bin/pwd")
        assert ending(session.run(script({"shell": "echo files: $(ls)"}), sandbox_mode="workspace-write")) == ENDED
        assert (session.last_output(), starts.stat().st_size - before) == ("files:", 2)

        reply = session.run(additional_directories=[str(handler.home)])
        assert (reply["error_code"], "sandbox_mounts" in reply["result"]) == ("agent_start_failed", True)
