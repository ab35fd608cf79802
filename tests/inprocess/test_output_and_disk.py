"""A turn that prints or writes more than its handler allows."""

import os
import sys
import threading

import pytest

from tests.harness.fake_agent import answer
from tests.harness.waiting import until
from turnpike_core.contract.turns import Outcome
from turnpike_core.runtime.tasks import forever
from turnpike_core.store.keys import session_key
from turnpike_functions.agents.protocol import Ending


def print_lines(cli, count):
    for _ in range(count):
        cli.emit({"text": "x" * 988}, [])  # 1,000 bytes


@pytest.mark.parametrize("then", [answer, lambda cli: forever()], ids=["finishes", "runs on"])
async def test_a_turn_ends_at_max_feed_bytes_and_its_session_goes_on(deployment, then):
    async def behave(cli):
        print_lines(cli, int(cli.turn.spec.prompt))
        return await (then if cli.turn.spec.prompt == "11" else answer)(cli)

    await deployment.add_handler(behave=behave, max_feed_bytes=10_000)
    assert (await deployment.run("noisy", "session", "11")).error_code == "output_too_large"
    assert deployment.redis.xlen(deployment.key("feed", session_key("claude", "session"), "raw")) == 10
    assert (await deployment.run("at the limit", "session", "10")).result == "done"


async def test_a_turns_events_are_counted_across_its_handlers(deployment):
    async def behave(cli):
        print_lines(cli, 6)
        return Ending(Outcome(), unfinished=not cli.turn.continuing)

    await deployment.add_handler(behave=behave, max_feed_bytes=10_000)
    assert (await deployment.run("turn")).error_code == "output_too_large"


@pytest.fixture
def eager_du(monkeypatch):
    monkeypatch.setattr("turnpike_functions.turn.limits._DISK_SECONDS", 0.01)
    monkeypatch.setattr("turnpike_functions.turn.limits._DISK_REST", 1)


@pytest.mark.parametrize("where", ["ignored", "temporary"])
async def test_a_turn_that_fills_the_disk_is_ended_and_keeps_its_work(deployment, where, eager_du):
    async def behave(cli):
        workspace = cli.turn.cwd
        if cli.turn.spec.prompt == "look":
            return Ending(Outcome(result=" ".join(sorted(path.name for path in workspace.iterdir()))))
        (workspace / ".gitignore").write_text("large")
        ((workspace if where == "ignored" else cli.scratch) / "large").write_bytes(b"x" * 2_000_000)
        return await forever()

    await deployment.add_handler(behave=behave, max_session_disk_bytes=1_000_000)
    assert (await deployment.run("fills", "session")).error_code == "max_session_disk_exceeded"
    assert (await deployment.run("next", "session", "look")).result == ".gitignore"


async def test_a_turn_that_finishes_as_it_passes_the_disk_limit_keeps_its_ignored_files(deployment, eager_du):
    async def finish_all_the_same(cli):
        (cli.turn.cwd / ".gitignore").write_text("large")
        (large := cli.turn.cwd / "large").write_bytes(b"x" * 2_000_000)
        cli.heeds_interrupts = False
        await cli.interrupted.wait()
        return Ending(Outcome(result=str(large)))

    await deployment.add_handler(behave=finish_all_the_same, max_session_disk_bytes=1_000_000)
    assert os.path.lexists((await deployment.run("turn")).result)


async def test_a_set_up_command_that_fills_the_disk_leaves_nothing_on_it(deployment, eager_du):
    await deployment.add_handler(max_session_disk_bytes=1_000_000)
    outcome = await deployment.run("turn", workspace={"setup": "head -c 2000000 /dev/urandom > large; sleep 60"})
    assert (outcome.error_code, list(deployment.directory.rglob("large"))) == ("max_session_disk_exceeded", [])


async def test_a_turns_end_does_not_wait_for_its_disk_to_be_measured(deployment, eager_du, monkeypatch):
    measuring, done = threading.Event(), threading.Event()

    async def behave(cli):
        await until(measuring.is_set)
        return await answer(cli)

    monkeypatch.setattr("turnpike_functions.workspaces.places.disk_usage", lambda *_: measuring.set() or done.wait())
    await deployment.add_handler(behave=behave, slots=1)
    try:
        assert [(await deployment.run(turn_id)).result for turn_id in ("first", "second")] == ["done"] * 2
    finally:
        done.set()


async def test_a_set_up_command_ends_at_max_turn_memory_bytes_without_a_sandbox_too(deployment):
    await deployment.add_handler(max_turn_memory_bytes=20 << 20)
    holding = f"{sys.executable} -ISc 'import time; held = b\"x\" * (40 << 20); time.sleep(20)' hunter2"
    outcome = await deployment.run("large", "session", workspace={"setup": holding})
    assert outcome.error_code == "max_turn_memory_exceeded"
    assert "max_turn_memory_bytes is 20971520" in outcome.result
    assert "hunter2" not in outcome.result
