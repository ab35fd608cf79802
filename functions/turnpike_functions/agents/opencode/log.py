"""A conversation as a log of its rows in OpenCode's database, which is the form in which it travels.

Each line is a row, with its table as `type`, and replaces any earlier line with its `id`. A row that has been deleted
is `{"type": "deleted", "id": ...}`. A `next` line gives the id of the conversation's next message, so that two logs can
be compared although their rows were copied at different moments. Subagents' sessions are in the same log.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from turnpike_core.errors import TranscriptLost
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text, parse_object
from turnpike_functions.agents import jsonl
from turnpike_functions.transcripts.files import REMEDY

TABLES = ("session", "message", "part")
"""No other table travels. Some of the others hold logins."""

_OUTPUT = re.compile(r"tool_[\w.-]{0,200}", re.ASCII)

Rows = dict[str, JsonObject]
"""Rows by their ids, in the order in which they were made."""


def lost(native_id: str, why: str) -> TranscriptLost:
    return TranscriptLost(f"OpenCode's session {native_id} cannot be resumed: {why}; {REMEDY}")


def read(path: Path, native_id: str) -> Rows:
    """Raises `TranscriptLost` for a log that is missing or damaged."""
    rows: Rows = {}
    for _, line in jsonl.forwards(path) if path.is_file() else ():
        if not line.endswith(b"\n"):  # The line was cut short by a kill, and was never stored.
            break
        if (row := parse_object(line)) is None:
            raise lost(native_id, "a line of its transcript is damaged")
        match row:
            case {"type": "deleted", "id": str(row_id)}:
                rows.pop(row_id, None)
            case {"type": str(table), "id": str(row_id)} if table in TABLES:
                rows[row_id] = row
    if native_id not in rows:
        raise lost(native_id, "the stored transcript does not hold it")
    return rows


def output_of(row: JsonObject) -> Path | None:
    """The file that holds the whole output of a finished tool call, if that was too large for the row."""
    metadata = as_object(as_object(as_object(row.get("data")).get("state")).get("metadata"))
    path = Path(as_text(metadata.get("outputPath")))
    return path if _OUTPUT.fullmatch(path.name) and path.parent.name == "tool-output" else None


class Log:
    """Writes the rows that differ from what the file says of them."""

    def __init__(self, path: Path, native_id: str, known: Rows) -> None:
        self._path, self._native_id = path, native_id
        self._digests = {row_id: _digest(row) for row_id, row in known.items()}

    def append(self, rows: Iterable[JsonObject]) -> None:
        """A write that fails, as on a full disk, is undone and can be repeated."""
        changed = [row for row in map(_settled, rows) if self._digests.get(row["id"]) != _digest(row)]
        if not changed:
            return
        data = memoryview(b"".join(self.lines(changed)))
        with open(self._path, "ab", buffering=0, opener=_without_waiting) as file:
            size = file.tell()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                if file.tell() > size:
                    file.truncate(size)
                raise
        self._digests |= {row["id"]: _digest(row) for row in changed}

    def lines(self, rows: Iterable[JsonObject]) -> Iterator[bytes]:
        for row in rows:
            yield jsonio.dumps(row) + b"\n"
            if row["type"] == "message" and row.get("session_id") == self._native_id and row["id"] not in self._digests:
                yield jsonio.dumps({"type": "next", "message": row["id"]}) + b"\n"


def _without_waiting(path: str, flags: int) -> int:
    """The agent may have put a pipe in the file's place."""
    return os.open(path, flags | os.O_NONBLOCK, 0o666)


def _settled(row: JsonObject) -> JsonObject:
    """A running command's row repeats its latest 30 kB of output, which the model would never be shown."""
    state = as_object(as_object(row.get("data")).get("state"))
    if state.get("status") == "running":
        state.pop("metadata", None)
    return row


def _digest(row: JsonObject) -> int:
    return hash(jsonio.dumps(row | {"time_updated": None}))
