"""JSON as bytes: fast for ordinary values, and tolerant of the odd ones that agents print.

Lone surrogates, deep nesting and integers beyond 64 bits survive.
"""

import json
from dataclasses import asdict
from typing import Any

import orjson

JsonObject = dict[str, Any]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{[,:'))
_SCAN_BYTES = 1 << 16
# With every digit as "0", and all that can precede a number as ":", one search finds an integer that may not fit.
_NUMBER_SHAPES = bytes.maketrans(b"123456789,[- \t\r\n", b"000000000:::::::")
_LONG_INTEGER = b":" + b"0" * 19


def dumps(value: object) -> bytes:
    try:
        data = orjson.dumps(value)
    except orjson.JSONEncodeError:  # orjson refuses lone surrogates, integers over 64 bits and deep nesting.
        return json.dumps(value, separators=(",", ":"), default=asdict).encode()
    # orjson's result keeps a buffer of several KB, however short it is, and thousands of them may be waiting.
    return bytes(memoryview(data)) if len(data) < 16_384 else data


def loads(data: bytes | str) -> Any:
    """Parse JSON, or raise `ValueError`."""
    if not _may_have_a_long_integer(data):  # orjson would read a long integer as a float.
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            pass
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _may_have_a_long_integer(data: bytes | str) -> bool:
    shapes = (data.encode(errors="replace") if isinstance(data, str) else data).translate(_NUMBER_SHAPES)
    return _LONG_INTEGER in shapes or shapes.startswith(_LONG_INTEGER[1:])


def count_values(data: bytes) -> int:
    """Count the values and keys in JSON text without parsing it. An empty object or array counts as two.

    Each takes about 100 bytes once parsed, so this count predicts the cost of parsing better than the text's length.
    """
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    count, in_string = 1, 0
    for at in range(0, len(data), _SCAN_BYTES):
        between_quotes = data[at : at + _SCAN_BYTES].translate(None, _NOT_STRUCTURE).split(b'"')
        count += sum(map(len, between_quotes[in_string::2]))
        in_string = (in_string + len(between_quotes) - 1) % 2
    return count


def nests_deeper_than(value: object, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True
