"""Users' text inside our own messages."""

import json


def printable(text: str) -> str:
    """With nothing in it that a terminal would obey, line breaks and tabs aside."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def quoted(text: str, limit: int = 200) -> str:
    """On one line, in double quotes, and shortened."""
    return printable(json.dumps(text if len(text) <= limit else text[:limit] + "…", ensure_ascii=False))
