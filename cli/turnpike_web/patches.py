"""A patch as files and numbered lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from turnpike_core.contract.names import spelled

_FILE_START = re.compile(r"^diff --git ", re.MULTILINE)
_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")


@dataclass(frozen=True, slots=True)
class Line:
    kind: Literal["hunk", "note", "same", "added", "deleted"]
    text: str
    old: int | None = None
    new: int | None = None


def lines_by_path(patch: str) -> dict[str, list[Line]]:
    """A file that changes its type has two parts, and a binary one has no lines."""
    found: dict[str, list[Line]] = {}
    for part in _FILE_START.split(patch)[1:]:
        names, *rows = part.removesuffix("\n").split("\n")
        found.setdefault(_path(names), []).extend(_without_line_ends(list(_lines(rows))))
    return found


def _path(names: str) -> str:
    """Renames are not looked for, so the header has one name twice. Git quotes an odd name as C would."""
    name = names[: len(names) // 2].encode()
    if name.startswith(b'"'):
        name = codecs.escape_decode(name[1:-1])[0]
    return spelled(name.removeprefix(b"a/"))


def _without_line_ends(lines: list[Line]) -> list[Line]:
    """A carriage return is worth showing only where some lines have one and others do not."""
    if all(line.text.endswith("\r") for line in lines if line.old or line.new):
        return [replace(line, text=line.text.removesuffix("\r")) for line in lines]
    return lines


def _lines(rows: list[str]) -> Iterator[Line]:
    old = new = None
    for row in rows:
        if hunk := _HUNK.match(row):
            old, new = int(hunk[1]), int(hunk[2])
            yield Line("hunk", row)
        elif old is None or new is None:
            if row.startswith(("old mode", "new mode")):
                yield Line("note", row)
        elif row.startswith("+"):
            yield Line("added", row[1:], None, new)
            new += 1
        elif row.startswith("-"):
            yield Line("deleted", row[1:], old, None)
            old += 1
        elif row.startswith("\\"):
            yield Line("note", row[2:])
        else:
            yield Line("same", row[1:], old, new)
            old, new = old + 1, new + 1
