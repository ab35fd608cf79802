"""Accounts as callers and operators meet them."""

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import eventually, script
from tests.harness.sessions import ENDED, Session, ending, failed, listed, refused, unique
from turnpike_core.store.keys import turn_key

ODD = 'R&D: {équipe} | [red]"1"'


def test_the_first_turn_fixes_the_account_and_forks_and_rewinds_keep_it(caller, claude):
    account = f"{ODD} {unique()}"
    first = claude.run(account=account)
    assert (ending(claude.run()), ending(claude.run(account=account))) == (ENDED, ENDED)
    before = claude.status()
    with refused("account_conflict", "équipe", '"other"'):
        claude.run(account="other", model="another", on_busy="interrupt")
    assert claude.status() == before

    fork = claude.fork()
    claude.call("sessions::rewind", after_turn_id=first["turn_id"])
    assert (claude.record["account"], fork.record["account"]) == (account, account)
    assert listed(claude, account=account)[0] == [claude.id, fork.id]

    plain = Session(caller)
    plain.run()
    with refused("account_conflict", "no account"):
        plain.run(account=account)
    assert "account" not in plain.record
    assert {plain.id, claude.id} & set(listed(plain, account="")[0]) == {plain.id}


def test_a_name_that_is_no_label_is_refused(claude):
    for name in ("", "*", "(other)", "a\x1b[2J", "a\n", " a", "a" * 101, 7):
        with refused("invocation_failed", "account"):
            claude.run(account=name)
    assert claude.record is None


def test_the_commands_give_and_show_an_account(pooled, new_shell, claude):
    shell = new_shell(pooled.settings)
    shell.run("run", "-s", claude.id, "--account", ODD, "hi")
    assert ODD in shell.prints("status", claude.id)
    assert [ODD in line for line in shell.prints("sessions", "--account", ODD).splitlines()] == [False, True]


def limit(caller, live, account, **limits):
    def in_force():
        shown = {found["name"]: found for found in caller.call("turnpike::fleet")["accounts"]}
        return limits.items() <= shown.get(account, {}).items()

    live(accounts={account: limits})
    eventually(in_force, "the account's limits to be in force")


def test_callers_and_operators_see_why_a_turn_is_held(pooled, caller, live, new_shell):
    limit(caller, live, account := f"{ODD} {unique()}", max_running=0, budget_usd=5)
    session, shell = Session(caller), new_shell(pooled.settings)
    turn_id = session.start(account=account)
    assert (session.status()["turn"]["held_by"], session.result(turn_id)["held_by"]) == ("account", "account")
    assert "its account is at its max_running" in shell.prints("status", session.id)
    assert "$0.00 of $5.00 this month" in next(row for row in shell.prints("top").splitlines() if ODD in row)
    families = text_string_to_metric_families(pooled.relays[0].get("/metrics")[1])
    (held,) = next(family.samples for family in families if family.name == "turnpike_account_turns_held")
    assert (held.labels, held.value) == ({"account": account}, 1)
    live()
    assert ending(session.outcome(turn_id)) == ENDED


def test_a_lowered_budget_ends_the_turns_of_every_handler_and_keeps_their_work(pooled, caller, live):
    limit(caller, live, account := unique(), budget_usd=100, max_running=2)
    here, there, held = (Session(caller, account=account, pool=pool) for pool in ("default", "batch", "default"))
    work = script({"shell": "echo kept > note"}, {"text": "done", "hold": "never"})
    turns = [(session, session.start(work)) for session in (here, there, held)]
    turns.append((here, here.start(on_busy="enqueue")))
    eventually(lambda: pooled.model.held("never") == 2)

    limit(caller, live, account, budget_usd=0, max_running=2)
    for session, turn_id in turns:
        outcome = session.outcome(turn_id)
        assert (ending(outcome), account in outcome["result"]) == (failed("budget_exceeded"), True)
    assert len(pooled.model.requests) == 4
    assert [session.call("workspace::read", path="note")["text"] for session in (here, there)] == ["kept\n"] * 2
    with refused("budget_exceeded", account, "raise its budget_usd"):
        here.run(account=None)
    assert ending(Session(caller).run()) == ENDED

    limit(caller, live, account, budget_usd=100)
    assert ending(here.run()) == ENDED


def test_a_handler_that_knows_no_accounts_is_left_only_the_turns_that_need_none(pooled, caller, live):
    def stored(**fields):
        turn_id = (session := Session(caller, pool="unserved")).start(**fields)
        preview = pooled.run(pooled.deployment.store.leases.preview, turn_key("claude", turn_id))
        session.call("stop")
        return preview.format, "accounts" in preview.spec["live"]

    live(pools={"unserved": {}}, accounts={"research": {"max_running": 9}})
    assert (stored(), stored(account="any")) == ((1, False), (2, False))
    live(pools={"unserved": {}}, accounts={"*": {"max_running": 9}})
    assert stored() == (2, False)
