"""Reading JSON of unknown shape, such as an agent's lines. A value of the wrong type reads as an empty one."""

from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject


def parse_object(data: bytes) -> JsonObject | None:
    """The JSON object that `data` holds, or None if it holds anything else."""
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


def as_count(value: object, otherwise: int = 0) -> int:
    """A whole number that is safe to add to a stored total."""
    return value if type(value) is int and 0 <= value < 2**32 else otherwise


def as_amount(value: object) -> float:
    """An amount of money that is safe to add to a stored total."""
    return float(value) if isinstance(value, int | float) and 0 <= value < 1e12 else 0
