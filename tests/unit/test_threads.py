import asyncio
import threading

import pytest

from turnpike_core.runtime.threads import detached, in_thread, to_the_end


async def test_a_thread_is_used_again_after_a_failure_and_does_not_hold_up_the_exit():
    threads = []

    def fail():
        threads.append(threading.current_thread())
        raise LookupError

    with pytest.raises(LookupError):
        await in_thread(fail)
    alive = threading.enumerate()
    assert await in_thread(threading.current_thread) in alive
    assert threads[0].daemon


async def test_stuck_work_holds_up_neither_other_work_nor_its_cancellation():
    unstuck = threading.Event()
    stuck = [asyncio.create_task(detached(unstuck.wait)) for _ in range(3)]
    try:
        await asyncio.sleep(0)
        assert await in_thread(sum, [1, 2]) == 3
        stuck[0].cancel()
        await asyncio.wait(stuck[:1])
    finally:
        unstuck.set()
    assert await asyncio.gather(*stuck[1:]) == [True, True]


async def test_a_cancellation_hastens_the_work_and_waits_for_it():
    hastened, ended = threading.Event(), []
    task = asyncio.create_task(to_the_end(lambda: ended.append(hastened.wait()), hastened.set))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), ended) == (True, [True])
