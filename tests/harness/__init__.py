"""Real servers, real services and the official SDK as the caller, for tests that read like a user's story.

    def test_a_session_moves(fleet):
        relay, a, b = fleet.add_services(handlers=["a", "b"])
        caller = fleet.caller()
        events = caller.bind("claude::agent-event", "s1")
        reply = caller.call_later("claude::run", {"session_id": "s1", "prompt": script({"hold": "go"})})
        eventually(lambda: fleet.model.held("go"))
        fleet.model.release("go")
        assert reply.result()["result"] == "reply 1"
        events.wait_for("agent_end")

`TEST_TIME_SCALE=3` triples every timeout. `III_BIN=/path/to/iii` puts a real engine in place of the stand-in bus.
"""

from iii import InvocationError

from tests.harness.caller import Caller
from tests.harness.collector import Collector
from tests.harness.fleet import Fleet
from tests.harness.waiting import eventually, scaled
from turnpike_dev.bus import BusOptions
from turnpike_dev.model import script

__all__ = ["BusOptions", "Caller", "Collector", "Fleet", "InvocationError", "eventually", "scaled", "script"]
