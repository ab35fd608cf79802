"""Tables for spreadsheets."""

import csv
import io
from collections.abc import Iterable

Cell = str | int | float | None

# A spreadsheet takes a cell that begins with one of these for a formula, even if it is quoted or follows white space.
_FORMULA = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def as_csv(rows: Iterable[Iterable[Cell]]) -> bytes:
    """The file's bytes. They begin with a byte-order mark, without which Excel does not read UTF-8."""
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_inert, row) for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def _inert(cell: Cell) -> Cell:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA) else cell
