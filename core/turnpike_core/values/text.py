"""Users' text inside our own messages."""

import json
from collections.abc import Iterable


def printable(text: str) -> str:
    """Escape every character that a terminal would obey, except line breaks and tabs."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def quoted(text: str, limit: int = 200) -> str:
    """Put text on one line and in double quotes, shortened to `limit` characters."""
    return printable(json.dumps(text if len(text) <= limit else text[:limit] + "…", ensure_ascii=False))


def joined(names: Iterable[str]) -> str:
    """As in "a, b and c"."""
    each = list(names)
    return " and ".join(filter(None, [", ".join(each[:-1]), *each[-1:]]))


def is_blank(text: str) -> bool:
    return not text.replace("\ufeff", "").strip()  # JavaScript counts a byte-order mark as white space.
