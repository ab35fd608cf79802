import asyncio

import pytest

from turnpike_core.errors import AgentIdle, LeaseLost
from turnpike_core.runtime.tasks import forever
from turnpike_functions.turn.inbox import CutShort, Fail, HandOver, Inbox, LeaseRevoked, Stop

IDLE, AT_ONCE = Fail(AgentIdle("silent")), HandOver(at_once=True)


@pytest.mark.parametrize(
    ("messages", "cut"),
    [
        ([HandOver()], None),
        ([HandOver(), AT_ONCE], AT_ONCE),
        ([AT_ONCE, Stop()], Stop()),
        ([Stop(), AT_ONCE], Stop()),
        ([Stop(), IDLE], Stop()),
        ([IDLE, Stop()], IDLE),
    ],
)
async def test_the_first_cut_stands_unless_it_is_a_hand_over(messages, cut):
    inbox = Inbox()
    for message in messages:
        inbox.put(message)
    assert inbox.cut == cut
    assert [await inbox.get() for _ in messages] == messages


@pytest.mark.parametrize("message", [Stop(), HandOver(), IDLE])
@pytest.mark.parametrize("when", ["before", "during", "as it ends"])
async def test_any_cut_ends_the_start(message, when):
    async def start():
        async with inbox.while_leased(), inbox.unless_cut():
            if when != "before":
                inbox.put(message)
            if when != "as it ends":
                await forever()

    inbox = Inbox()
    if when == "before":
        inbox.put(message)
    with pytest.raises(CutShort) as short:
        await start()
    assert short.value.cut == message
    await asyncio.sleep(0)  # No cancellation is left pending.


async def test_after_the_start_only_a_revoked_lease_cancels_the_turn_and_only_once():
    async def turn():
        async with inbox.while_leased():
            async with inbox.unless_cut():
                pass
            inbox.put(Stop())
            await asyncio.sleep(0)
            steps.append("ran on")
            try:
                inbox.put(LeaseRevoked())
                await forever()
            finally:
                inbox.put(LeaseRevoked())
                await asyncio.sleep(0.001)
                steps.append("cleaned up")

    inbox, steps = Inbox(), []
    with pytest.raises(LeaseLost):
        await turn()
    assert steps == ["ran on", "cleaned up"]


async def test_a_lease_that_the_turn_itself_has_ended_does_not_cancel_its_last_step():
    async with (inbox := Inbox()).while_leased():
        pass
    inbox.put(LeaseRevoked())
    assert await asyncio.sleep(0.001, "settled") == "settled"


async def test_a_steps_own_timeout_is_not_taken_for_a_cut():
    with pytest.raises(TimeoutError):
        async with Inbox().unless_cut(), asyncio.timeout(0):
            await forever()
