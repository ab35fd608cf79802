"""Reading a CLI's files of settings."""

import re
from contextlib import suppress
from pathlib import Path

from turnpike_core.errors import AgentStartFailed
from turnpike_core.runtime.files import read_regular
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, parse_object
from turnpike_core.values.units import MiB

MAX_SETTINGS_BYTES = 64 * MiB

_STRING = rb'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(_STRING + rb"|//[^\n]*|/\*.*?\*/", re.DOTALL)
_LAST_COMMA = re.compile(_STRING + rb"|,(?=\s*[]}])")


def read_settings(path: Path) -> JsonObject:
    """Empty if the file cannot be read, since a CLI goes on without such a file too. This blocks."""
    with suppress(OSError):
        return as_object(parse_object(read_regular(path, MAX_SETTINGS_BYTES)))
    return {}


def read_if_present(path: Path, title: str) -> bytes | None:
    """For a file without which a key could go to the wrong address. This blocks, and raises `AgentStartFailed`."""
    try:
        return read_regular(path, MAX_SETTINGS_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise AgentStartFailed(f"{title}'s {path} cannot be read: {error.strerror}") from None


def as_plain_json(text: bytes) -> bytes:
    """The text without a byte order mark, comments or trailing commas."""
    return _LAST_COMMA.sub(rb"\1", _COMMENT.sub(rb"\1", text.removeprefix(b"\xef\xbb\xbf")))
