"""How many examples or rounds a test tries. `make quick` and CI set `TEST_EXAMPLES_SCALE` to try a share of them."""

import math
import os

from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test


def examples(count=100, *, least=1):
    return max(least, math.ceil(count * float(os.environ.get("TEST_EXAMPLES_SCALE", "1"))))


def run_state_machine(make, *, count, steps):
    options = settings(
        derandomize=True,
        max_examples=examples(count),
        stateful_step_count=steps,
        deadline=None,
        suppress_health_check=HealthCheck,
    )
    run_state_machine_as_test(make, settings=options)
