"""Codex's SQLite files, which copy prompts and index rollouts.

Each process gets its own under its scratch directory, so they are never stale and never outlive it. Given none, Codex
would first index every rollout in its home; so it is given the files that it makes for an empty home.
"""

import asyncio
import logging
import os
import signal
import sqlite3
import tempfile
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path

log = logging.getLogger(__name__)

_SET_UP_SECONDS = 10


async def blank_state(executable: Path, search_path: str, scratch: Path) -> dict[str, bytes]:
    """The files by name. Empty if this Codex cannot make them, which costs time and nothing else."""
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as home:
        process = await asyncio.create_subprocess_exec(
            *(executable, "migrate-rollouts", "--apply"),
            env={"HOME": home, "CODEX_HOME": home, "PATH": search_path},
            cwd=home,
            start_new_session=True,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            async with asyncio.timeout(_SET_UP_SECONDS):
                await process.wait()
            return await asyncio.to_thread(_read_databases, Path(home)) if process.returncode == 0 else {}
        except (TimeoutError, sqlite3.Error):
            return {}
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()


def erase_threads(home: Path, thread_ids: Collection[str]) -> None:
    """Remove threads from the home's own files, where the bare CLI put them before they were imported."""
    for path in home.glob("*.sqlite"):
        try:
            with closing(sqlite3.connect(path, timeout=1)) as database:
                _erase(database, thread_ids)
        except sqlite3.Error as error:
            log.warning("could not remove threads %s from %s: %s", ", ".join(thread_ids), path, error)


def _erase(database: sqlite3.Connection, thread_ids: Collection[str]) -> None:
    database.execute("PRAGMA secure_delete = ON")
    columns = database.execute(
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        " AND (c.name IN ('thread_id', 'child_thread_id') OR (t.name = 'threads' AND c.name = 'id'))"
    ).fetchall()
    with database:
        for table, column in columns:
            database.executemany(f'DELETE FROM "{table}" WHERE "{column}" = ?', [(thread,) for thread in thread_ids])
    if database.total_changes:
        database.execute("VACUUM")  # earlier versions of the rows lie in free pages
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def _read_databases(home: Path) -> dict[str, bytes]:
    for path in home.glob("*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return {path.name: path.read_bytes() for path in home.glob("*.sqlite")}
