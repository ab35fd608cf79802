"""A session outlives whatever its agent, or a handler, does to the directories that its sandbox has mounted."""

import pytest

from tests.harness import Fleet, sandbox, script
from tests.harness.sessions import ENDED, MAY_RUN_COMMANDS, Session, ending
from turnpike_core.runtime.trees import remove

pytestmark = pytest.mark.tools


def test_a_replaced_workspace_costs_no_turn_and_a_home_full_of_links_one():
    with sandbox.open_directory() as directory, Fleet(directory) as fleet:
        fleet.add_relay(wait=False)
        fleet.add_handler("a", isolation="sandbox", agents="claude", wait=False)
        fleet.wait_ready()
        session = Session(fleet.caller(), iii_context=False, **MAY_RUN_COMMANDS)

        def shell(command):
            reply = session.run(script({"shell": command}))
            assert ending(reply) == ENDED, reply
            return session.last_output()

        workspace = shell("echo one > file; pwd")
        remove(directory / workspace)  # As a handler that shares the disk would, under the warm agent.
        assert shell("cat file") == "one"

        (canaries := directory / "canaries").mkdir()
        (canaries / "file").write_text("alive")
        sandbox.give_away(canaries)
        spoil = f"touch ~/junk; cd ~/.claude; mv projects gone; ln -s {canaries} projects"
        assert session.run(script({"shell": spoil}))["error_code"] == "transcript_not_saved"
        assert shell("cat file; test -e ~/junk || echo new home") == "one\nnew home"
        assert [(file.name, file.read_text()) for file in canaries.iterdir()] == [("file", "alive")]
