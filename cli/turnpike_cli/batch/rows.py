"""The rows of a batch's file, each with its line. Cells stay text, and no message quotes one, as it may be secret."""

import csv
import difflib
import io
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from turnpike_core.errors import ConfigError
from turnpike_core.values.text import quoted

COLUMNS = ("repo", "ref", "prompt", "check", "setup", "model", "pool", "account", "name")
_SYNONYMS = {"repository": "repo", "branch": "ref"}
_DELIMITERS = ",;\t|"
_LISTS = ("rows", "repos")
_INVISIBLE = "\ufeff\u200b"
_PADDING = re.compile(r"url|git(hub|lab)?|clone|ssh|html|path|command|cmd|script|name|[\W_]")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
_NO_COMMENT = re.compile(r"[ \t]+#[^\s#]")  # as in `prompt: Fix bug #12`
_FENCED = re.compile(r"(\s*)```\w*([\r\n].*[\r\n])```\s*", re.DOTALL)

Cells = dict[str, str]
"""By column. An empty cell is left out."""
_Record = tuple[int, list[str]]


class BadLine(ConfigError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


@dataclass(frozen=True)
class Row:
    line: int
    cells: Cells


@dataclass
class Sheet:
    rows: list[Row] = field(default_factory=list)
    defaults: Cells = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    """What the file holds that is not used."""


def read_sheet(path: Path, encoding: str | None = None) -> Sheet:
    """Raises `ConfigError`."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    try:
        text = _text(data, encoding or json.detect_encoding(data))
        if fenced := _FENCED.fullmatch(text):  # It was copied from a chat, and its last line is no prompt.
            text = fenced[1] + fenced[2]
        if (suffix := path.suffix.lower()) == ".json":
            text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not.
        sheet = _from_yaml(text) if suffix in (".yaml", ".yml", ".json") else _from_csv(text)
    except BadLine as error:
        raise ConfigError(f"{path}, {error}") from None
    if not sheet.rows:
        raise ConfigError(f"{path} has no rows")
    return sheet


def tidy(text: str) -> str:
    """A cell must not differ by how its file was saved, since a row that differs is paid for again."""
    return "\n".join(text.replace("\r\n", "\n").split("\r")).strip().strip(_INVISIBLE).strip()


def _text(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        advice = "save the file as CSV or YAML in UTF-8, or give --encoding, such as cp1252"
        raise BadLine(data.count(b"\n", 0, error.start) + 1, f"this is not {encoding.upper()}; {advice}") from None


def _column(heading: str) -> str:
    name = tidy(heading).lower()
    return _SYNONYMS.get(name, name)


def _nearest(heading: str) -> str | None:
    """The column that a slip such as `chek` may stand for, or a longer heading such as `Check command` or `Git URL`."""
    name = _column(heading)
    word = _PADDING.sub("", name) or ("repo" if "url" in name else name)
    words = difflib.get_close_matches(word, [*COLUMNS, *_SYNONYMS], n=1, cutoff=0.8)
    return _column(words[0]) if words else None


def _from_csv(text: str) -> Sheet:
    """The header decides the delimiter. With one column it cannot, so the delimiter is one that splits no row."""
    csv.field_size_limit(sys.maxsize)

    def fit(delimiter: str) -> tuple[int, bool]:
        records = list(_records(text, delimiter, strict=False))
        _, header = _header(records)
        return sum(map(bool, map(_nearest, header))), all(len(cells) <= len(header) for _, cells in records)

    records = list(_records(text, max(_DELIMITERS, key=fit), strict=True))
    header_line, header = _header(records)
    if not header:
        return _from_list(records)
    sheet, columns = Sheet(), _columns(header_line, header)
    if unused := [quoted(name) for name, column in zip(header, columns, strict=True) if name and not column]:
        sheet.remarks.append(f"Columns that are not used: {', '.join(unused)}.")
    for line, cells in records:
        if line < header_line:
            sheet.remarks.append(f"Line {line} is above the header, and is not used.")
        elif len(cells) > len(header):
            raise BadLine(line, "it has more cells than the header; put quotes round a cell that holds the delimiter")
        elif cells != header:  # Files that were joined repeat their header.
            sheet.rows.append(_row(line, columns, cells))
    return sheet


def _row(line: int, columns: list[str | None], record: list[str]) -> Row:
    cells = {name: cell for name, cell in zip(columns, record, strict=False) if name and cell}
    for name, cell in cells.items():
        if _SPREADSHEET_ERROR.fullmatch(cell):  # To a shell `#N/A` is a comment, and so a check that passes.
            raise BadLine(line, f"{name} is a spreadsheet's error value; mend the cell, and save the file again")
    return Row(line, cells)


def _records(text: str, delimiter: str, *, strict: bool) -> Iterator[_Record]:
    """Those that are not empty, each with its first line, and without the empty cells at its end."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for record in reader:
            cells = [tidy(cell) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        advice = 'a cell that begins with " must end with one, and write each " within it twice'
        raise BadLine(line, f"the quotes do not match; {advice}") from None


def _header(records: list[_Record]) -> _Record:
    """The first record that names a column of repositories or of prompts. It has no cells if there is none."""
    return next((record for record in records if {"repo", "prompt"} & set(map(_column, record[1]))), (0, []))


def _columns(line: int, header: list[str]) -> list[str | None]:
    """The column that each heading stands for. A slip of the pen is refused, as its rows might run with no check."""
    columns = [name if name in COLUMNS else None for name in map(_column, header)]
    for heading, column in zip(header, columns, strict=True):
        if column and columns.count(column) > 1:
            raise BadLine(line, f"there are two columns for {column}; keep one")
        if not column and (meant := _nearest(heading)) and meant not in columns:
            raise BadLine(line, f"there is no column {quoted(heading)}; did you mean {meant}?")
    return columns


def _from_list(records: list[_Record]) -> Sheet:
    """A file with no header has a repository on each line."""
    sheet = Sheet()
    for line, (first, *others) in records:
        repo, *comment = re.split(r"(?:^|\s+)#", first, maxsplit=1)
        if not repo:
            continue
        if (others and not comment) or not {"/", ":"} & set(repo):
            raise BadLine(line, "this is neither a repository alone, nor a header with a column repo or prompt")
        sheet.rows.append(Row(line, {"repo": repo}))
    return sheet


def _from_yaml(text: str) -> Sheet:
    """It reads nodes and not values, so that `ref: 1.10` and `check: true` are what they say."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        sheet, rows = Sheet(), root
        if isinstance(root, yaml.MappingNode):
            entries = _entries(root, (*_LISTS, *(column for column in COLUMNS if column != "name")))
            lists = [entries.pop(name) for name in _LISTS if name in entries]
            if len(lists) != 1:
                raise BadLine(_line(root), "expected one list, under either `rows` or `repos`")
            sheet.defaults, rows = _cells(entries), lists[0]
        if rows is not None and not isinstance(rows, yaml.SequenceNode):
            raise BadLine(_line(rows), "expected a list of rows, each of which begins with `- `")
        for node in rows.value if rows else ():
            entries = _entries(node, COLUMNS) if isinstance(node, yaml.MappingNode) else {"repo": node}
            if cells := _cells(entries):
                sheet.rows.append(Row(_line(node), cells))
    except yaml.reader.ReaderError as error:
        raise BadLine(text.count("\n", 0, error.position) + 1, "it has a control character; remove that") from None
    except yaml.MarkedYAMLError as error:  # PyYAML's whole message would quote the line.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        pasted = next((number for number, row in enumerate(text.split("\n")[:line], 1) if "\xa0" in row), None)
        hint = f"; line {pasted} has a no-break space, which is no space to YAML" if pasted else ""
        raise BadLine(line, f"not valid YAML: {error.problem}{hint}") from None
    except RecursionError:
        raise BadLine(1, "not valid YAML: it is nested too deeply") from None
    return sheet


def _entries(node: yaml.MappingNode, known: tuple[str, ...]) -> dict[str, yaml.Node]:
    """A mapping's own entries, and then those that it merges in with `<<`."""
    own: dict[str, yaml.Node] = {}
    merged: dict[str, yaml.Node] = {}
    for key, value in node.value:
        name = _column(str(key.value))
        if name == "<<" and isinstance(value, yaml.MappingNode):
            merged = _entries(value, known) | merged
        elif name not in known:
            hint = f"did you mean {meant}?" if (meant := _nearest(name)) in known else f"use {', '.join(known)}"
            raise BadLine(_line(key), f"unknown key; {hint}")
        elif own.setdefault(name, value) is not value:
            raise BadLine(_line(key), f"{name} is set twice; keep one, or begin another row with `- `")
    return merged | own


def _cells(entries: dict[str, yaml.Node]) -> Cells:
    for name, node in entries.items():
        if not isinstance(node, yaml.ScalarNode):
            raise BadLine(_line(node), f"{name} must be text; put quotes round it")
        text = node.start_mark.buffer or ""
        if text.startswith("!", node.start_mark.pointer):  # `check: ! grep -q unittest` would check the opposite.
            raise BadLine(_line(node), f"{name} begins with `!`, which YAML would drop; put quotes round it")
        if not node.style and _NO_COMMENT.match(text, node.end_mark.pointer):
            advice = "put quotes round it, or a space after the `#` of a comment"
            raise BadLine(_line(node), f"{name} has a `#`, from which on YAML would drop it; {advice}")
    cells = {name: tidy(node.value) for name, node in entries.items() if node.tag != "tag:yaml.org,2002:null"}
    return {name: cell for name, cell in cells.items() if cell}


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
