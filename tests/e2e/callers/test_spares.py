"""A new session's first turn takes a process that was started ahead, and none of that shows to the caller."""

import psutil
import pytest

from tests.chaos.deployment import gauge
from tests.harness import eventually, script
from tests.harness.faults import answers_of
from tests.harness.sessions import CLAUDE_REQUEST_USD, ENDED, Session, ending


def test_a_session_begun_on_a_spare_is_like_any_other_and_a_dead_spare_costs_no_turn(pooled, claude, add_handlers):
    pool, handler = add_handlers(spare_processes=1, isolation="none")

    def paused_spare(besides=None):
        eventually(lambda: gauge(handler, "turnpike_handler_spare") == 1)
        commands = answers_of(psutil.Process(handler.pid).children(), "cmdline")
        (found,) = {process for process, words in commands.items() if "--await-claim" in words} - {besides}
        eventually(lambda: found.status() == psutil.STATUS_STOPPED)
        return found

    def new_session():
        return Session(claude.caller, **claude.fields, pool=pool)

    new_session().run("Remember QUINCE")
    spare, session = paused_spare(), new_session()
    for prompt in ("Remember PLUM ", ""):
        reply = session.run(prompt + script({"shell": "touch mine; echo $PPID"}))
        assert session.last_output() == str(spare.pid)
    assert reply["total_cost_usd"] == pytest.approx(4 * CLAUDE_REQUEST_USD)
    fork = session.fork()
    assert fork.run(script({"shell": "ls"}), pool="batch")["result"] == "reply 6"
    said = pooled.model.requests[-1].text
    assert (fork.last_output(), "PLUM" in said, "QUINCE" in said) == ("mine", True, False)

    paused_spare(besides=spare).kill()
    assert ending(new_session().run()) == ENDED
    assert (handler.log.count("took a spare process"), handler.log.count("get no spare")) == (1, 1)
