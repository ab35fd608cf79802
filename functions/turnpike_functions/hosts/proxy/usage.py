"""Reading a model call's tokens from its answer, in the ledger's way of counting. Nothing here does I/O.

An answer that is cut short, or that gives no figures, is estimated from the text that went each way. A client could
otherwise have a whole answer for nothing, by leaving just before its last event.
"""

import re
from typing import Any

import orjson

from turnpike_core.contract.turns import Usage
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import MiB

_MAX_EVENT_BYTES = 8 * MiB
_BYTES_PER_TOKEN = 4
_ATTACHMENT_TOKENS = 1500
_ATTACHMENT = re.compile(rb'[",][A-Za-z0-9+/=_-]{6000,}+"')
_MODEL = re.compile(rb'"model"\s{0,9}:\s{0,9}"([^"\\]{1,200})"')
_WRITTEN = {"text", "thinking", "partial_json", "content", "reasoning", "reasoning_content", "arguments", "refusal"}


class Tally:
    def __init__(self, request: bytes) -> None:
        self._request, self._model = request, ""
        self._tokens: Usage = {}
        self._pending = bytearray()
        self._is_stream: bool | None = None
        self._written = 0
        self._is_final = False

    def feed(self, piece: bytes) -> None:
        if self._is_stream is None and (start := piece.lstrip()):
            self._is_stream = not start.startswith(b"{")
        self._pending += piece
        if self._is_stream and b"\n" in piece:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                if line.startswith(b"data:"):
                    self._read(line[5:])
        if len(self._pending) > _MAX_EVENT_BYTES:
            self._written += len(self._pending)
            self._pending.clear()

    def total(self) -> tuple[str, Usage]:
        """The model, and its tokens."""
        self._read(self._pending.removeprefix(b"data:"))
        tokens = self._tokens
        if not self._is_final:
            written = self._written + (0 if self._is_stream else len(self._pending))
            tokens = tokens or {"input_tokens": _estimate(self._request)}
            tokens["output_tokens"] = max(tokens.get("output_tokens", 0), written // _BYTES_PER_TOKEN)
        if not self._model and (asked := _MODEL.search(self._request)):
            self._model = asked[1].decode(errors="replace")
        return self._model, {kind: count for kind, count in tokens.items() if count}

    def _read(self, data: bytearray) -> None:
        try:
            event = _object(orjson.loads(data))
        except orjson.JSONDecodeError:
            return
        kind = event.get("type")
        whole = _object(event.get("message") or event.get("response")) or event
        if not self._model and isinstance(model := whole.get("model"), str):
            self._model = model
        if counted := _counted(_object(whole.get("usage"))):
            self._tokens |= counted  # Each figure is a running total.
            self._is_final = kind != "message_start"
        elif written := _length(event.get("delta")) + _length(event.get("choices")):
            self._written += written
            self._is_final = False
        elif (kind == "error" or whole.get("error")) and not self._written:
            self._is_final = True  # The API refused the call after it had begun its answer.


def _counted(usage: JsonObject) -> Usage:
    if not usage:
        return {}
    read = _object(usage.get("input_tokens_details") or usage.get("prompt_tokens_details"))
    written = _object(usage.get("output_tokens_details") or usage.get("completion_tokens_details"))
    found = {
        "input_tokens": usage.get("input_tokens", usage.get("prompt_tokens")),
        "output_tokens": usage.get("output_tokens", usage.get("completion_tokens")),
        "cache_read_tokens": usage.get("cache_read_input_tokens", read.get("cached_tokens")),
        "cache_write_tokens": usage.get("cache_creation_input_tokens"),
        "reasoning_tokens": written.get("reasoning_tokens"),
    }
    tokens = {kind: count for kind, count in found.items() if type(count) is int and count > 0}
    if "cache_read_input_tokens" not in usage and "input_tokens" in tokens:  # OpenAI's input includes the cached.
        tokens["input_tokens"] = max(0, tokens["input_tokens"] - tokens.get("cache_read_tokens", 0))
    if isinstance(steps := usage.get("iterations"), list):  # Anthropic leaves a compaction out of the totals.
        counts = [_counted(_object(step) | {"iterations": None}) for step in steps]
        tokens |= {kind: most for kind in found if (most := sum(c.get(kind, 0) for c in counts)) > tokens.get(kind, 0)}
    return tokens


def _length(value: object, depth: int = 6) -> int:
    """How much the model has written in a delta, in any dialect."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name in _WRITTEN or not isinstance(item, str)]
    return sum(_length(item, depth - 1) for item in value) if depth and isinstance(value, list) else 0


def _estimate(request: bytes) -> int:
    """An image costs far less than its base64 would as text."""
    text, attachments = _ATTACHMENT.subn(b"", request[:_MAX_EVENT_BYTES])
    return len(text) // _BYTES_PER_TOKEN + attachments * _ATTACHMENT_TOKENS


def _object(value: Any) -> JsonObject:
    return value if isinstance(value, dict) else {}
