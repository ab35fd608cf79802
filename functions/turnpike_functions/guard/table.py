"""The machine's process table. Every turn reads it, so Linux gets a path that costs one small read a process."""

import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

_UNREADABLE: tuple[type[Exception], ...] = (OSError, IndexError)
if TYPE_CHECKING or sys.platform != "linux":  # Importing psutil would be a third of the guard's start.
    import psutil

    _UNREADABLE += (psutil.Error,)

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
    if sys.platform == "linux":
        return {int(name) for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208
    return set(psutil.pids())


def rows(among: Iterable[int] | None = None) -> list[Row]:
    return [found for pid in (pids() if among is None else among) if (found := row(pid))]


def row(pid: int) -> Row | None:
    try:
        return _from_proc(pid) if sys.platform == "linux" else _from_psutil(pid)
    except _UNREADABLE:
        return None


def has_variable(pid: int, name: str, value: str) -> bool:
    """Whether the process was started with this in its environment."""
    try:
        if sys.platform == "linux":
            return f"{name}={value}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        return psutil.Process(pid).environ().get(name) == value
    except _UNREADABLE:
        return False


def size(pid: int) -> Size:
    try:
        if sys.platform == "linux":
            fields = _status(pid)
            return Size(int(fields[17]), int(fields[21]) * _PAGE_BYTES)
        process = psutil.Process(pid)
        return Size(process.num_threads(), process.memory_info().rss)
    except _UNREADABLE:
        return Size()


def proportional_bytes(pid: int, otherwise: int) -> int:
    """A process's share of the memory that no file backs. Linux walks all of its pages for this."""
    try:
        share = _bytes_named(rb"Pss_Anon|Pss_Shmem", _read(f"/proc/{pid}/smaps_rollup"))
    except OSError:
        return otherwise if size(pid).resident else 0
    return otherwise if share is None else share


def machine_threads() -> int | None:
    try:
        return int(_read("/proc/loadavg").split()[3].partition(b"/")[2]) or None
    except (OSError, IndexError, ValueError):
        return None


def machine_bytes() -> int | None:
    """All the memory that no file backs."""
    try:
        return _bytes_named(rb"AnonPages|Shmem", _read("/proc/meminfo")) or None
    except OSError:
        return None


def _bytes_named(names: bytes, listing: bytes) -> int | None:
    found = re.findall(rb"\n(?:%s): +(\d+) kB" % names, listing)
    return 1024 * sum(map(int, found)) if found else None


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
