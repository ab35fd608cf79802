"""Removing credentials and machine-specific data from the files in `.git` before they are stored."""

import hashlib
import re

_USER = re.compile(rb"((?:https?|ftps?)://)[^/\s\"]*@", re.IGNORECASE)
_PASSWORD = re.compile(rb"(://[^/\s:@\"]*):[^/\s\"]*@")
_SECRET_SETTING = re.compile(rb"^[ \t]*(?:extraheader[ \t]*=|helper[ \t]*=.*password=).*\n?", re.I | re.M)

_HEADER, _ENTRY, _CHECKSUM = 12, 62, 20


def scrub_credentials(text: bytes) -> bytes:
    return _SECRET_SETTING.sub(b"", _PASSWORD.sub(rb"\1@", _USER.sub(rb"\1", text)))


def scrub_file_times(index: bytes) -> bytes:
    """A git index as `git read-tree` would leave it: what is staged, without this machine's times and inodes.

    Times and inodes are most of an index's bytes, and the first `git status` on another handler changes them all. An
    index in a rarer format is returned unchanged.
    """
    data = bytearray(index[:-_CHECKSUM])
    intact = index[-_CHECKSUM:] in (hashlib.sha1(data).digest(), bytes(_CHECKSUM))
    if not intact or index[:8] not in (b"DIRC\0\0\0\2", b"DIRC\0\0\0\3"):
        return index
    at, times, owner_and_size = _HEADER, bytes(24), bytes(12)
    try:
        for _ in range(int.from_bytes(data[8:_HEADER])):
            data[at : at + 24] = times
            data[at + 28 : at + 40] = owner_and_size
            name = at + _ENTRY + (2 if data[at + 60] & 0x40 else 0)  # The name follows any extended flags.
            at += (data.index(0, name) - at + 8) & ~7
    except (IndexError, ValueError):
        return index
    return bytes(data) + hashlib.sha1(data).digest()
