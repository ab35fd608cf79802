from types import SimpleNamespace

import pytest

from turnpike_core.runtime import retries
from turnpike_core.runtime.retries import Backoff


@pytest.fixture
def pauses(monkeypatch):
    """The pauses taken, on a clock that only they move."""
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr(retries, "asyncio", SimpleNamespace(sleep=sleep))
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: sum(taken)))
    return taken


def attempts(*results):
    left = iter(results)

    async def attempt():
        if isinstance(result := next(left), Exception):
            raise result
        return result

    return attempt


async def test_pauses_double_up_to_the_longest(pauses):
    backoff = Backoff(1, 8)
    for ceiling in (1, 2, 4, 8, 8, 8):
        assert await backoff.pause()
        assert ceiling / 2 <= pauses[-1] <= ceiling


async def test_those_who_fail_together_come_back_apart(pauses):
    for _ in range(20):
        await Backoff(1, 8).pause()
    assert len(set(pauses)) == 20


async def test_an_attempt_is_repeated_until_it_succeeds(pauses):
    errors, seen = [OSError(1), OSError(2)], []
    assert await Backoff(1, 8).retry(attempts(*errors, "done"), OSError, seen.append) == "done"
    assert (seen, len(pauses)) == (errors, 2)


async def test_the_last_error_is_raised_when_the_patience_has_run_out(pauses):
    errors = [TimeoutError(number) for number in range(50)]
    with pytest.raises(TimeoutError) as raised:
        await Backoff(1, 4, patience=10).retry(attempts(*errors), OSError)
    assert raised.value is errors[len(pauses)]
    assert sum(pauses) == pytest.approx(10)


async def test_another_error_is_not_retried(pauses):
    with pytest.raises(KeyError):
        await Backoff(1, 8).retry(attempts(KeyError(), "done"), OSError)
    assert not pauses
