"""A git pack and its index on disk. Everything here blocks."""

import hashlib
import os
import shutil
from pathlib import Path

from turnpike_core.values.units import MiB

_CHECKSUM_BYTES = 20


def checksum(file: Path) -> str | None:
    """The SHA-1 in which a pack or an index ends, or None unless it is that of all that precedes it."""
    digest, left = hashlib.sha1(), file.stat().st_size - _CHECKSUM_BYTES
    with file.open("rb") as source:
        while left > 0 and (chunk := source.read(min(left, MiB))):
            digest.update(chunk)
            left -= len(chunk)
        return digest.hexdigest() if source.read() == digest.digest() else None


def indexed_by(index: Path) -> str:
    """The checksum of the pack that an index was made from."""
    with index.open("rb") as source:
        source.seek(-2 * _CHECKSUM_BYTES, os.SEEK_END)
        return source.read(_CHECKSUM_BYTES).hex()


def link_or_copy(file: Path, target: Path) -> None:
    try:
        target.hardlink_to(file)
    except OSError:  # They may lie on two file systems.
        shutil.copyfile(file, target)
