"""Workers that take the relay's calls and never answer."""

import asyncio

import pytest

from tests.harness import BusOptions, eventually
from tests.harness.sessions import ENDED, Session, ending

CALLED = ("directory::system-prompts::get", "directory::skills::index", "stream::set", "state::get", "session::ensure")


@pytest.mark.fleet(bus=BusOptions(streams=False, state=False))
def test_turns_and_their_events_go_on_when_no_neighbour_answers(fleet):
    unanswered = []  # the SDK keeps no reference to a call, and answers with an error when one is collected

    async def never(payload):
        unanswered.append(answer := asyncio.get_running_loop().create_future())
        await answer

    neighbour = fleet.caller()
    for function_id in CALLED:
        neighbour.serve(function_id, never)
    relay, _ = fleet.add_services(agents="claude")
    session = Session(fleet.caller(), parent_session_id="parent")
    events = session.bind()

    assert ending(session.run()) == ENDED
    assert "# iii runtime" in fleet.model.requests[-1].text
    for noun in ("stream", "directory"):
        eventually(
            lambda noun=noun: any(f"{noun}::" in line and "(timeout)" in line for line in relay.log.splitlines())
        )

    assert ending(session.run()) == ENDED
    events.wait_for("agent_end", count=2)
    assert (relay.running, "Traceback" in relay.log) == (True, False)
    for answer in unanswered:  # or the SDK prints a traceback for each when Python exits
        answer.get_loop().call_soon_threadsafe(answer.set_result, None)
