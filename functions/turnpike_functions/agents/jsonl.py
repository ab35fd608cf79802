"""Files of JSON lines, in which CLIs keep their conversations: reading them from either end, and editing them.

An edited line is never shorter than it was. The mirror looks for a turn's marks only beyond the size that the turn
began with, and a fork of a Codex thread refers to its parent by a count of bytes.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from turnpike_core.runtime.files import open_regular
from turnpike_core.runtime.trees import remove
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import MiB

_BLOCK_BYTES = 1 << 16
_MAX_LINE_BYTES = 256 * MiB  # An agent can make a line of any length at no cost, as a sparse file.


def forwards(path: Path, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    """Each line with its newline, after its offset."""
    with open_regular(path) as file:
        file.seek(offset)
        while line := file.readline(_MAX_LINE_BYTES + 1):
            _check_length(len(line), path)
            yield offset, line
            offset += len(line)


def backwards(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line after its offset. The first is what follows the last newline, and is empty unless the file is torn."""
    with open_regular(path) as file:
        position = end = file.seek(0, os.SEEK_END)
        pieces: list[bytes] = []
        while position:
            size = min(position, _BLOCK_BYTES)
            position = file.seek(position - size)
            first, *rest = file.read(size).split(b"\n")
            for piece in reversed(rest):
                line, pieces = piece + b"".join(reversed(pieces)), []
                yield end - len(line), line
                end -= len(line) + 1
            pieces.append(first)
            _check_length(end - position, path)
        yield 0, b"".join(reversed(pieces))


def in_place_of(line: bytes, entry: JsonObject) -> bytes:
    return jsonio.dumps(entry).ljust(len(line) - 1) + b"\n"


def replace(path: Path, lines: Iterable[bytes]) -> None:
    """Replace the file in one step, since the mirror may be reading it."""
    partial = path.with_suffix(".tmp")
    try:
        remove(partial)
        with open_regular(partial, "wb") as file:
            shutil.copymode(path, partial)
            file.writelines(lines)
        partial.replace(path)
    finally:
        remove(partial)


def _check_length(length: int, path: Path) -> None:
    if length > _MAX_LINE_BYTES:
        raise OSError(errno.EFBIG, f"it has a line of more than {_MAX_LINE_BYTES:,} bytes", str(path))
