"""Records and outcomes on their way into and out of scripts."""

import uuid

from turnpike_core import jsonio
from turnpike_core.contract.turns import Closing, Outcome, Record
from turnpike_core.jsonio import JsonObject

STOPPED = Outcome().aborted()


def seed() -> str:
    """Chosen before a script is first sent: it tells a repeat from a new call, and is the script's only randomness."""
    return uuid.uuid4().hex


def milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


def outcome_bytes(outcome: Outcome) -> bytes:
    return jsonio.dumps(dict(outcome) | {"warnings": [dict(warning) for warning in outcome.warnings]})


def summary(outcome: Outcome) -> JsonObject:
    """What the record and the counters need of an outcome."""
    unnamed = "error" if outcome.is_error else "aborted" if outcome.stop_reason == "aborted" else "success"
    return {
        "label": outcome.error_code or unnamed,
        "status": "error" if outcome.is_error else "done",
        "num_turns": outcome.num_turns,
        "cost_usd": repr(float(outcome.cost_usd)),
        "tokens": outcome.tokens if outcome.tokens is not None else outcome.usage or {},
        **({} if outcome.usage is None else {"usage": jsonio.dumps(outcome.usage).decode()}),
    }


def record_fields(record: Record) -> dict[str, str]:
    values = record.model_dump(exclude_none=True)
    return {name: value if isinstance(value, str) else jsonio.dumps(value).decode() for name, value in values.items()}


def parse_record(fields: JsonObject) -> Record:
    return Record.model_validate(fields | {"usage": jsonio.loads(fields.get("usage", "null"))})


def parse_closing(data: bytes) -> Closing:
    stored = jsonio.loads(data)
    return Closing.model_validate(stored | {"record": parse_record(stored["record"])})
