"""One rollout, the file in which Codex keeps a thread: reading its end, and adding a note for the model."""

import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from turnpike_core import jsonio
from turnpike_core.jsonio import JsonObject
from turnpike_functions.agents.codex.translate import Usage, as_object, as_text, usage_of

TURN_END_MARK = b'"type":"task_complete"'

_BLOCK = 1 << 16
_INSTRUCTIONS = "generic.developer_instructions"
_REPLACED = "These instructions replace the developer instructions that this conversation began with:\n\n"
_WITHDRAWN = "The developer instructions that this conversation had until now no longer apply."
_ABANDONED = (
    "<turn_aborted>\nThe previous turn was ended before it finished, and its commands may have run in part. "
    "Do not carry on with it unless you are asked to.\n</turn_aborted>"
)


def prompt_mark(prompt: str) -> bytes:
    """The start of the prompt as a rollout spells it, which holds for every version of the format."""
    return b'"text":' + jsonio.dumps(prompt.removeprefix("\ufeff")[:300])[:256]


def total_usage(path: Path) -> Usage | None:
    """The tokens that the thread has used in all."""
    for _, payload in _newest_first(path, b'"token_count"'):
        if usage := usage_of(as_object(payload.get("info")).get("total_token_usage")):
            return usage
    return None


def last_model(path: Path) -> str:
    entries = _newest_first(path, b'"turn_context"')
    return next((as_text(payload.get("model")) for kind, payload in entries if kind == "turn_context"), "")


def is_between_calls(path: Path) -> bool:
    """Whether the current turn has made tool calls, has the result of each, and the model has said nothing since."""
    answered: set[str] = set()
    counted = False  # a step's tokens are written after its results
    for kind, payload in _newest_first(path):
        what, call_id = as_text(payload.get("type")), as_text(payload.get("call_id"))
        if what in ("task_started", "task_complete", "turn_aborted"):
            return what == "task_started" and bool(answered)
        counted = counted or what == "token_count"
        if kind != "response_item":
            continue
        if what.endswith("_output") and counted:
            answered.add(call_id)
        elif (call_id and call_id not in answered) or (payload.get("role") == "assistant" and not answered):
            return False
    return False


def prepare_resume(path: Path, instructions: str, *, continuing: bool) -> None:
    """Tell the model what Codex would not: that a killed turn is over, and that its instructions have changed."""
    if not continuing and _was_cut_short(path):
        _append(path, _ABANDONED, "generic.turn_aborted")
    # Codex sends `developer_instructions` on a thread's first turn, and again only after compacting it.
    if instructions != _current_instructions(path):
        _append(path, _REPLACED + instructions if instructions else _WITHDRAWN, _INSTRUCTIONS)


def _was_cut_short(path: Path) -> bool:
    for _, payload in _newest_first(path, b'"type":"t'):
        if payload.get("type") in ("task_started", "task_complete", "turn_aborted"):
            return bool(payload["type"] == "task_started")
    return False


def _current_instructions(path: Path) -> str:
    for _, payload in _newest_first(path, _INSTRUCTIONS.encode()):
        kinds = as_object(payload.get("internal_chat_message_metadata_passthrough")).get("content_item_kinds")
        blocks = payload.get("content")
        if isinstance(kinds, list) and isinstance(blocks, list) and _INSTRUCTIONS in kinds[: len(blocks)]:
            text = as_text(as_object(blocks[kinds.index(_INSTRUCTIONS)]).get("text"))
            return "" if text == _WITHDRAWN else text.removeprefix(_REPLACED)
    return ""


def _append(path: Path, text: str, kind: str) -> None:
    entry: JsonObject = {"timestamp": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")}
    last = next(filter(None, map(parse_line, _lines_backwards(path))), {})
    if isinstance(last.get("ordinal"), int):
        entry["ordinal"] = last["ordinal"] + 1
    entry["type"] = "response_item"
    entry["payload"] = {
        "type": "message",
        "role": "developer",
        "content": [{"type": "input_text", "text": text}],
        "internal_chat_message_metadata_passthrough": {"content_item_kinds": [kind]},
    }
    torn = next(_lines_backwards(path))
    with path.open("ab") as file:
        file.write((b"\n" if torn else b"") + jsonio.dumps(entry) + b"\n")


def parse_line(line: bytes) -> JsonObject | None:
    try:
        value = jsonio.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _newest_first(path: Path, containing: bytes = b"") -> Iterator[tuple[str, JsonObject]]:
    for line in _lines_backwards(path):
        if containing in line and (entry := parse_line(line)):
            yield as_text(entry.get("type")), as_object(entry.get("payload"))


def _lines_backwards(path: Path) -> Iterator[bytes]:
    """The first is what follows the last newline, so it is empty unless the file is torn."""
    with path.open("rb") as file:
        position = file.seek(0, os.SEEK_END)
        pieces: list[bytes] = []
        while position:
            size = min(position, _BLOCK)
            position = file.seek(position - size)
            first, *rest = file.read(size).split(b"\n")
            for piece in reversed(rest):
                yield piece + b"".join(reversed(pieces))
                pieces = []
            pieces.append(first)
        yield b"".join(reversed(pieces))
