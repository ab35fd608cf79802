"""One rollout, the file in which Codex keeps a thread: reading it, adding a note for the model, and editing it."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import starmap, zip_longest
from pathlib import Path
from typing import NamedTuple

from turnpike_core.contract.turns import Usage
from turnpike_core.runtime.files import open_regular
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, as_text, parse_object
from turnpike_functions.agents import jsonl
from turnpike_functions.agents.codex.translate import usage_of
from turnpike_functions.turn import notices

TURN_END_MARK = b'"type":"task_complete"'
INSTRUCTIONS = "generic.developer_instructions"

_TURN_EVENTS = ("task_started", "task_complete", "turn_aborted")
_SCRIPT_RUNS_ON = b"Script running with cell ID"
_REPLACED = "These instructions replace the developer instructions that this conversation began with:\n\n"
_WITHDRAWN = "The developer instructions that this conversation had until now no longer apply."
_ABANDONED = (
    "<turn_aborted>\nThe previous turn was ended before it finished, and its commands may have run in part. "
    "Do not carry on with it unless you are asked to.\n</turn_aborted>"
)


class Entry(NamedTuple):
    """One line of a rollout."""

    offset: int
    fields: JsonObject

    @property
    def kind(self) -> str:
        return as_text(self.fields.get("type"))

    @property
    def payload(self) -> JsonObject:
        return as_object(self.fields.get("payload"))

    @property
    def what(self) -> str:
        """The name of the event, or of the item of the history."""
        return as_text(self.payload.get("type"))


def prompt_mark(prompt: str) -> bytes:
    """The start of the prompt as a rollout spells it, which holds for every version of the format."""
    return b'"text":' + jsonio.dumps(prompt.removeprefix("\ufeff")[:300])[:256]


def total_usage(path: Path) -> Usage | None:
    """The tokens that the thread has used in all."""
    for entry in newest_first(path, b'"token_count"'):
        if usage := usage_of(as_object(entry.payload.get("info")).get("total_token_usage")):
            return usage
    return None


def uncounted_usage(path: Path, start: int) -> Usage | None:
    """The tokens of a step that was cut short after its response. The thread's total never gets them."""
    for entry in newest_first(path, b'"token_'):
        if entry.offset < start or entry.what == "token_count":
            break
        if entry.kind == "token_usage_record":
            return usage_of(entry.payload.get("usage"))
    return None


def last_model(path: Path) -> str:
    contexts = (entry for entry in newest_first(path, b'"turn_context"') if entry.kind == "turn_context")
    return next((as_text(entry.payload.get("model")) for entry in contexts), "")


def error_kind(path: Path, message: str) -> str:
    """Codex's name for the error that last ended a turn with this message. It prints only the message."""
    errors = map(error_of, newest_first(path, TURN_END_MARK))
    return next((kind for said, kind in errors if said == message), "")


def error_of(entry: Entry) -> tuple[str, str]:
    """The message and the kind of the error with which a turn ended."""
    error = as_object(entry.payload.get("error"))
    kind = error.get("codex_error_info")
    return as_text(error.get("message")), as_text(kind) or next(iter(as_object(kind)), "")


def blocks_of(message: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """Each block of a message, after Codex's word for where it came from."""
    blocks = as_list(message.get("content"))
    kinds = as_list(as_object(message.get("internal_chat_message_metadata_passthrough")).get("content_item_kinds"))
    return ((as_text(kind), as_object(block)) for kind, block in zip_longest(kinds[: len(blocks)], blocks))


def is_between_calls(path: Path) -> bool:
    """Whether the current turn has made tool calls, has the result of each, and the model has said nothing since."""
    answered: set[str] = set()
    counted = False  # Codex writes a step's tokens after its results.
    for entry in newest_first(path):
        what, call_id = entry.what, as_text(entry.payload.get("call_id"))
        if what in _TURN_EVENTS:
            return what == "task_started" and bool(answered)
        counted = counted or what == "token_count"
        if entry.kind != "response_item":
            continue
        if what.endswith("_output") and counted:
            answered.add(call_id)
        elif (call_id and call_id not in answered) or (entry.payload.get("role") == "assistant" and not answered):
            return False
    return False


def has_left_a_script(path: Path, start: int) -> bool:
    """Whether a script has gone back to the model unfinished since this offset. Codex does not say when it ends."""
    return any(_SCRIPT_RUNS_ON in line for _, line in jsonl.forwards(path, start))


def prepare_resume(path: Path, instructions: str, *, continuing: bool) -> None:
    """Tell the model what Codex would not: that a killed turn is over, and that its instructions have changed."""
    if not continuing and _was_cut_short(path):
        _append(path, _ABANDONED, "generic.turn_aborted")
    # Codex sends `developer_instructions` on a thread's first turn, and again only after compacting it.
    if instructions != _current_instructions(path):
        _append(path, _REPLACED + instructions if instructions else _WITHDRAWN, INSTRUCTIONS)


def add_notice(path: Path, text: str) -> None:
    """A turn that ended before its prompt may have added it already."""
    if not notices.is_latest(text, (line for _, line in jsonl.backwards(path))):
        _append(path, text, "generic.notice")


def rewrite(path: Path, change: Callable[[Entry], bool]) -> None:
    """Replace the file, with each entry that `change` says it has changed."""

    def edited(offset: int, line: bytes) -> bytes:
        fields = parse_object(line)
        return jsonl.in_place_of(line, fields) if fields and change(Entry(offset, fields)) else line

    jsonl.replace(path, starmap(edited, jsonl.forwards(path)))


def entries(path: Path, start: int = 0) -> Iterator[Entry]:
    for offset, line in jsonl.forwards(path, start):
        if fields := parse_object(line):
            yield Entry(offset, fields)


def newest_first(path: Path, containing: bytes = b"") -> Iterator[Entry]:
    for offset, line in jsonl.backwards(path):
        if containing in line and (fields := parse_object(line)):
            yield Entry(offset, fields)


def _was_cut_short(path: Path) -> bool:
    events = (entry.what for entry in newest_first(path, b'"type":"t') if entry.what in _TURN_EVENTS)
    return next(events, "") == "task_started"


def _current_instructions(path: Path) -> str:
    for entry in newest_first(path, INSTRUCTIONS.encode()):
        for kind, block in blocks_of(entry.payload):
            if kind == INSTRUCTIONS:
                text = as_text(block.get("text"))
                return "" if text == _WITHDRAWN else text.removeprefix(_REPLACED)
    return ""


def _append(path: Path, text: str, kind: str) -> None:
    entry: JsonObject = {"timestamp": datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")}
    last = next((entry.fields for entry in newest_first(path)), {})
    if isinstance(last.get("ordinal"), int):
        entry["ordinal"] = last["ordinal"] + 1
    entry["type"] = "response_item"
    entry["payload"] = {
        "type": "message",
        "role": "developer",
        "content": [{"type": "input_text", "text": text}],
        "internal_chat_message_metadata_passthrough": {"content_item_kinds": [kind]},
    }
    _, torn = next(jsonl.backwards(path))
    with open_regular(path, "ab") as file:
        file.write((b"\n" if torn else b"") + jsonio.dumps(entry) + b"\n")
