"""Who waits, who is refused and who goes on when the relay is full."""

import asyncio
import re
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from turnpike_core.agents.claude.contract import CONTRACT as CLAUDE
from turnpike_core.config.settings import Settings
from turnpike_core.engine.budget import CALL_BYTES, DIFFS, HELD, TURNS, URGENT, WORK_BYTES, Budget, Lane, Ticket
from turnpike_core.errors import Overloaded, RequestTooLarge
from turnpike_core.runtime.room import Room
from turnpike_relay.api.functions import agent_functions


async def waits(task):
    for _ in range(5):
        await asyncio.sleep(0)
    return not task.done()


async def test_a_room_serves_in_order_and_gives_an_oversized_taker_all_of_itself():
    room = Room(10)
    first = await room.take(6)
    huge, small = asyncio.create_task(room.take(50)), asyncio.create_task(room.take(1))
    assert (await waits(huge), await waits(small)) == (True, True)
    first.release()
    with await huge:
        assert await waits(small)
    assert ((await small).amount, room.used) == (1, 1)


@pytest.mark.parametrize("granted", [False, True])
async def test_a_taker_that_gives_up_keeps_nothing_and_holds_up_nobody(granted):
    room = Room(10)
    first = await room.take(6)
    large, small = asyncio.create_task(room.take(10)), asyncio.create_task(room.take(1))
    await waits(large)
    if granted:
        first.release()
    large.cancel()
    assert not await waits(small)
    assert room.used == (1 if granted else 7)


async def begun(stack, budget, lane, frame=b"{}"):
    await (ticket := stack.enter_context(Ticket(budget))).begin(frame, lane)
    return ticket


async def test_a_full_relay_refuses_turns_and_still_serves_status_and_its_held_calls():
    budget = Budget(max_bytes=1000 * CALL_BYTES + 2)
    with ExitStack() as stack:
        for _ in range(1000):
            (held := await begun(stack, budget, TURNS)).hold(0)
        with pytest.raises(Overloaded, match="max_bytes_in_flight"):
            await begun(stack, budget, TURNS)
        await begun(stack, budget, URGENT)
        await held.resume()
    assert (budget.bytes_in_flight, budget.calls) == (0, 0)


async def test_diffs_wait_for_each_other_and_hold_up_no_other_call():
    budget = Budget()
    with ExitStack() as stack:
        first, *_ = [await begun(stack, budget, DIFFS) for _ in range(DIFFS.width)]
        another = asyncio.create_task(begun(stack, budget, DIFFS))
        assert await waits(another)
        await begun(stack, budget, TURNS)
        first.rest()
        await another


async def test_a_call_that_waits_too_long_is_refused():
    budget, lane = Budget(), Lane("slow calls", 1, patience=0.01)
    with ExitStack() as stack:
        await begun(stack, budget, lane)
        with pytest.raises(Overloaded, match="behind other slow calls"):
            await begun(stack, budget, lane)


@pytest.mark.parametrize("frame", [b'"' + b"x" * 10**6 + b'"', b"[" + b"0," * 5000 + b"0]"], ids=["long", "dense"])
async def test_large_requests_wait_for_memory_and_small_ones_do_not(frame):
    budget = Budget()
    with ExitStack() as stack:
        await (reader := await begun(stack, budget, TURNS)).need(WORK_BYTES)
        large = asyncio.create_task(begun(stack, budget, TURNS, frame))
        assert await waits(large)
        await begun(stack, budget, TURNS)
        reader.rest()
        await large


@pytest.mark.parametrize("lane", [URGENT, TURNS, HELD], ids=lambda lane: lane.name)
async def test_calls_that_wait_for_memory_hold_up_no_light_call_of_their_kind(lane):
    async def heavy():
        with Ticket(budget) as ticket:
            await ticket.begin(b"{}", lane)
            await ticket.need(WORK_BYTES)

    budget = Budget()
    with ExitStack() as stack:
        with await budget.work(WORK_BYTES):
            flood = asyncio.gather(*(heavy() for _ in range(3 * lane.width)))
            assert await waits(flood)
            assert not await waits(asyncio.create_task(begun(stack, budget, lane)))
        await flood


async def test_the_largest_requests_leave_the_event_loop_to_other_calls_before_they_are_parsed():
    with ExitStack() as stack:
        largest = asyncio.create_task(begun(stack, Budget(), TURNS, b" " * (WORK_BYTES // 10)))
        assert await waits(largest)
        await largest


async def test_a_request_that_can_never_fit_is_not_told_to_try_again():
    budget = Budget(max_bytes=1, max_request_bytes=100)
    with ExitStack() as stack:
        await begun(stack, budget, TURNS)
        with pytest.raises(RequestTooLarge):
            await begun(stack, budget, TURNS, b" " * 101)


def test_each_function_waits_in_the_lane_that_the_docs_give_it():
    page = (Path(__file__).parents[2] / "docs/performance.md").read_text()
    rows = re.findall(r"^\| (`.+?`) \| (\d+)\D.*?(\d+) s \|$", page, re.MULTILINE)
    documented = {verb: (int(width), int(wait)) for verbs, width, wait in rows for verb in re.findall("`(.+?)`", verbs)}
    functions = agent_functions(CLAUDE, *[mock.Mock()] * 5, int)
    lanes = {function.id.removeprefix("claude::"): function.lane for function in functions}
    assert {verb: documented[verb] for verb in lanes} == {
        verb: (lane.width, lane.patience) for verb, lane in lanes.items()
    }


async def test_a_request_that_is_costly_to_parse_is_let_in_only_while_the_budget_is_nearly_empty():
    budget = Budget.of(Settings())
    dense, text = b"[" + b"0," * 1_999_990 + b"0]", b'"' + b"x" * 14_000_000 + b'"'
    with ExitStack() as stack:
        await begun(stack, budget, TURNS, dense)
    with ExitStack() as stack:
        for _ in range(3):
            (await begun(stack, budget, TURNS, text)).rest()
        with pytest.raises(Overloaded):
            await begun(stack, budget, TURNS, dense)
