"""Opening a CLI's SQLite files, in place or, for a CLI in a sandbox, as private copies. All of this blocks.

SQLite must never open a file that a sandbox can write. It follows links by itself, waits for ever on a pipe, deletes
whatever file a journal names, and dies of SIGBUS, with the whole handler, if its shared memory is cut short.
"""

import errno
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO, Self

from turnpike_core.runtime.files import open_regular
from turnpike_core.values.units import MiB
from turnpike_functions.hosts.base import Job

_WAL_HEADER, _FRAME_HEADER, _LARGEST_PAGE = 32, 24, 65_536
_FRAMES_AT_ONCE = 64
_ATTEMPTS = 5
_READS_OF_EACH_ROW = 4
# A database that is not the CLI's own work can hold anything in any column.
_JUNK = (sqlite3.Error, TypeError, ValueError, LookupError, AttributeError, OverflowError)


@contextmanager
def in_place(path: Path, mode: str, lock_seconds: float, work_seconds: float) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", lock_seconds, uri=True)) as database:
        deadline = time.monotonic() + work_seconds
        database.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        database.row_factory = sqlite3.Row
        yield database


class Copies:
    """Copies of databases that are in use, in a folder that no sandbox sees."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = folder, max_bytes
        self._wal_headers: dict[Path, bytes] = {}
        """The log that goes with each copy. Until a log starts again, it has every page that the copy lacks."""

    @classmethod
    def for_job(cls, job: Job, max_bytes: int) -> Self | None:
        """None unless the job's programs run in a sandbox."""
        return cls(job.scratch / "copies", max_bytes) if job.scratch and job.host.isolates else None

    @contextmanager
    def opened(self, path: Path, mode: str, work_seconds: float) -> Iterator[sqlite3.Connection]:
        """The database as of one commit. What is written stays in the copy. Any failure is an `OSError`."""
        copy, size = self._refresh(path)
        if mode != "ro":
            del self._wal_headers[path]
        try:
            with in_place(copy, mode, 0, work_seconds) as database:
                _distrust(database, size + MiB if mode == "ro" else self._max_bytes)
                yield database
        except _JUNK as error:
            number = errno.ENOSPC if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL else errno.EIO
            raise OSError(number, f"the database cannot be used: {error}", str(path)) from error

    def _refresh(self, path: Path) -> tuple[Path, int]:
        self._folder.mkdir(exist_ok=True)
        copy = self._folder / f"{path.name}.copy"
        for _ in range(_ATTEMPTS):
            with _wal_of(path) as wal:
                header = wal.read(_WAL_HEADER)
            if not (known := self._wal_headers.pop(path, b"")) or known != header:
                with open_regular(path) as source, copy.open("wb") as target:
                    self._check_size(size := os.fstat(source.fileno()).st_size, path)
                    for _ in range(0, size, MiB):
                        target.write(source.read(MiB))
            with _wal_of(path) as wal, Path(f"{copy}-wal").open("wb") as target:
                for piece in _frames(wal):
                    self._check_size(target.tell() + len(piece), path)
                    target.write(piece)
                size = target.tell() + copy.stat().st_size
            with _wal_of(path) as wal:
                if wal.read(_WAL_HEADER) == header:
                    self._wal_headers[path] = header
                    return copy, size
        raise OSError(errno.EAGAIN, "the database kept changing while it was copied", str(path))

    def _check_size(self, size: int, path: Path) -> None:
        if size > self._max_bytes:
            raise OSError(errno.EFBIG, f"the database has more than {self._max_bytes:,} bytes", str(path))


def _wal_of(path: Path) -> BinaryIO:
    with suppress(FileNotFoundError):
        return open_regular(f"{path}-wal")
    return BytesIO()


def _frames(wal: BinaryIO) -> Iterator[bytes]:
    """A write-ahead log, up to the frames that are left from before it last started again. Those have another salt."""
    yield (header := wal.read(_WAL_HEADER))
    step = _FRAMES_AT_ONCE * (_FRAME_HEADER + min(int.from_bytes(header[8:12]), _LARGEST_PAGE))
    while (piece := wal.read(step)) and piece[8:16] == header[16:24]:
        yield piece


def _distrust(database: sqlite3.Connection, size: int) -> None:
    """Run none of the code in a schema, and take no more from a database than it can hold."""
    left = _READS_OF_EACH_ROW * size

    def checked_row(cursor: sqlite3.Cursor, values: tuple[object, ...]) -> sqlite3.Row:
        nonlocal left
        left -= sum(len(value) + 1 if isinstance(value, str) else 1 for value in values)
        if left < 0 or any(isinstance(value, bytes) for value in values):
            raise sqlite3.DataError("it holds binary data, or gives more than it has room for")
        return sqlite3.Row(cursor, values)

    database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, min(size, 2**31 - 1))
    for pragma in ("trusted_schema = OFF", "cell_size_check = ON", "synchronous = OFF"):
        database.execute(f"PRAGMA {pragma}")
    database.row_factory = checked_row
    code = dict(map(tuple, database.execute("SELECT lower(name), type FROM sqlite_master WHERE rootpage = 0")))

    def authorize(action: int, table: str | None, column: str | None, _: str | None, within: str | None) -> int:
        if kind := code.get((within or "").lower()):
            return sqlite3.SQLITE_IGNORE if kind == "trigger" else sqlite3.SQLITE_DENY
        is_computed = (table or "").lower() in code or (table, column) in computed
        return sqlite3.SQLITE_DENY if action == sqlite3.SQLITE_READ and is_computed else sqlite3.SQLITE_OK

    generated = (
        "SELECT t.name, c.name FROM (SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
        " AND sql LIKE '%AS%(%') t, pragma_table_xinfo(t.name) c WHERE c.hidden = 2"
    )
    computed = set(map(tuple, database.execute(generated)))
    database.set_authorizer(authorize)
