"""A careless caller: many requests at once, each within the limits. It prints how they were answered, as JSON.

It is a process of its own, since its work would hold up the run's observers.
"""

import json
import sys
from collections import Counter
from pathlib import Path

from tests.harness import Caller, InvocationError

_LARGE_BYTES = 14_000_000
_SMALL_FOR_EACH_LARGE = 25
_SECONDS = 20


def flood(url, large):
    """No request can become a turn: each `start` gets as far as Redis, which knows no such pool."""
    big = {"prompt": "x" * _LARGE_BYTES, "pool": "flood", "iii_context": False}
    odd = {"messages": [{}] * 100_000}
    small = [("claude::sessions::list", {}), ("claude::start", big | {"prompt": "x"}), ("turnpike::fleet", {})]
    requests = [("claude::start", odd)]
    for _ in range(large):
        requests += [("claude::start", big), *(small[n % len(small)] for n in range(_SMALL_FOR_EACH_LARGE))]
    caller = Caller(url, Path.cwd())
    try:
        calls = [caller.call_later(function_id, payload, timeout=_SECONDS) for function_id, payload in requests]
        return Counter(_answer(call.exception()) for call in calls)
    finally:
        caller.close()


def _answer(error):
    if error is None:
        return "answered"
    if not isinstance(error, InvocationError):
        raise error
    return error.code


if __name__ == "__main__":
    print(json.dumps(flood(sys.argv[1], int(sys.argv[2]))))
