"""Codex's SQLite files, which copy prompts and index rollouts.

Each process gets its own under its scratch directory, so they are never stale and never outlive it. Given none, Codex
would first index every rollout in its home; so it is given the files that it makes for an empty home. The few rows
that no rollout holds are kept in a JSON file, which travels with the transcript.
"""

import logging
import sqlite3
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

from turnpike_core.runtime.boundaries import boundary
from turnpike_core.runtime.files import open_regular, read_regular
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, parse_object
from turnpike_core.values.units import MiB
from turnpike_functions.agents.databases import Copies, in_place

log = logging.getLogger(__name__)

# These tables hold a thread's goal, and the subagents that it can still talk to.
CARRIED_TABLES = {"thread_goals": "goals_*.sqlite", "thread_spawn_edges": "state_*.sqlite"}

# Without this, Codex would take up an active goal as it resumes, before it has read the prompt.
_DEFER_GOALS = "INSERT OR IGNORE INTO thread_goal_continuation_deferrals (thread_id) SELECT thread_id FROM thread_goals"
_LOCK_SECONDS = 1
_WORK_SECONDS = 30
_MAX_ROWS_BYTES = 64 * MiB


def read_databases(folder: Path) -> dict[str, bytes]:
    for path in folder.glob("*.sqlite"):
        with _opened(path) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return {path.name: path.read_bytes() for path in folder.glob("*.sqlite")}


def load_rows(file: Path, folder: Path) -> bool:
    """Put the rows saved in `file` into the databases in `folder`. Returns False if some could not be restored."""
    if not file.exists():
        return True
    if file.stat().st_size > _MAX_ROWS_BYTES:
        return False
    try:
        if (saved := parse_object(read_regular(file, _MAX_ROWS_BYTES))) is None:
            return False
        for table, pattern in CARRIED_TABLES.items():
            if rows := as_list(saved.get(table)):
                _insert(max(folder.glob(pattern)), table, rows)
    except (sqlite3.Error, ValueError, OverflowError):
        return False
    return True


def save_rows(folder: Path, file: Path, copies: Copies | None = None) -> None:
    """Save the carried rows. Codex deletes none of them, so an empty table never replaces a saved one."""
    found: JsonObject = {}
    for table, pattern in CARRIED_TABLES.items():
        for path in sorted(folder.glob(pattern))[-1 if copies else 0 :]:
            # A sandbox may spoil its files at will, which is its own turn's loss and nothing to log.
            logged = nullcontext() if copies else boundary(f"reading Codex's {table}")
            with logged, copies.opened(path, "ro", _WORK_SECONDS) if copies else _opened(path, "ro") as database:
                if _columns(database, table) and (rows := database.execute(f"SELECT * FROM {table}").fetchall()):
                    found[table] = [dict(row) for row in rows]
    if not found:
        return
    saved: JsonObject = {}
    with suppress(FileNotFoundError):
        saved = parse_object(read_regular(file, _MAX_ROWS_BYTES)) or {}
    if saved | found != saved:
        file.parent.mkdir(mode=0o700, exist_ok=True)
        with open_regular(partial := file.with_suffix(".tmp"), "wb") as written:
            written.write(jsonio.dumps(saved | found))
        partial.replace(file)


def erase_threads(home: Path, thread_ids: Collection[str]) -> None:
    """Remove threads from the home's own files, where the bare CLI put them before they were imported."""
    for path in home.glob("*.sqlite"):
        try:
            with _opened(path) as database:
                _erase(database, thread_ids)
        except sqlite3.Error as error:
            log.warning("could not remove threads %s from %s: %s", ", ".join(thread_ids), path, error)


def _opened(path: Path, mode: str = "rw") -> AbstractContextManager[sqlite3.Connection]:
    return in_place(path, mode, _LOCK_SECONDS, _WORK_SECONDS)


def _columns(database: sqlite3.Connection, table: str) -> list[str]:
    return [name for (name,) in database.execute("SELECT name FROM pragma_table_info(?)", (table,))]


def _insert(path: Path, table: str, rows: list[object]) -> None:
    """Another version of Codex may have saved the rows, so only the columns that this one has are filled."""
    with _opened(path) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        columns = _columns(database, table)
        for row in map(as_object, rows):
            names = [name for name in columns if name in row]
            quoted, marks = ", ".join(f'"{name}"' for name in names), ", ".join("?" * len(names))
            database.execute(f"INSERT INTO {table} ({quoted}) VALUES ({marks})", [row[name] for name in names])
        if table == "thread_goals":
            database.execute(_DEFER_GOALS)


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
        database.execute("VACUUM")  # Earlier versions of the rows lie in free pages.
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
