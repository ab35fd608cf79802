"""Opening a file in a directory that an agent writes to. A pipe in its place would block a plain `open` for ever."""

import errno
import os
import stat
from pathlib import Path
from typing import BinaryIO, Literal

FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


def open_regular(path: Path | str, mode: Literal["rb", "wb", "ab", "r+b"] = "rb") -> BinaryIO:
    """As `open`, but raises `OSError` for anything but a regular file. A new file is private to this user."""
    return open(path, mode, opener=_regular)


def read_regular(path: Path | str, max_bytes: int) -> bytes:
    """Raises `OSError` for a larger file too, since an agent can make one of any size at no cost."""
    with open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > max_bytes:
            raise OSError(errno.EFBIG, f"it has more than {max_bytes:,} bytes", str(path))
        return file.read(size)


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """What changes when a file is written to or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def _regular(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o600)
    if not (stat.S_ISREG(mode := os.fstat(descriptor).st_mode) or stat.S_ISDIR(mode)):  # `open` refuses a directory.
        os.close(descriptor)
        raise OSError(errno.EINVAL, "it is not a regular file", path)
    return descriptor
