"""Which frames, and which inputs to its own functions, the engine can decode."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import orjson

from turnpike_core.values.jsonio import JsonObject, nests_deeper_than

DEFAULT_NAMESPACE = "default"
MAX_FRAME_BYTES = 16 << 20
# The engine's parser gives up on entering the 128th container, the frame itself included.
MAX_NESTING = 127

# A shape maps each field to its allowed types. A field that allows `NoneType` may be missing; `object` is any value.
Shape = Mapping[str, type | tuple[type, ...]]
MAYBE_TEXT = (str, type(None))
MAYBE_FLAG = (bool, type(None))
_MAYBE_OBJECT = (dict, type(None))
_TRACE: Shape = {"traceparent": MAYBE_TEXT, "baggage": MAYBE_TEXT}

_SHAPES: dict[str, Shape] = {
    "invokefunction": {
        "function_id": str,
        "data": object,
        "invocation_id": MAYBE_TEXT,
        "action": _MAYBE_OBJECT,
        "namespace": MAYBE_TEXT,
        **_TRACE,
    },
    "invocationresult": {"invocation_id": str, "function_id": str, "error": _MAYBE_OBJECT, **_TRACE},
    "registerfunction": {"id": str, "description": MAYBE_TEXT, "private": MAYBE_FLAG, "observable": MAYBE_FLAG},
    "unregisterfunction": {"id": str},
    "registertriggertype": {"id": str, "description": str, "namespace": MAYBE_TEXT},
    "registertrigger": {
        "id": str,
        "trigger_type": str,
        "function_id": str,
        "config": object,
        "namespace": MAYBE_TEXT,
        "trigger_namespace": MAYBE_TEXT,
    },
    "triggerregistrationresult": {"id": str, "trigger_type": str, "function_id": str, "error": _MAYBE_OBJECT},
    "unregistertrigger": {"id": str, "trigger_type": MAYBE_TEXT},
    "registerservice": {"id": str},
    "reattach": {"previous_worker_id": str, "reattach_token": MAYBE_TEXT},
    "ping": {},
    "pong": {},
}
_OBSERVE_SHAPES: dict[str, Shape] = {
    "observe": {"id": str, "source": dict, "target": dict, "max_in_flight": (int, type(None))},
    "unobserve": {"id": str},
    "observerack": {"id": str, "function_id": str, "revision": int, "namespace": MAYBE_TEXT, "error": _MAYBE_OBJECT},
    "invocationsobserved": {"items": list},
    "localinvocationstats": {},
}
_ALL_SHAPES = _SHAPES | _OBSERVE_SHAPES
_SIDE: Shape = {"function_id": str, "namespace": MAYBE_TEXT, "filters": _MAYBE_OBJECT, "capture": (list, type(None))}
_ERROR: Shape = {"code": str, "message": str, "stacktrace": MAYBE_TEXT}
_ACTIONS: dict[str, Shape] = {"void": {}, "enqueue": {"queue": str}}
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_BARE_UUID = re.compile(r"([0-9a-f]{8})([0-9a-f]{4})([0-9a-f]{4})([0-9a-f]{4})([0-9a-f]{12})")


class Undecodable(Exception):
    pass


class ErrorReply(Exception):
    """The error with which one of the engine's own functions answers, in place of a result."""

    def __init__(self, code: str, message: str) -> None:
        self.body = {"code": code, "message": message}


def decode(raw: bytes, *, observers: bool) -> JsonObject:
    try:
        frame: JsonObject = orjson.loads(raw)  # Like the engine's parser, orjson refuses NaN and lone surrogates.
    except orjson.JSONDecodeError as error:
        raise Undecodable(str(error)) from None
    if raw.count(b"{") + raw.count(b"[") > MAX_NESTING and nests_deeper_than(frame, MAX_NESTING):
        raise Undecodable(f"nested more than {MAX_NESTING} deep")
    _check_tagged(frame, _ALL_SHAPES if observers else _SHAPES)
    shape = _ALL_SHAPES[frame["type"]]
    if frame["type"] == "observe":
        check(frame["source"], _SIDE)
        check(frame["target"], _SIDE)
    if "invocation_id" in shape and frame.get("invocation_id") is not None:
        frame["invocation_id"] = _canonical_uuid(frame["invocation_id"])
    if "error" in shape and frame.get("error") is not None:
        check(frame["error"], _ERROR)
        frame["error"] = present(frame["error"], *_ERROR)
    if "action" in shape and frame.get("action") is not None:
        _check_tagged(frame["action"], _ACTIONS)
    return frame


def check(value: Any, shape: Shape) -> None:
    if not isinstance(value, dict):
        raise Undecodable("expected an object")
    for name, types in shape.items():
        if name not in value:
            if not isinstance(types, tuple):
                raise Undecodable(f"missing field `{name}`")
        elif not isinstance(value[name], types):
            raise Undecodable(f"invalid type for field `{name}`")


def check_schema(value: Any, schema: Any, code: str) -> None:
    import jsonschema  # This import is slow, and at the top it would delay the start of every local fleet.

    try:
        if error := jsonschema.exceptions.best_match(_validator(orjson.dumps(schema)).iter_errors(value)):
            raise error
    except (jsonschema.ValidationError, jsonschema.SchemaError) as error:
        raise ErrorReply(code, f"schema validation failed: {error.message}") from None


@lru_cache
def _validator(text: bytes) -> Any:
    """Checking a schema takes far longer than checking a value against it."""
    import jsonschema

    schema = {} if text == b"null" else orjson.loads(text)
    (kind := jsonschema.validators.validator_for(schema)).check_schema(schema)
    return kind(schema)


def present(source: JsonObject, *names: str) -> JsonObject:
    """The fields named, without those that are null: the engine does not tell null from absent."""
    return {name: value for name in names if (value := source.get(name)) is not None}


def _check_tagged(value: Any, shapes: Mapping[str, Shape]) -> None:
    check(value, {"type": str})
    if value["type"] not in shapes:
        raise Undecodable(f"unknown variant `{value['type']}`")
    check(value, shapes[value["type"]])


def _canonical_uuid(text: str) -> str:
    text = text.lower()
    if _UUID.fullmatch(text):
        return text
    if bare := _BARE_UUID.fullmatch(text):
        return "-".join(bare.groups())
    raise Undecodable(f"invocation_id {text!r} is not a UUID")
