"""The guard's own program.

It reads orders from the handler on standard input. Past an agent's deadline it pauses the agent's processes, on
renewal it resumes them, and when the pipe closes it kills them all.
"""

import json
import os
import select
import signal
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from turnpike_functions.guard.family import Family
else:
    from family import Family  # its neighbour, without importing the package and asyncio with it


class Ward:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {}
        self.deadlines: dict[str, float] = {}

    def obey(self, order: str, tag: str, value: Any) -> None:
        family = self.families.setdefault(tag, Family(tag))
        match order:
            case "adopt":
                family.adopt(value)
            case "allow":
                self.deadlines[tag] = value
                if value > time.monotonic():
                    family.resume()
            case "park":
                self.deadlines.pop(tag, None)
                family.pause_known()
            case "forget":
                self.deadlines.pop(tag, None)
                del self.families[tag]

    def pause_overdue(self) -> None:
        for tag, deadline in list(self.deadlines.items()):
            if deadline <= time.monotonic():
                del self.deadlines[tag]
                self.families[tag].pause()

    def seconds_to_next_deadline(self) -> float | None:
        return max(0, min(self.deadlines.values()) - time.monotonic()) if self.deadlines else None


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a service manager signals every process; only the pipe ends this one
    ward, unread = Ward(), b""
    while True:
        if select.select([0], [], [], ward.seconds_to_next_deadline())[0]:
            if not (data := os.read(0, 1 << 16)):
                break
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                ward.obey(*json.loads(line))
        ward.pause_overdue()
    for family in ward.families.values():
        family.kill()


if __name__ == "__main__":
    main()
