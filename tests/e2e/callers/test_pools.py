"""Routes and cost caps with real agents. `tests/inprocess/test_pools.py` has the rules of pools and routes."""

import pytest

from tests.harness import script
from tests.harness.sessions import CLAUDE_REQUEST_USD, ENDED, ending, failed

# These make an answer from the scripted model cost Codex what it costs Claude.
CODEX_PRICES = {"*": {"input": 5, "output": 10}}


def test_a_route_gives_an_editors_path_a_pool_and_a_workspace(claude, live, repos):
    workspace = {"repo": repos.create("app", {"src/main.py": "from the repository"})}
    live(routes=[{"cwd_prefix": "/Users/ada/app", "workspace": workspace, "pool": "batch"}])
    assert claude.run(script({"shell": "cat main.py"}), cwd="/Users/ada/app/src")["handler"] == "b"
    assert claude.last_output() == "from the repository"


def test_a_session_at_its_cost_cap_gets_no_more_turns(pooled, session, live):
    cap = 1.5 * CLAUDE_REQUEST_USD
    live(codex_prices=CODEX_PRICES, max_session_cost_usd=cap)
    assert ending(session.run()) == ENDED
    assert ending(session.run(max_session_cost_usd=cap / 2)) == failed("max_session_cost_exceeded")
    session.run()
    for asked in (None, 100):
        reply = session.run(max_session_cost_usd=asked)
        assert (ending(reply), f"${cap:g}" in reply["result"]) == (failed("max_session_cost_exceeded"), True)
    assert len(pooled.model.requests) == 2
    assert session.record["total_cost_usd"] == pytest.approx(2 * CLAUDE_REQUEST_USD)

    live(codex_prices=CODEX_PRICES)
    assert ending(session.run()) == ENDED


def test_claude_is_stopped_within_the_turn_that_reaches_the_cost_cap(pooled, claude):
    claude.run()
    reply = claude.run(script(*[{"shell": "true"}] * 9), max_session_cost_usd=2.5 * CLAUDE_REQUEST_USD)
    assert ending(reply) == failed("max_session_cost_exceeded")
    assert len(pooled.model.requests) == 3
    assert reply["total_cost_usd"] == pytest.approx(3 * CLAUDE_REQUEST_USD)
