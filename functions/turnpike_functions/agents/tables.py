"""Nested tables of settings, as a CLI's configuration files have them."""

from collections.abc import Iterator

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object


def merged(*layers: JsonObject) -> JsonObject:
    """A copy in which later layers outrank earlier ones, table by table."""
    result: JsonObject = {}
    for layer in layers:
        for key, value in layer.items():
            result[key] = merged(as_object(result.get(key)), value) if isinstance(value, dict) else value
    return result


def places(table: JsonObject, pattern: str) -> Iterator[tuple[JsonObject, str]]:
    """Each table and key that a dotted pattern leads to. A `*` stands for any key."""
    first, _, rest = pattern.partition(".")
    for key in [key for key in table if first in ("*", key)]:
        if rest:
            yield from places(as_object(table[key]), rest)
        else:
            yield table, key
