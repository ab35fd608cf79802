"""The machine's process table. Every turn reads it, so Linux gets a path that costs one small read a process."""

import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

import psutil

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class Row(NamedTuple):
    pid: int
    started: float
    """The start time, which tells a process from a later one that was given the same id."""
    parent: int
    session: int
    ended: bool


class Size(NamedTuple):
    threads: int = 0
    resident: int = 0
    """In bytes."""


def pids() -> set[int]:
    return set(psutil.pids())


def rows(among: Iterable[int] | None = None) -> list[Row]:
    return [found for pid in (psutil.pids() if among is None else among) if (found := row(pid))]


def row(pid: int) -> Row | None:
    try:
        return _from_proc(pid) if sys.platform == "linux" else _from_psutil(pid)
    except (OSError, IndexError, psutil.Error):
        return None


def size(pid: int) -> Size:
    try:
        if sys.platform == "linux":
            fields = _status(pid)
            return Size(int(fields[17]), int(fields[21]) * _PAGE_BYTES)
        process = psutil.Process(pid)
        return Size(process.num_threads(), process.memory_info().rss)
    except (OSError, IndexError, psutil.Error):
        return Size()


def proportional_bytes(pid: int, otherwise: int) -> int:
    """A process's share of the memory that no file backs. Linux walks all of its pages for this."""
    try:
        lines = _read(f"/proc/{pid}/smaps_rollup").splitlines()
    except OSError:
        return otherwise if size(pid).resident else 0
    shares = [int(line.split()[1]) * 1024 for line in lines if line.startswith((b"Pss_Anon:", b"Pss_Shmem:"))]
    return sum(shares) if shares else otherwise


def machine_may_have(threads: int) -> bool:
    """False if the whole machine has fewer threads than this, which one small read shows."""
    try:
        return not 0 < int(_read("/proc/loadavg").split()[3].partition(b"/")[2]) < threads
    except (OSError, IndexError, ValueError):
        return True


def _read(path: str) -> bytes:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 2048)
    finally:
        os.close(descriptor)


def _status(pid: int) -> list[bytes]:
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 22)  # A process's name may hold any character.


def _from_proc(pid: int) -> Row:
    fields = _status(pid)
    # A zombie with other threads is still at work.
    return Row(pid, int(fields[19]), int(fields[1]), int(fields[3]), fields[0] in b"ZX" and int(fields[17]) <= 1)


def _from_psutil(pid: int) -> Row:
    process = psutil.Process(pid)
    with process.oneshot():
        ended = process.status() == psutil.STATUS_ZOMBIE
        return Row(pid, process.create_time(), process.ppid(), os.getsid(pid), ended)
