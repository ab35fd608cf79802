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
    from turnpike_functions.guard.members import TreeMembers
else:
    from members import TreeMembers  # Importing this through the package would load asyncio too.


class GuardedTrees:
    """The guard's record of each of the handler's `ProcessTree`s, by tag."""

    def __init__(self) -> None:
        self.members: dict[str, TreeMembers] = {}
        self.deadlines: dict[str, float] = {}
        self.paused: set[str] = set()

    def obey(self, order: str, tag: str, value: Any) -> None:
        members = self.members.setdefault(tag, TreeMembers(tag))
        match order:
            case "cover":
                self.members[tag] = TreeMembers(tag, variable=value)
            case "adopt":
                members.adopt(int(value))
                if tag in self.paused:  # The deadline passed while the process was starting.
                    members.pause()
            case "allow":
                self.deadlines[tag] = float(value)
                if self.deadlines[tag] > time.monotonic():
                    self.paused.discard(tag)
                    members.resume()
            case "park":
                self.pause(tag)
            case "end" | "forget":
                if order == "end":
                    members.kill()
                self.deadlines.pop(tag, None)
                self.paused.discard(tag)
                del self.members[tag]

    def pause(self, tag: str) -> None:
        self.deadlines.pop(tag, None)
        self.paused.add(tag)
        self.members[tag].pause()

    def pause_overdue(self) -> None:
        for tag, deadline in list(self.deadlines.items()):
            if deadline <= time.monotonic():
                with boundary("pausing an agent"):
                    self.pause(tag)

    def seconds_to_next_deadline(self) -> float | None:
        if not self.deadlines:
            return None
        return max(0, min(min(self.deadlines.values()) - time.monotonic(), 3600))  # `select` refuses huge timeouts.


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # A service manager signals every process, and only the pipe may end the guard.
        signal.signal(number, signal.SIG_IGN)
    trees = GuardedTrees()
    try:
        serve(trees)
    finally:
        for members in trees.members.values():
            with boundary("pausing an agent"):
                members.pause()  # All trees are paused first, since each kill waits for its processes to die.
        for members in trees.members.values():
            with boundary("ending an agent"):
                members.kill()
        for directory in sys.argv[1:]:
            with boundary(f"deleting {directory}"):
                delete(Path(directory))


def serve(trees: GuardedTrees) -> None:
    unread = b""
    while True:
        if select.select([0], [], [], trees.seconds_to_next_deadline())[0]:
            if not (data := os.read(0, 1 << 16)):
                break
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                with boundary("obeying an order"):
                    trees.obey(*json.loads(line))
        trees.pause_overdue()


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
        with suppress(OSError):  # The reader of the handler's log may have exited with the handler.
            print(f"guard: {work} failed: {error!r}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
