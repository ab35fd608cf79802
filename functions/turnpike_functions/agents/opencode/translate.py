"""From the parts of OpenCode's messages to AgentEvent frames. No shape of JSON makes any of this fail."""

import re
from dataclasses import replace

from turnpike_core.agents.opencode.contract import NAME, TITLE
from turnpike_core.contract.frames import ExecutionEnd, ExecutionStart, execution_end, execution_start, function_id
from turnpike_core.contract.turns import Usage
from turnpike_core.errors import AgentCrashed, AuthFailed, ContextTooLong, RequestRefused, TurnFailed
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_count, as_object, as_text
from turnpike_functions.agents.api_errors import ApiError
from turnpike_functions.agents.protocol import Exit

_ERROR_CHARACTERS = 4000
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_BY_NAME: dict[str, type[TurnFailed]] = {
    "ProviderAuthError": AuthFailed,
    "ContextOverflowError": ContextTooLong,
    "ContentFilterError": RequestRefused,
}


def usage(tokens: object) -> Usage:
    counts, cache = as_object(tokens), as_object(as_object(tokens).get("cache"))
    return {
        "input_tokens": as_count(counts.get("input")),
        "output_tokens": as_count(counts.get("output")),
        "reasoning_tokens": as_count(counts.get("reasoning")),
        "cache_read_tokens": as_count(cache.get("read")),
        "cache_write_tokens": as_count(cache.get("write")),
    }


def call_start(part: JsonObject) -> ExecutionStart:
    return execution_start(*_ids(part), as_object(part.get("state")).get("input", {}))


def call_end(part: JsonObject, duration_ms: int) -> ExecutionEnd:
    state = as_object(part.get("state"))
    metadata, failed = as_object(state.get("metadata")), state.get("status") == "error"
    said = as_text(state.get("error" if failed else "output"))
    # A command that ran out of time has null for its exit status.
    end = execution_end(*_ids(part), [said], is_error=failed or metadata.get("exit", 0) != 0, duration_ms=duration_ms)
    end["result"]["details"] = metadata
    return end


def api_error(error: JsonObject) -> ApiError | None:
    """What the model's API said, if the error is the API's."""
    data = as_object(error.get("data"))
    if error.get("name") == "ContextOverflowError":
        return ApiError(f"413 {_message(error)}")
    if error.get("name") != "APIError":
        return None
    body = as_text(data.get("responseBody"))  # This has the provider's code, which may tell more than its message.
    words = (str(as_count(data.get("statusCode")) or ""), _message(error), "" if body in _message(error) else body)
    return ApiError(" ".join(filter(None, words))[:_ERROR_CHARACTERS])


def failure(error: JsonObject, logged: str = "") -> TurnFailed:
    """`logged` is the last error in OpenCode's log."""
    if kind := _BY_NAME.get(as_text(error.get("name"))):
        return kind(_message(error))
    if of_api := api_error(error):
        return of_api.failure
    return AgentCrashed(f"OpenCode failed: {_message(error)}" + (f"; its log says: {logged}" if logged else ""))


def exit_failure(exit: Exit, kind: type[TurnFailed] = AgentCrashed) -> TurnFailed:
    """OpenCode colours its complaints even for a pipe."""
    return replace(exit, stderr=_COLOUR.sub(b"", exit.stderr)).failure(TITLE, kind)


def _message(error: JsonObject) -> str:
    said = as_text(as_object(error.get("data")).get("message")) or as_text(error.get("name"))
    return said[:_ERROR_CHARACTERS] or "it gave no reason"


def _ids(part: JsonObject) -> tuple[str, str]:
    return as_text(part.get("callID")), function_id(NAME, as_text(part.get("tool")) or "unknown")
