"""A health check runs the agent's CLI, and may take minutes. A turn that waits for one can still be ended."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.harness.waiting import scaled, until
from turnpike_core.config.config_file import Configuration
from turnpike_core.contract.turns import Outcome
from turnpike_core.errors import AgentStartFailed, AuthFailed
from turnpike_functions.agents.protocol import Ending
from turnpike_functions.health import NOT_CHECKED


class SlowCheck:
    """Stands in for a driver's look at its login, and finds none once `answer` is set."""

    def __init__(self):
        self.begun, self.answer = asyncio.Event(), asyncio.Event()

    async def __call__(self, turn, job):
        self.begun.set()
        await self.answer.wait()
        return "no login"


async def fail_to_start(turn, job):
    raise AgentStartFailed("it would not start")


async def refuse_the_login(cli):
    return Ending(Outcome(num_turns=1).failed(AuthFailed("invalid key")))


async def held_by_a_check(deployment, failure, **fields):
    """A handler whose turn has failed in that way, and the check that the turn is waiting for."""
    handler = await deployment.add_handler("slow", refuse_the_login)
    handler.agent.login_problem = check = SlowCheck()
    if failure == "start":
        handler.agent.prepare = fail_to_start
    await deployment.admit("turn", **fields)
    await until(check.begun.is_set)
    return handler, check


@pytest.mark.parametrize(("failure", "ending"), [("start", "aborted"), ("login", "error")])
async def test_a_stop_ends_the_turn_and_the_handler_still_finds_that_it_is_broken(deployment, failure, ending):
    _, check = await held_by_a_check(deployment, failure)

    _, effects = await deployment.store.turns.stop("claude", "turn", None)
    await deployment.broker.announce(effects)

    assert (await deployment.outcome("turn")).stop_reason == ending
    check.answer.set()

    async def is_known_to_be_broken():
        return (await deployment.presence("slow")).problems == {"claude": "no login"}

    await until(is_known_to_be_broken)


@pytest.mark.parametrize("failure", ["start", "login"])
async def test_a_drain_leaves_the_turn_to_another_handler(deployment, failure):
    slow, _ = await held_by_a_check(deployment, failure)
    await deployment.add_handler("sound")

    slow.shutdown.ask()
    slow.shutdown.ask()  # The second signal hands turns over at once.

    await asyncio.wait_for(slow.exited(), scaled(30))
    assert "handed the turn over" in slow.log
    assert (await deployment.outcome("turn")).result == "done"


async def test_a_new_handler_takes_one_agents_turns_while_it_still_checks_another(deployment):
    own = {"name": "new", "agents": ("claude", "codex"), "data_dir": deployment.directory / "data"}
    handler = deployment.start_handler(Configuration(deployment.settings.model_copy(update=own)), refuse_the_login)
    handler.agent.login_problem = SlowCheck()

    async def once_it_takes_turns():
        presence = await deployment.presence("new")
        return presence and presence.agents and presence

    presence = await until(once_it_takes_turns)
    assert (presence.agents, presence.problems) == (["codex"], {"claude": NOT_CHECKED})


async def test_a_dead_mount_does_not_take_the_threads_that_look_up_servers(deployment, monkeypatch):
    stuck, mounted = threading.Event(), threading.Event()

    def look_at_the_disk(folders, min_free):
        stuck.set()
        mounted.wait()

    monkeypatch.setattr("turnpike_functions.health.disk_problem", look_at_the_disk)
    (loop := asyncio.get_running_loop()).set_default_executor(ThreadPoolExecutor(1))
    handler = asyncio.create_task(deployment.add_handler("new", refuse_the_login))
    try:
        await until(stuck.is_set)
        await until(lambda: loop.getaddrinfo("127.0.0.1", None))
    finally:
        mounted.set()
        await handler


async def test_max_duration_ms_ends_the_turn_with_the_failure_of_its_start(deployment):
    await held_by_a_check(deployment, "start", max_duration_ms=int(scaled(1000)))
    assert (await deployment.outcome("turn")).error_code == "agent_start_failed"
