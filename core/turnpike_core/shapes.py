"""Reading JSON of unknown shape, such as an agent's lines. A value of the wrong type reads as an empty one."""

from turnpike_core import jsonio
from turnpike_core.jsonio import JsonObject


def parse_object(data: bytes) -> JsonObject | None:
    """None for anything but the text of an object."""
    try:
        value = jsonio.loads(data)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def as_object(value: object) -> JsonObject:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def as_objects(value: object) -> list[JsonObject]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def as_text(value: object) -> str:
    return value if isinstance(value, str) else ""
