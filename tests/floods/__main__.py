"""Each flood, or those that are named, on a relay of its own."""

import asyncio
import inspect
import sys
import tempfile
import time
from pathlib import Path

from tests.floods import kinds
from tests.floods.rig import MAX_RSS_MB, measure
from tests.harness import Fleet

floods = {name: found for name, found in inspect.getmembers(kinds) if inspect.iscoroutinefunction(found)}
peaks = []
for name in sys.argv[1:] or [name for name, flood in floods.items() if flood.__module__ == kinds.__name__]:
    with tempfile.TemporaryDirectory() as directory, Fleet(Path(directory), redis_config="appendonly no") as fleet:
        fleet.add_relay()
        began = time.monotonic()
        cost = asyncio.run(measure(fleet, floods[name]))
        print(
            f"{name}: peak {cost.peak_mb} MB, {time.monotonic() - began:.0f} s, {dict(cost.answers)}, "
            f"slowest status or stop {cost.slowest_urgent_seconds:.2f} s",
            flush=True,
        )
        peaks.append(cost.peak_mb)
sys.exit(max(peaks) >= MAX_RSS_MB)
