"""How many examples a property test tries. `make quick` sets `TEST_EXAMPLES_SCALE` to try a share of them."""

import math
import os


def examples(count=100):
    return math.ceil(count * float(os.environ.get("TEST_EXAMPLES_SCALE", "1")))
