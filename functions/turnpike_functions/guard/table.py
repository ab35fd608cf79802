"""The machine's process table. Every turn reads it, so Linux gets a path that costs one small read a process."""

import os
import sys
from typing import NamedTuple

import psutil


class Row(NamedTuple):
    pid: int
    started: float
    """The start time, which tells a process from a later one that was given the same id."""
    parent: int
    session: int
    ended: bool


def rows() -> list[Row]:
    return [found for pid in psutil.pids() if (found := row(pid))]


def row(pid: int) -> Row | None:
    try:
        return _from_proc(pid) if sys.platform == "linux" else _from_psutil(pid)
    except (OSError, IndexError, psutil.Error):
        return None


def _from_proc(pid: int) -> Row:
    descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
    try:
        # A process's name may hold any character.
        fields = os.read(descriptor, 1024).rpartition(b")")[2].split(None, 20)
    finally:
        os.close(descriptor)
    # A zombie with other threads is still at work.
    return Row(pid, int(fields[19]), int(fields[1]), int(fields[3]), fields[0] in b"ZX" and int(fields[17]) <= 1)


def _from_psutil(pid: int) -> Row:
    process = psutil.Process(pid)
    with process.oneshot():
        ended = process.status() == psutil.STATUS_ZOMBIE
        return Row(pid, process.create_time(), process.ppid(), os.getsid(pid), ended)
