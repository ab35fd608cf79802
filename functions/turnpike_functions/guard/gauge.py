"""Measuring a tree's memory and processes, and finding the commands that take it past a limit."""

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from turnpike_functions.guard import table
from turnpike_functions.guard.members import TreeMembers, command_line
from turnpike_functions.guard.table import Row

_CONFIRMING_REST = 200  # An exact measurement stands for this multiple of the CPU time that it took.
_LONGEST_REST_SECONDS = 10
_NON_MEMBER_SECONDS = 60  # After this, every process is read anew, since its id may have gone to another.

Resource = Literal["memory", "processes"]


class Overstep(NamedTuple):
    resource: Resource
    used: int
    """By the whole tree."""
    culprits: Sequence[Row]
    largest: str
    """The command line that has the largest share among the culprits."""
    is_own: bool
    """The program that the handler started is past the limit with its helpers alone, so no command is to blame."""


class Gauge:
    """Its methods block. Most looks read only the tree's own processes and those that are new on the machine."""

    def __init__(self, members: TreeMembers, max_bytes: int | None, max_threads: int | None) -> None:
        self._members, self._max_bytes, self._max_threads = members, max_bytes, max_threads
        self.used: dict[Resource, int] = {"memory": 0, "processes": 0}
        """Estimates, as of the last look."""
        self._non_members: set[int] = set()
        self._overcounted: dict[Row, int] = {}
        self._non_members_until = self._overcounted_until = 0.0

    def look(self) -> Overstep | None:
        if (now := time.monotonic()) > self._non_members_until:
            self._non_members, self._non_members_until = set(), now + _NON_MEMBER_SECONDS
        pids = table.pids()
        found = self._members.find(table.rows(pids - self._non_members))
        self._non_members = pids - {process.pid for process in found}
        sizes = {process: table.size(process.pid) for process in found}
        self.used["processes"] = sum(size.threads for size in sizes.values())
        if self._max_threads and self.used["processes"] > self._max_threads:
            return blame("processes", {process: size.threads for process, size in sizes.items()}, self._max_threads)
        if self._max_bytes:
            return self._weigh({process: size.resident for process, size in sizes.items()}, self._max_bytes)
        return None

    def end(self, overstep: Overstep) -> None:
        """Kill the culprits, with whatever they have started since the look."""
        sessions = {process.session for process in overstep.culprits}

        def culprits(found: list[Row]) -> list[Row]:
            own, commands = by_command(found)
            guilty = (group for group in (own, *commands) if any(process.session in sessions for process in group))
            return [process for group in guilty for process in group]

        self._members.kill(culprits)

    def _weigh(self, resident: Mapping[Row, int], limit: int) -> Overstep | None:
        """Resident sizes are cheap to read, but count files, and a shared page once for each process that has it."""
        overcounted = self._overcounted if time.monotonic() < self._overcounted_until else {}
        self.used["memory"] = sum(max(0, most - overcounted.get(process, 0)) for process, most in resident.items())
        if self.used["memory"] <= limit:
            return None
        began = time.thread_time()
        shares = {process: table.proportional_bytes(process.pid, most) for process, most in resident.items()}
        if sum(shares.values()) > limit:  # A child that is just starting shows all of its parent's memory as its own.
            shares = {process: min(n, table.proportional_bytes(process.pid, n)) for process, n in shares.items()}
        self.used["memory"] = sum(shares.values())
        self._overcounted = {process: most - shares[process] for process, most in resident.items()}
        rest = min(_LONGEST_REST_SECONDS, _CONFIRMING_REST * (time.thread_time() - began))
        self._overcounted_until = time.monotonic() + rest
        return blame("memory", shares, limit) if self.used["memory"] > limit else None


def blame(resource: Resource, shares: Mapping[Row, int], limit: int) -> Overstep:
    """The culprits are the largest commands, as many as it takes to bring the rest within the limit."""

    def share(group: list[Row]) -> int:
        return sum(shares[process] for process in group)

    own, commands = by_command(list(shares))
    used, is_own = sum(shares.values()), share(own) > limit
    culprits, excess = list(shares) if is_own else [], 0 if is_own else used - limit
    for command in sorted(commands, key=share, reverse=True):
        if excess > 0:
            culprits += command
            excess -= share(command)
    by_line = Counter[str]()
    for process in own if is_own else culprits:
        by_line[command_line(process)] += shares[process]
    return Overstep(resource, used, culprits, next((line for line, _ in by_line.most_common() if line), ""), is_own)


def by_command(found: list[Row]) -> tuple[list[Row], list[list[Row]]]:
    """The program that the handler started with its helpers, and each of its commands.

    An agent starts a command in a new Unix session. The command is that session, orphans included, with all that
    descends from it.
    """
    handler = os.getpid()
    own = {process.session for process in found if process.parent == handler and process.pid == process.session}
    others = {process.pid: process for process in found if process.session not in own}
    begun_in = {
        process.session: parent.session
        for process in others.values()
        if (parent := others.get(process.parent)) and parent.session != process.session == process.pid
    }
    commands: dict[int, list[Row]] = {}
    for process in others.values():
        session, passed = process.session, set()
        while session in begun_in and session not in passed:
            passed.add(session)
            session = begun_in[session]
        commands.setdefault(session, []).append(process)
    return [process for process in found if process.session in own], list(commands.values())
