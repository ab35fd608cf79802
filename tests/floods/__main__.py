"""Each flood, or those that are named, on a relay of its own."""

import argparse
import asyncio
import inspect
import sys
import tempfile
import time
from pathlib import Path

from tests.floods import kinds
from tests.floods.rig import MAX_RSS_MB, measure
from tests.harness import Fleet
from turnpike_core.runtime.cancellation import keep_cancellations

FLOODS = {
    name: flood
    for name, flood in vars(kinds).items()
    if inspect.iscoroutinefunction(flood) and flood.__module__ == kinds.__name__
}
EXPECTED_ANSWERS = {"ok", "overloaded", "request_too_large", "trigger_registration_failed"}


def survives(name):
    with tempfile.TemporaryDirectory() as directory, Fleet(Path(directory), redis_config="appendonly no") as fleet:
        fleet.add_relay()
        began = time.monotonic()
        cost = asyncio.run(measure(fleet, FLOODS[name]))
        passed = cost.peak_mb < MAX_RSS_MB and cost.answers.keys() <= EXPECTED_ANSWERS
        print(
            f"{name}: peak {cost.peak_mb} MB, {time.monotonic() - began:.0f} s, {dict(cost.answers)}, "
            f"slowest status or stop {cost.slowest_urgent_seconds:.2f} s{'' if passed else ', FAILED'}",
            flush=True,
        )
        return passed


parser = argparse.ArgumentParser(prog="make floods", description=__doc__)
parser.add_argument("names", nargs="*", metavar="FLOOD", help=", ".join(FLOODS))
names = parser.parse_args().names or list(FLOODS)
if unknown := [name for name in names if name not in FLOODS]:
    parser.error(f"there is no flood named {unknown[0]}; see --help")
keep_cancellations()
sys.exit(sum(not survives(name) for name in names))
