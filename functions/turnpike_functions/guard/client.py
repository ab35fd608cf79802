"""The handler's end of the guard's pipe."""

import asyncio
import copy
import json
import os
import sys
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from turnpike_core.errors import TurnpikeError
from turnpike_core.runtime.children import HANDLER_TAG
from turnpike_core.runtime.threads import in_thread
from turnpike_functions.guard.gauge import Gauge
from turnpike_functions.guard.members import TAG, TreeMembers


class Guard:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    @classmethod
    @asynccontextmanager
    async def start(cls, remove: Path | None = None) -> AsyncIterator[Self]:
        """The guard deletes the directory `remove` as it exits, since the agents' files there may hold secrets."""
        # Run as a script, the guard imports next to nothing. Its own session keeps the handler's signals from it.
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            Path(__file__).with_name("process.py"),
            *([remove] if remove else []),
            stdin=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        try:
            yield cls(process)
        finally:
            assert process.stdin
            process.stdin.close()
            await process.wait()

    async def died(self) -> None:
        """Raise if the guard ever exits: a handler must not run agents without one."""
        status = await self._process.wait()
        raise TurnpikeError(f"the guard process exited with status {status}")

    def cover_children(self) -> None:
        """Have every process that this one starts from now on end with it, even one that is in no `ProcessTree`."""
        os.environ[HANDLER_TAG] = tag = uuid.uuid4().hex
        self.tell("cover", tag, HANDLER_TAG)

    def new_tree(self) -> "ProcessTree":
        return ProcessTree(self)

    def tell(self, order: str, tag: str, value: float | str | None = None) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps([order, tag, value]).encode() + b"\n")


class ProcessTree:
    """An agent's processes, or those of a clone and its set-up. The guard pauses them; either side kills."""

    def __init__(self, guard: Guard) -> None:
        self._guard = guard
        self._loop = asyncio.get_running_loop()
        self._members = TreeMembers(uuid.uuid4().hex)
        self._used = False
        self._ended = False
        self._deadline: float | None = None
        self.leader: int | None = None
        """The process that was adopted last, until the tree is ended."""

    def environment(self) -> dict[str, str]:
        """What to add to the environment of a process that is about to start."""
        self._begin()
        return {TAG: self._members.tag}

    def adopt(self, pid: int) -> None:
        """Add a process that has just been started in a Unix session of its own."""
        if not self._used:
            self._begin()
        self._members.adopt(pid)
        self.leader = pid
        self._tell("adopt", pid)
        with suppress(OSError):  # When Linux is short of memory, it then kills an agent and not the handler.
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

    def adopt_from_thread(self, pid: int) -> None:
        self._loop.call_soon_threadsafe(self.adopt, pid)

    @property
    def overdue(self) -> bool:
        """Whether the guard is holding the processes until the next `allow_until`."""
        return self._deadline is not None and self._deadline <= time.monotonic()

    def allow_until(self, deadline: float) -> None:
        """Let the processes run until this `time.monotonic()`, resuming them if they were paused."""
        self._deadline = deadline
        self._tell("allow", deadline)

    def park(self) -> None:
        """Pause an idle agent until the next `allow_until`."""
        self._tell("park")

    async def commands(self, *, detaches_helpers: bool = False) -> list[str]:
        return await in_thread(self._members.commands, detaches_helpers) if self._used else []

    def gauge(self, max_bytes: int | None, max_threads: int | None) -> Gauge:
        """It serves until `leader` changes. It has its own copy of the members, since it is used in a thread."""
        return Gauge(copy.copy(self._members), max_bytes, max_threads)

    async def end(self) -> None:
        self.leader = None
        order = "end"  # If the kill is cancelled, the guard finishes it.
        try:
            if self._used and not self._ended:
                await in_thread(self._members.kill)
            order = "forget"
        finally:
            self._tell(order)
            self._ended = True

    def _begin(self) -> None:
        self._used, self._ended = True, False
        self._tell("watch" if self._deadline is None else "allow", self._deadline)

    def _tell(self, order: str, value: float | None = None) -> None:
        # With no process there is nothing to guard, and a late renewal would be remembered for ever.
        if self._used and not self._ended:
            self._guard.tell(order, self._members.tag, value)
