"""Finding and signalling all of an agent's processes.

They are known by descent and by a tag in their environment: a daemon that has left its parent still has the tag,
and a command that cleared its environment still has a parent.
"""

import os
import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress

import psutil

TAG = "III_AGENT_TAG"
_ROUNDS = 20  # a process may fork between being found and being stopped


class Family:
    def __init__(self, tag: str) -> None:
        self.tag = tag
        self._root: psutil.Process | None = None
        self._known: set[psutil.Process] = set()  # compared by id and start time, so a reused id is a stranger
        self._paused: set[psutil.Process] = set()

    def adopt(self, pid: int) -> None:
        with suppress(psutil.Error):
            self._root = psutil.Process(pid)
            self._known.add(self._root)

    def members(self) -> set[psutil.Process]:
        children: dict[int, list[psutil.Process]] = {}
        found = []
        for process, parent in _living():
            children.setdefault(parent, []).append(process)
            if process in self._known or self._is_tagged(process):
                found.append(process)
        for process in found:
            found.extend(children.pop(process.pid, ()))
        self._known = set(found)
        return set(found)

    def commands(self) -> list[str]:
        """The commands that the agent has running.

        Both CLIs start a command in a process group of its own, and keep helpers such as MCP servers in theirs.
        """
        own_group = self._root.pid if self._root else None
        running = {}
        for process in self.members():
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != own_group:
                    running[process.pid] = (process.ppid(), shlex.join(process.cmdline())[:500])
        parents = {parent for parent, _ in running.values()}
        return sorted(line for pid, (_, line) in running.items() if pid not in parents and line)

    def pause(self) -> None:
        self._paused |= self._until_none_is_new(_sender(signal.SIGSTOP))

    def pause_known(self) -> None:
        """Pause those that were last seen, which spares a search when no other can have started."""
        for process in self._known:
            _sender(signal.SIGSTOP)(process)
        self._paused |= self._known

    def resume(self) -> None:
        while self._paused:
            _sender(signal.SIGCONT)(self._paused.pop())

    def kill(self) -> None:
        self.pause()  # first, so that no parent sees its child die and reacts
        while self._paused:
            _sender(signal.SIGKILL)(self._paused.pop())

    def _until_none_is_new(self, send: Callable[[psutil.Process], None]) -> set[psutil.Process]:
        done: set[psutil.Process] = set()
        for _ in range(_ROUNDS):
            if not (new := self.members() - done):
                break
            for process in new:
                send(process)
            done |= new
        return done

    def _is_tagged(self, process: psutil.Process) -> bool:
        try:
            return process.environ().get(TAG) == self.tag
        except (psutil.Error, OSError):
            return False


def _living() -> Iterator[tuple[psutil.Process, int]]:
    for pid in psutil.pids():
        try:
            process = psutil.Process(pid)
            with process.oneshot():
                parent, alive = process.ppid(), process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            continue
        if alive:
            yield process, parent


def _sender(number: signal.Signals) -> Callable[[psutil.Process], None]:
    def send(process: psutil.Process) -> None:
        with suppress(psutil.Error):
            process.send_signal(number)

    return send
