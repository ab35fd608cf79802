"""Spending as callers and operators meet it."""

import asyncio
import json
import time
from datetime import UTC, datetime

import pytest

from tests.harness import eventually
from tests.harness.sessions import ENDED, Session, ending, failed, refused, unique
from tests.harness.waiting import until
from turnpike_core.contract.turns import Outcome
from turnpike_core.runtime.tasks import forever
from turnpike_core.store.ledger import Ledger
from turnpike_functions.agents.protocol import Ending

DAY_MS = 86_400_000
ODD = "[red]m\x1b[2J"
PRICES = {"*": {"input": 1e4, "output": 0}}


def behave_so(pooled, monkeypatch, behave):
    for handler in pooled.handlers.values():
        monkeypatch.setattr(handler._lives[-1].agent, "behave", behave)


@pytest.fixture
def spending(pooled, monkeypatch):
    """Each agent reports a call of $2 and one without a cost. It then answers, or for the prompt "wait" never does."""

    async def behave(cli):
        cli.spend("big", 2, input_tokens=100, output_tokens=10)
        cli.spend(ODD, input_tokens=100)
        if cli.turn.spec.prompt == "wait":
            await forever()
        return Ending(Outcome(result="done", num_turns=1))

    behave_so(pooled, monkeypatch, behave)


def test_a_running_turn_shows_its_cost_and_keeps_it_when_it_is_stopped(spending, caller, claude, live):
    live(prices=PRICES)
    turn_id = claude.start("wait", account=(account := unique()))
    eventually(lambda: claude.result(turn_id)["cost_usd"] == 3)
    [listed] = claude.call("turns::list")["turns"]
    assert (listed["state"], listed["cost_usd"], listed["usage"]["input_tokens"]) == ("running", 3, 200)
    assert claude.record["total_cost_usd"] == 3

    claude.call("stop")
    assert claude.outcome(turn_id)["total_cost_usd"] == 3
    claude.call("sessions::delete")
    spent = caller.call("turnpike::spend", {"account": account, "group_by": ["model", "agent", "pool"]})
    assert spent["total_cost_usd"] == 3
    assert [(*list(row.values())[:4], row["usage"]["output_tokens"], row["estimated"]) for row in spent["rows"]] == [
        ("[red]m\\x1b[2J", "claude", "default", 1, 0, True),
        ("big", "claude", "default", 2, 10, False),
    ]


@pytest.mark.parametrize("cap", [2.5, 1.5])
def test_estimates_end_a_turn_past_its_sessions_cap_whatever_its_cli_knows(spending, claude, live, monkeypatch, cap):
    monkeypatch.setattr("turnpike_functions.turn.metering._CAP_SECONDS", 0.01)
    live(prices=PRICES)
    reply = claude.run("wait", max_session_cost_usd=cap)
    assert (ending(reply), reply["total_cost_usd"]) == (failed("max_session_cost_exceeded"), 3)


@pytest.mark.parametrize("code", ["budget_exceeded", "max_session_cost_exceeded"])
def test_the_proxy_is_shut_as_soon_as_a_turn_is_out_of_money(pooled, caller, claude, live, monkeypatch, code):
    serving = []

    async def ignore_the_interrupt(cli):
        cli.heeds_interrupts, grant = False, cli.job.grant
        serving.append(grant.holds())
        grant.on_model_call("big", {"input_tokens": 300})
        await until(cli.interrupted.is_set)
        serving.append(grant.holds() or grant.is_late())
        grant.on_refusal("the proxy serves a sandbox only during its turn")
        return Ending(Outcome().aborted())

    behave_so(pooled, monkeypatch, ignore_the_interrupt)
    monkeypatch.setattr("turnpike_functions.turn.metering._CAP_SECONDS", 0.01)
    live(prices=PRICES, accounts={(account := unique()): {"budget_usd": 2 if code == "budget_exceeded" else 9}})
    eventually(lambda: account in [found["name"] for found in caller.call("turnpike::fleet")["accounts"]])
    reply = claude.run(account=account, max_session_cost_usd=9 if code == "budget_exceeded" else 2)
    assert (ending(reply), reply["total_cost_usd"], serving) == (failed(code), 3, [True, False])
    assert [warning["message"] for warning in reply["warnings"]] == [f"the proxy was shut: {reply['result']}"]


def test_slow_reads_of_the_ledger_hold_up_no_list_and_no_large_request(caller, claude, monkeypatch):
    reading, done = [], []

    async def slow_rows(*_):
        reading.append(True)
        while not done:
            await asyncio.sleep(0.01)
        for row in ():
            yield row

    monkeypatch.setattr(Ledger, "rows", slow_rows)
    reads = [caller.call_later("turnpike::spend", {}) for _ in range(3)]
    try:
        eventually(lambda: len(reading) >= 2)
        assert ending(claude.run("x" * 100_000)) == ENDED
        assert len(claude.call("turns::list")["turns"]) == 1
    finally:
        done.append(True)
    assert [read.result()["rows"] for read in reads] == [[]] * 3


def test_spend_is_read_by_whole_days_and_in_a_bounded_reply(spending, caller, claude, monkeypatch):
    claude.run(account=(account := unique()))
    Session(caller).run(account=f"{account} too")

    def rows(**query):
        return caller.call("turnpike::spend", {"account": account} | query)["rows"]

    days = [datetime.fromisoformat(row["day"]).replace(tzinfo=UTC) for row in rows(group_by=["day"])]
    first_ms, end_ms = int(days[0].timestamp() * 1000), int(days[-1].timestamp() * 1000) + DAY_MS
    assert 0 <= time.time() * 1000 - first_ms < 2 * DAY_MS
    assert [row["cost_usd"] for row in rows(since_ms=first_ms + DAY_MS - 1, until_ms=end_ms - DAY_MS + 1)] == [2]
    assert rows(until_ms=first_ms) == rows(since_ms=end_ms) == rows(until_ms=0) == rows(since_ms=2**53) == []
    with refused("invocation_failed", "group_by"):
        rows(group_by=["session"])
    monkeypatch.setattr("turnpike_core.queries.spend.MAX_ROWS", 1)
    with refused("invocation_failed", "more than 1 rows"):
        rows(group_by=["model"])


def test_the_command_shows_names_as_text_and_marks_estimates(spending, pooled, new_shell, caller, claude):
    claude.run(account=(account := f"[bold]{unique()}"))
    shell = new_shell(pooled.settings)
    lines = shell.run("spend", "--account", account, "--by", "account", "--by", "model").out.splitlines()
    assert [line.split() for line in lines[1:]] == [
        [account, "[red]m\\x1b[2J", "100", "0", "0", "0", "~$0.00"],
        [account, "big", "100", "10", "0", "0", "$2.00"],
        ["$2.00", "in", "all"],
    ]
    period = "--since", "1900-01-01", "--until", f"{datetime.now(UTC):%Y-%m-%d}"
    shown = json.loads(shell.run("spend", "--account", account, *period, "--json").out)
    assert shown == caller.call("turnpike::spend", {"account": account, "group_by": ["account"]})
