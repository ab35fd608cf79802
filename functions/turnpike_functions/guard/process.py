"""The guard's own program.

It reads orders from the handler on standard input. Past an agent's deadline it pauses the agent's processes, on
renewal it resumes them, and when the pipe closes it kills them all, and every other child of the handler.
"""

import json
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnpike_functions.guard.family import Family
else:
    from family import Family  # its neighbour, without importing the package and asyncio with it


class Ward:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}
        self.deadlines: dict[str, float] = {}
        self.paused: set[str] = set()

    def obey(self, order: str, tag: str, value: Any) -> None:
        family = self.families.setdefault(tag, Family(tag))
        match order:
            case "cover":
                self.families[tag] = Family(tag, variable=value)
            case "adopt":
                family.adopt(int(value))
                if tag in self.paused:  # the deadline passed while it was being started
                    family.pause()
            case "allow":
                self.deadlines[tag] = float(value)
                if self.deadlines[tag] > time.monotonic():
                    self.paused.discard(tag)
                    family.resume()
            case "park":
                self.pause(tag)
            case "end" | "forget":
                if order == "end":
                    family.kill()
                self.deadlines.pop(tag, None)
                self.paused.discard(tag)
                del self.families[tag]

    def pause(self, tag: str) -> None:
        self.deadlines.pop(tag, None)
        self.paused.add(tag)
        self.families[tag].pause()

    def pause_overdue(self) -> None:
        for tag, deadline in list(self.deadlines.items()):
            if deadline <= time.monotonic():
                with boundary("pausing an agent"):
                    self.pause(tag)

    def seconds_to_next_deadline(self) -> float | None:
        if not self.deadlines:
            return None
        return max(0, min(min(self.deadlines.values()) - time.monotonic(), 3600))  # `select` refuses huge timeouts


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a service manager signals every process; only the pipe ends this one
    ward = Ward()
    try:
        serve(ward)
    finally:
        for family in ward.families.values():
            with boundary("pausing an agent"):
                family.pause()  # all of them first, since a kill waits for the dead
        for family in ward.families.values():
            with boundary("ending an agent"):
                family.kill()
        for directory in sys.argv[1:]:
            with boundary(f"deleting {directory}"):
                delete(Path(directory))


def serve(ward: Ward) -> None:
    unread = b""
    while True:
        if select.select([0], [], [], ward.seconds_to_next_deadline())[0]:
            if not (data := os.read(0, 1 << 16)):
                break
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                with boundary("obeying an order"):
                    ward.obey(*json.loads(line))
        ward.pause_overdue()


def delete(directory: Path) -> None:
    with suppress(RecursionError):
        shutil.rmtree(directory, ignore_errors=True)
    if directory.exists():
        # This deletes any tree, but importing its package would delay every exit and double the guard's memory.
        from turnpike_core.runtime.trees import remove

        remove(directory)


@contextmanager
def boundary(work: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(OSError):  # whoever read the handler's log may have gone with it
            print(f"guard: {work} failed: {error!r}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
