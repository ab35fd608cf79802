import asyncio

import pytest

from turnpike_core.tasks import Background, Shutdown, forever, race, within


async def fail():
    raise LookupError("the cause")


async def slow_to_end(ended):
    try:
        await forever()
    finally:
        await asyncio.sleep(0.01)
        ended.append(True)


async def test_a_race_gives_its_winners_result_once_the_losers_have_ended():
    ended = []
    assert await race(slow_to_end(ended), asyncio.sleep(0, "won")) == "won"
    assert ended


async def test_a_race_raises_its_winners_exception_unwrapped():
    with pytest.raises(LookupError, match="the cause"):
        await race(forever(), fail())


async def test_a_race_that_is_cancelled_sees_its_contenders_out():
    ended = []
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(race(slow_to_end(ended), slow_to_end(ended)), 0.01)
    assert len(ended) == 2


async def test_a_background_task_cannot_fail_silently():
    background = Background()
    background.start(fail())
    with pytest.raises(LookupError, match="the cause"):
        await background.failure()
    assert not background


async def test_within_says_whether_the_event_came_in_time():
    event = asyncio.Event()
    assert not await within(0.001, event)
    asyncio.get_running_loop().call_soon(event.set)
    assert await within(60, event)


async def test_a_second_signal_cuts_the_drain_short():
    shutdown = Shutdown()
    waiting = asyncio.ensure_future(shutdown.after(3600))
    shutdown.ask()
    assert not (await asyncio.wait([waiting], timeout=0.01))[0]
    shutdown.ask()
    await asyncio.wait_for(waiting, 60)
