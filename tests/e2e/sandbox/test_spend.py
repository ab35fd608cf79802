"""The ledger of a sandboxed turn, in which the proxy counts the calls that the CLI does not know of."""

import shlex
import sys

import pytest

from tests.harness import Fleet, eventually, sandbox, script
from tests.harness.sessions import ABORTED, CLAUDE_REQUEST_USD, ENDED, MAY_RUN_COMMANDS, Session, ending, failed
from turnpike_functions.hosts.grant import PROXY_PORT

pytestmark = pytest.mark.tools

PRICES = {"dear": {"input": 1e4, "output": 0}, "*": {"input": 1, "output": 1}}  # A call to `dear` costs $1.
CALLING = f"""
import http.client, json, time
body = json.dumps(dict(model="dear", max_tokens=9, messages=[dict(role="user", content="hi")]))
for _ in range(600):
    proxy = http.client.HTTPConnection("127.0.0.1", {PROXY_PORT})
    proxy.request("POST", "/model/anthropic/v1/messages", body)
    proxy.getresponse().read()
    time.sleep(0.05)
"""


def test_a_cut_call_and_a_commands_calls_are_estimates_and_a_budget_ends_the_command():
    with sandbox.open_directory() as directory, Fleet(directory) as fleet:
        fleet.add_relay(wait=False, config={"prices": PRICES, "accounts": {"team": {"budget_usd": 3}}})
        fleet.add_handler("a", isolation="sandbox", agents="claude", wait=False)
        fleet.wait_ready()
        session = Session(caller := fleet.caller(), account="team", iii_context=False, **MAY_RUN_COMMANDS)

        def rows():
            return caller.call("turnpike::spend", {"account": "team", "group_by": ["model"]})["rows"]

        assert ending(session.run()) == ENDED
        assert [(row["cost_usd"], row["estimated"]) for row in rows()] == [(CLAUDE_REQUEST_USD, False)]

        turn_id = session.start(script({"text": "never", "hold": "cut"}))
        eventually(lambda: fleet.model.held("cut"))
        session.call("stop")
        assert ending(session.outcome(turn_id)) == ABORTED
        assert [(row["cost_usd"] > CLAUDE_REQUEST_USD, row["estimated"]) for row in rows()] == [(True, True)]

        reply = session.run(script({"shell": shlex.join([sys.executable, "-IS", "-c", CALLING])}))
        served = sum(request["model"] == "dear" for request in fleet.model.requests)
        [dear] = [row for row in rows() if row["model"] == "dear"]
        assert (ending(reply), dear["estimated"]) == (failed("budget_exceeded"), True)
        assert 3 <= dear["cost_usd"] <= served < dear["cost_usd"] + 2  # The last call may have been cut.
        assert reply["total_cost_usd"] == pytest.approx(sum(row["cost_usd"] for row in rows()))
