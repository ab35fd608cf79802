import asyncio

import pytest

from turnpike_core.runtime.tasks import Background, Shutdown, forever, race, restarting, supervise, together, within


async def fail(cause="the cause"):
    raise LookupError(cause)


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


async def test_a_contender_that_fails_as_another_wins_is_logged_unless_that_is_expected(caplog):
    async def win():
        return "won"

    assert await race(win(), fail(), expected=(LookupError,)) == "won"
    assert not caplog.text
    assert await race(win(), fail()) == "won"
    assert "the task fail failed" in caplog.text
    assert "LookupError: the cause" in caplog.text


@pytest.mark.parametrize("side_by_side", [race, together])
async def test_a_second_fault_is_logged_unless_it_is_the_one_that_is_raised(caplog, side_by_side):
    with pytest.raises(LookupError, match="the cause"):
        await side_by_side(fail(), fail())
    assert not caplog.text
    with pytest.raises(LookupError, match="the cause"):
        await side_by_side(fail(), fail("another cause"))
    assert "LookupError: another cause" in caplog.text


async def test_a_task_that_fails_while_it_is_being_ended_is_logged_by_its_name(caplog):
    async def untidy():
        try:
            await forever()
        finally:
            await fail()

    await supervise(cleaner=untidy(), other=asyncio.sleep(0))
    assert "the task cleaner failed" in caplog.text


async def test_an_errand_that_fails_is_logged_once_and_ends_no_other(caplog):
    background = Background()
    for _ in range(3):
        background.start("looking it up", fail())
    other = background.start("sleeping", asyncio.sleep(0.01, "slept"))
    await background.finished()
    assert [record.message for record in caplog.records] == ["looking it up failed"]
    assert other.result() == "slept"


@pytest.mark.parametrize("fault", [KeyError, asyncio.CancelledError])
async def test_a_services_loop_begins_again_after_a_fault_and_ends_with_the_service(fault, caplog, monkeypatch):
    monkeypatch.setattr("turnpike_core.runtime.tasks._RESTART_SECONDS", 0)
    faults, recovered = [fault], asyncio.Event()

    async def loop():
        if faults:
            raise faults.pop()
        recovered.set()
        await forever()

    await supervise(poller=restarting(loop), service=recovered.wait())
    assert [record.message for record in caplog.records] == ["the task poller failed"]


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
