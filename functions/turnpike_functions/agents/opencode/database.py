"""Reading and writing a conversation's rows in an OpenCode database. All of this blocks."""

import errno
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import parse_object
from turnpike_functions.agents.databases import Copies, in_place
from turnpike_functions.agents.opencode.log import TABLES, Rows

_LOCK_SECONDS = 5
_WORK_SECONDS = 60
_TEXT_COLUMNS = {"session": ["id"], "message": ["id", "session_id", "data"], "part": ["id", "message_id", "data"]}
_FAMILY = (
    "WITH RECURSIVE family(id) AS (SELECT ? UNION SELECT session.id FROM session, family WHERE parent_id = family.id)"
)


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection
        self.writes: list[tuple[str, list[object]]] = []
        """The statements that have changed the database, with their parameters."""

    def conversation(self, native_id: str) -> Rows:
        """The rows of a session and of its subagents' sessions."""
        rows: Rows = {}
        for table in TABLES:
            owner = "id" if table == "session" else "session_id"
            query = f"{_FAMILY} SELECT * FROM {table} WHERE {owner} IN family ORDER BY time_created, id"
            rows |= {row["id"]: _as_line(table, row) for row in self._sql.execute(query, (native_id,))}
        return rows

    def put(self, rows: Iterable[JsonObject]) -> None:
        """Another version of OpenCode may have made the rows, so only the columns that this one has are filled."""
        columns = {table: self._columns(table) for table in TABLES}
        for row in rows:
            values = {name: _as_column(row[name]) for name in columns[row["type"]] if name in row}
            names, marks = ", ".join(f'"{name}"' for name in values), ", ".join("?" * len(values))
            self._write(f"REPLACE INTO {row['type']} ({names}) VALUES ({marks})", *values.values())

    def place_of(self, directory: Path) -> JsonObject:
        """The columns that bind a session to a directory. OpenCode works there, wherever it is started."""
        self._write(
            "INSERT OR IGNORE INTO project (id, worktree, sandboxes, time_created, time_updated)"
            " VALUES ('global', '/', '[]', 0, 0)"
        )
        projects = self._sql.execute("SELECT id, worktree FROM project ORDER BY length(worktree) DESC").fetchall()
        project_id, root = next((row for row in projects if directory.is_relative_to(row[1])), ("global", "/"))
        path = "/".join(directory.relative_to(root).parts)
        return {"project_id": project_id, "workspace_id": None, "directory": str(directory), "path": path}

    def track_changes(self) -> None:
        """Have SQLite list each row that is written from now on, so that a save need not read all the others."""
        self._write("CREATE TABLE turnpike_change (number INTEGER PRIMARY KEY, name TEXT, id TEXT)")
        for table in TABLES:
            for event, row in (("INSERT", "NEW"), ("UPDATE", "NEW"), ("DELETE", "OLD")):
                self._write(
                    f"CREATE TRIGGER turnpike_{table}_{event} AFTER {event} ON {table}"
                    f" BEGIN INSERT INTO turnpike_change (name, id) VALUES ('{table}', {row}.id); END"
                )

    def changes(self, after: int) -> tuple[list[JsonObject], int]:
        """The rows that have changed, in the order of their first changes, and the `after` for the next call."""
        rows, last = [], after
        query = "SELECT name, id, max(number) FROM turnpike_change WHERE number > ? GROUP BY 1, 2 ORDER BY min(number)"
        for table, row_id, number in self._sql.execute(query, (after,)).fetchall():
            if table in TABLES:
                row = self._sql.execute(f"SELECT * FROM {table} WHERE id = ?", (row_id,)).fetchone()
                rows.append(_as_line(table, row) if row else {"type": "deleted", "id": row_id})
            last = max(last, number)
        return rows, last

    def _write(self, statement: str, *parameters: object) -> None:
        self._sql.execute(statement, parameters)
        self.writes.append((statement, list(parameters)))

    def _columns(self, table: str) -> list[str]:
        if not (names := [name for (name,) in self._sql.execute("SELECT name FROM pragma_table_info(?)", (table,))]):
            raise sqlite3.OperationalError(f"no such table: {table}")
        return names


@contextmanager
def transaction(path: Path, copies: Copies | None = None, *, writes: bool = False) -> Iterator[Database]:
    """One consistent view of a database that OpenCode has made, and may be using. Raises `OSError`."""
    if copies:
        opened = copies.opened(path, "rw" if writes else "ro", _WORK_SECONDS)
    else:
        opened = in_place(path, "rw", _LOCK_SECONDS, _WORK_SECONDS)
    try:
        with opened as connection, connection:
            connection.isolation_level = None
            connection.text_factory = lambda data: data.decode(errors="replace")
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield Database(connection)
    except sqlite3.Error as error:
        number = errno.ENOSPC if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL else errno.EIO
        raise OSError(number, f"OpenCode's database cannot be used: {error}", str(path)) from error


def _as_line(table: str, row: sqlite3.Row) -> JsonObject:
    line = {"type": table, **row}
    if line["type"] != table or not all(isinstance(line.get(name), str) for name in _TEXT_COLUMNS[table]):
        raise sqlite3.DataError(f"a row of {table} is not as OpenCode writes it")
    return line | {"data": parse_object(line["data"].encode()) or {}} if "data" in line else line


def _as_column(value: object) -> object:
    return jsonio.dumps(value).decode() if isinstance(value, dict | list) else value
