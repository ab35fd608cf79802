"""Which spares a handler keeps, and when it starts and ends them."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from tests.harness.waiting import until
from turnpike_core.config.settings import Settings
from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.tasks import forever
from turnpike_functions.warm import WarmPool


class Handler:
    """Its kinds are letters. A spare of the kind "!" fails to start, and one of the kind "?" never gets ready."""

    def __init__(self, **settings):
        self.warm = WarmPool(Settings(**settings))
        self.spares, self.started, self.agents = self.warm.spares, "", []

    async def begin(self, kind):
        """Whether the turn got a spare, and the event that ends the turn."""

        async def start():
            self.started += kind
            if kind == "!":
                raise AgentStartFailed("unknown option")
            if kind == "?":
                await forever()
            self.agents.append(agent := Mock(end=AsyncMock(), kind=kind, is_taken=False))
            return agent

        if taken := self.spares.take(kind):
            assert taken.kind == kind
            taken.is_taken = True
        self.spares.expect(kind, start, over := asyncio.Event())
        await settled()
        return bool(taken), over

    async def run(self, kinds):
        """First turns, one after the other. Gives those that got a spare in capitals."""
        found = ""
        for kind in kinds:
            took, over = await self.begin(kind)
            over.set()
            await settled()
            found += kind.upper() if took else kind
        return found

    @property
    def unended(self):
        return "".join(agent.kind for agent in self.agents if not (agent.is_taken or agent.end.await_count))


async def settled():
    for _ in range(10):
        await asyncio.sleep(0)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr("turnpike_functions.spares._HEAD_START_SECONDS", 3600)


@pytest.mark.parametrize(
    ("settings", "turns", "started", "left"),
    [
        pytest.param({}, "aAA", "aaa", "a", id="alike"),
        pytest.param({}, "abcdefghijkl", "a", "a", id="never alike"),
        pytest.param({}, "abAbAbA", "aaaa", "a", id="alternating"),
        pytest.param({}, "aAbbbB", "aabb", "b", id="a lasting change"),
        pytest.param({"spare_processes": 2}, "abABcAB", "ababab", "ab", id="room for two"),
        pytest.param({}, "!!!aA!", "!aa", "a", id="failing"),
        pytest.param({}, "???", "?", "", id="never ready"),
        pytest.param({"spare_processes": 0}, "aa", "", "", id="switched off"),
        pytest.param({"isolation": "sandbox"}, "aa", "", "", id="sandboxed"),
        pytest.param({"exit_after_turns": 1}, "a", "", "", id="one turn"),
    ],
)
async def test_spares_follow_the_first_turns_and_few_are_wasted(settings, turns, started, left):
    handler = Handler(**settings)
    assert await handler.run(turns.lower()) == turns
    assert (handler.started, handler.unended, len(handler.spares)) == (started, left, len(left))

    await handler.warm.close()
    await handler.run("a")
    assert (handler.started, handler.unended) == (started, "")
    assert not any(agent.end.await_count for agent in handler.agents if agent.is_taken)


async def test_a_spare_starts_when_the_turn_is_over_or_has_had_its_head_start(monkeypatch):
    handler = Handler(spare_processes=2)
    _, over = await handler.begin("a")
    assert handler.started == ""
    monkeypatch.setattr("turnpike_functions.spares._HEAD_START_SECONDS", 0)
    await handler.begin("b")
    await until(lambda: handler.started == "b")
    over.set()
    await until(lambda: handler.started == "ba")
    await handler.spares.close()


async def test_a_spare_that_is_too_old_is_ended_and_not_replaced():
    handler = Handler(warm_seconds=0.01)
    await handler.run("a")
    await until(lambda: not handler.unended)
    assert (handler.started, len(handler.spares)) == ("a", 0)


async def test_a_kind_that_failed_is_tried_again_later(monkeypatch):
    monkeypatch.setattr("turnpike_functions.spares._BARRED_SECONDS", 0)
    await (handler := Handler()).run("!!")
    assert handler.started == "!!"
