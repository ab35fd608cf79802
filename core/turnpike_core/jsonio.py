"""JSON as bytes: fast for ordinary values, and lossless for the odd ones that agents print."""

import json
from typing import Any

import orjson

JsonObject = dict[str, Any]


def dumps(value: object) -> bytes:
    try:
        data = orjson.dumps(value)
    except orjson.JSONEncodeError:  # a lone surrogate, an integer over 64 bits, or deep nesting
        return json.dumps(value, separators=(",", ":")).encode()
    # orjson's result keeps a buffer of several KB, however short it is, and thousands of them may be waiting.
    return bytes(memoryview(data)) if len(data) < 16_384 else data


def loads(data: bytes | str) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return json.loads(data)


def nests_deeper_than(value: object, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    return True
