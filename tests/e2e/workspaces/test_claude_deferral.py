"""Taking a parked call up edits Claude Code's transcript, and what is stored must stay whole."""

from tests.harness import script
from tests.harness.sessions import ENDED, Session, ending


def test_a_conversation_in_which_a_call_was_taken_up_resumes_elsewhere_and_keeps_its_earlier_turns(fleet):
    fleet.add_relay(agents="claude")
    first = fleet.add_handler("a", agents="claude", hold_seconds=0)
    session = Session(fleet.caller(), "claude", on_input="wait", permission_mode="default")
    earlier = session.run()["turn_id"]
    turn_id = session.start(script({"shell": "echo $((6 * 7))OUT | tee -a log"}, {"text": "done"}))
    session.respond(session.parked())
    assert ending(session.outcome(turn_id)) == ENDED

    first.kill()
    first.destroy_disk()
    fleet.add_handler("b", agents="claude", data_dir=first.data_dir)

    assert ending(session.run(script({"shell": "cat log"}))) == ENDED
    said = fleet.model.requests[-1].text
    assert (session.last_output(), said.count("42OUT"), "has not run" in said) == ("42OUT", 2, False)
    assert session.fork(after_turn_id=earlier).run()["result"] == "reply 2"
