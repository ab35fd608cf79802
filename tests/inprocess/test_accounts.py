"""Accounts as callers and operators meet them."""

from tests.harness.sessions import ENDED, Session, ending, listed, refused, unique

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
    for name in ("", "*", "a\x1b[2J", "a\n", " a", "a" * 101, 7):
        with refused("invocation_failed", "account"):
            claude.run(account=name)
    assert claude.record is None


def test_the_commands_give_and_show_an_account(pooled, new_shell, claude):
    shell = new_shell(pooled.settings)
    shell.run("run", "-s", claude.id, "--account", ODD, "hi")
    assert ODD in shell.run("status", claude.id).out
    assert [ODD in line for line in shell.run("sessions", "--account", ODD).out.splitlines()] == [False, True]
