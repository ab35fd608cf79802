"""Reading the disk of a running handler, where files and directories come and go."""

import os
from contextlib import suppress
from pathlib import Path


def paths_in(directory):
    """Unlike `Path.rglob`, this survives a directory that vanishes meanwhile."""
    return [Path(parent, name) for parent, children, files in os.walk(directory) for name in children + files]


def contents(paths):
    """Each path with its bytes, which are empty for anything but a file. One that cannot be read is left out."""
    for path in paths:
        with suppress(OSError):
            yield path, path.read_bytes() if path.is_file() else b""
