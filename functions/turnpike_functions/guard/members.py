"""Finding and signalling all the processes of one tree.

They are known by descent, by the agent's session and by a tag in their environment: a daemon that has left its parent
still has the tag, a command that cleared its environment still has a parent, and an orphaned MCP server, to which the
agent may pass no tag, is still in the session.
"""

import os
import shlex
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__:
    from turnpike_functions.guard.table import Row, has_variable, pids, row, rows
else:
    from table import Row, has_variable, pids, row, rows

TAG = "III_AGENT_TAG"
_ROUNDS = 20  # A process may fork between being found and being stopped.
_DYING_SECONDS = 1.0
_SANDBOX_SUFFIXES = ("-sandbox", "bwrap", "sandbox-exec")

Select = Callable[[list[Row]], list[Row]]


class TreeMembers:
    def __init__(self, tag: str, variable: str = TAG) -> None:
        self.tag = tag
        self._variable = variable
        self._root: Row | None = None
        self._session: int | None = None
        self._known: set[tuple[int, float]] = set()
        self._paused: list[Row] = []

    def adopt(self, pid: int) -> None:
        if root := row(pid):
            self._root = self._root or root
            self._session = pid
            self._known = self._known | {_identity(root)}

    def find(self, among: list[Row] | None = None) -> list[Row]:
        """`among` is the process table without some that are known to be no members."""
        table = rows() if among is None else among
        candidates = [process for process in table if not (process.ended or self._is_too_old(process))]
        self._drop_lapsed_session(candidates)
        found: list[Row] = []
        children: dict[int, list[Row]] = {}
        for process in candidates:
            if _identity(process) in self._known or process.session == self._session or self._is_tagged(process):
                found.append(process)
            else:
                children.setdefault(process.parent, []).append(process)
        for process in found:
            found.extend(children.pop(process.pid, ()))
        self._known = set(map(_identity, found))
        return found

    def commands(self, detaches_helpers: bool = False) -> list[str]:
        """The innermost commands that the agent has running.

        An agent starts each command in a new session, and keeps helpers such as MCP servers in its own. If it
        gives those new sessions too, they are the children that it writes to.
        """
        found, helping = self.find(), {self._session}
        if detaches_helpers:
            agent = {process.pid for process in found if process.session == self._session}
            helping |= {child.session for child in found if child.parent in agent and _reads_a_socket(child)}
        running = [process for process in found if process.session not in helping]
        parents = {process.parent for process in running}
        return sorted(line for process in running if process.pid not in parents and (line := command_line(process)))

    def pause(self) -> None:
        self._paused = self._stop_all()

    def resume(self) -> None:
        paused, self._paused = self._paused, []
        for process in paused:
            _send(process, signal.SIGCONT)

    def kill(self, select: Select = list) -> None:
        """Kill the processes and wait until they are gone, so that none writes to a file that is read next."""
        dying = self._stop_all(select)  # All are stopped first, so that no parent sees its child die and reacts.
        for process in dying:
            _send(process, signal.SIGKILL)
        deadline = time.monotonic() + _DYING_SECONDS
        while (dying := list(filter(_is_alive, dying))) and time.monotonic() < deadline:
            time.sleep(0.002)

    def _stop_all(self, select: Select = list) -> list[Row]:
        stopped: dict[tuple[int, float], Row] = {}
        too_old: set[int] = set()  # These are most of the table, and are read in the first round alone.
        for _ in range(_ROUNDS):
            table = rows(pids() - too_old)
            too_old.update(process.pid for process in table if self._is_too_old(process))
            if not (new := [process for process in select(self.find(table)) if _identity(process) not in stopped]):
                break
            for process in new:
                _send(process, signal.SIGSTOP)
                stopped[_identity(process)] = process
        return list(stopped.values())

    def _drop_lapsed_session(self, candidates: list[Row]) -> None:
        """Forget the agent's Unix session once it is empty, since its id may then go to an unrelated process."""
        inside = [process for process in candidates if self._session in (process.session, process.pid)]
        leaders = [process for process in inside if process.pid == self._session]
        if not inside or any(_identity(leader) not in self._known for leader in leaders):
            self._session = None

    def _is_too_old(self, process: Row) -> bool:
        return self._root is not None and process.started < self._root.started

    def _is_tagged(self, process: Row) -> bool:
        return has_variable(process.pid, self._variable, self.tag)


def _identity(process: Row) -> tuple[int, float]:
    return process.pid, process.started


def _is_alive(process: Row) -> bool:
    now = row(process.pid)
    return now is not None and now.started == process.started and not now.ended


def _send(process: Row, number: signal.Signals) -> None:
    if _is_alive(process):
        with suppress(OSError):
            os.kill(process.pid, number)


def _reads_a_socket(process: Row) -> bool:
    """Node.js gives a child a socket for a pipe. Only Linux shows this."""
    try:
        return Path(f"/proc/{process.pid}/fd/0").is_socket()
    except OSError:
        return False


def command_line(process: Row) -> str:
    import psutil  # Only the handler asks for this, so the guard need not import it.

    try:
        words = psutil.Process(process.pid).cmdline()
    except (psutil.Error, OSError):
        return ""
    while "--" in words and words[0].endswith(_SANDBOX_SUFFIXES):
        words = words[words.index("--") + 1 :]
    return shlex.join(words)[:500].encode(errors="replace").decode()
