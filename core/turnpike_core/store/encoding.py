"""Records and outcomes on their way into and out of scripts."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, TypedDict, TypeVar

from pydantic import BeforeValidator, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from turnpike_core.contract.turns import Closing, Outcome, Record
from turnpike_core.errors import StoredDataDamaged
from turnpike_core.runtime.boundaries import report
from turnpike_core.telemetry.tracing import Trace
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import quoted

S = TypeVar("S")
T = TypeVar("T")

_BRIEF_CHARACTERS = 1000

PARSE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


class Summary(TypedDict):
    """What the scripts need of an outcome, to update the session's record and the counters."""

    label: str
    status: Literal["done", "error"]
    num_turns: int
    usage: NotRequired[str]
    stop_reason: str
    error_code: NotRequired[str]
    error: NotRequired[str]
    """The start of a failure's message, for `status`."""


def new_attempt_id() -> str:
    """An idempotency key, by which a script tells a repeat from a new call. It is also a script's only randomness."""
    return os.urandom(16).hex()


def milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))


def outcome_bytes(outcome: Outcome) -> bytes:
    return jsonio.dumps(vars(outcome) | {"warnings": [vars(warning) for warning in outcome.warnings]})


def summary(outcome: Outcome) -> Summary:
    unnamed = "error" if outcome.is_error else "aborted" if outcome.stop_reason == "aborted" else "success"
    summed = Summary(
        label=outcome.error_code or unnamed,
        status="error" if outcome.is_error else "done",
        num_turns=outcome.num_turns,
        stop_reason=brief(outcome.stop_reason),
    )
    if outcome.is_error:
        summed["error"] = brief(outcome.result)
    if outcome.error_code:
        summed["error_code"] = outcome.error_code
    if outcome.usage is not None:
        summed["usage"] = jsonio.dumps(outcome.usage).decode()
    return summed


def brief(text: str, characters: int = _BRIEF_CHARACTERS) -> str:
    """Lua's JSON refuses a lone surrogate."""
    return text[:characters].encode(errors="replace").decode()


def record_fields(record: Record) -> dict[str, str]:
    values = record.model_dump(exclude_none=True)
    return {name: value if isinstance(value, str) else jsonio.dumps(value).decode() for name, value in values.items()}


def parse_record(fields: JsonObject) -> Record:
    """A field that is damaged takes its default, so that the session's turns can still be run and reported."""
    with suppress(ValueError, RecursionError):
        fields = fields | {"usage": jsonio.loads(fields.get("usage", "null"))}
    try:
        return Record.model_validate(fields)
    except ValidationError as error:
        faulty = {str(fault["loc"][0]) for fault in error.errors()}
    report(f"reading the record of {quoted(str(fields.get('session_id')))}", damaged(", ".join(sorted(faulty))))
    return Record.model_validate({"session_id": ""} | {name: fields[name] for name in fields.keys() - faulty})


def _or_none(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return validate(value)
    except ValidationError:
        return None


StoredRecord = Annotated[Record, BeforeValidator(parse_record)]
NONE_IF_DAMAGED = WrapValidator(_or_none)


@dataclass(frozen=True, kw_only=True)
class Traced:
    """A reply that has the fields of a trace."""

    traceparent: str | None = None
    baggage: str | None = None

    @property
    def trace(self) -> Trace:
        return Trace.within(vars(self))


def parse_closing(data: bytes) -> Closing:
    with reading("the turn's outcome"):
        stored = jsonio.loads(data)
        outcome, record = Outcome.model_validate(stored["outcome"]), parse_record(stored["record"] or {})
        if outcome.usage is None and not outcome.num_turns and stored.get("turns_used", "0") != "0":
            outcome = outcome.replace(usage=record.usage)  # Only the turn's earlier handlers have reported any.
        return Closing.model_validate(stored | {"outcome": outcome, "record": record})


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn a failure to parse `what` into `StoredDataDamaged`. The cause is left out, since it may quote a prompt."""
    try:
        yield
    except PARSE_ERRORS:
        raise damaged(what) from None


def each_readable(what: str, items: Iterable[S], parse: Callable[[S], T]) -> list[T]:
    """Parse the items. A damaged item is logged and left out."""
    parsed = []
    for item in items:
        try:
            with reading(what):
                parsed.append(parse(item))
        except StoredDataDamaged as error:
            report(f"reading {what}", error)
    return parsed


def skipping_damaged(what: str, parse: Callable[[Any], object]) -> BeforeValidator:
    """Marks a list in a reply that is read by `each_readable`."""
    return BeforeValidator(lambda items: each_readable(what, items, parse))


def damaged(what: str) -> StoredDataDamaged:
    return StoredDataDamaged(f"{what} in Redis cannot be read; only Turnpike may write under its prefix")
