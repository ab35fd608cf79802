"""Making a session file fit to resume, while no pi has it open. All of this blocks."""

import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

from turnpike_core.errors import TranscriptLost
from turnpike_core.runtime.files import open_regular
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text, parse_object
from turnpike_functions.agents import jsonl
from turnpike_functions.agents.borrowed import Borrowed, Renaming
from turnpike_functions.agents.pi.api_errors import ApiError
from turnpike_functions.transcripts.files import REMEDY
from turnpike_functions.turn import notices

_WITHDRAWN = {"content": "[The model's API refused this input, so it was taken out of the conversation.]"}


def resumable(file: Path | None, native_id: str, cwd: Path) -> Path:
    """The file, bound to this directory. pi works wherever the file's first line says, not where it is started.

    Raises `TranscriptLost` where pi would begin an empty conversation without a word.
    """
    lines = (line for _, line in jsonl.forwards(file)) if file else iter(())
    header = parse_object(first := next(lines, b"")) or {}
    if not file or header.get("type") != "session" or header.get("id") != native_id:
        raise TranscriptLost(f"the stored transcript is not pi's session {native_id}; {REMEDY}")
    if header.get("cwd") != str(cwd):
        jsonl.replace(file, chain([jsonl.in_place_of(first, header | {"cwd": str(cwd)})], lines))
    return file


def renaming(borrowed: Borrowed) -> Renaming:
    """A fork's first line is bound to its directory now, since `resumable` would have the whole file stored again."""
    first = next(borrowed.lines(borrowed.names[0]), b"")
    if (header := parse_object(first) or {}).get("id") != borrowed.native_id:
        raise borrowed.unusable("the stored transcript is not that session of pi's")
    own = jsonio.dumps(header | {"cwd": str(borrowed.cwd)}) + b"\n"
    native_id = str(uuid.uuid4())
    return Renaming(native_id, [(first.decode(), own.decode()), (borrowed.native_id, native_id)])


def add_notice(file: Path, text: str) -> None:
    """Add a message that the model reads before the next prompt, unless a turn that never got that far has added it."""
    if notices.is_latest(text, (line for _, line in jsonl.backwards(file))):
        return
    leaf = next(_branch_backwards(file))
    parent = None if leaf.get("type") == "session" else leaf.get("id")
    entry = {"type": "custom_message", "id": uuid.uuid4().hex, "parentId": parent, "timestamp": _now()}
    with open_regular(file, "ab") as log:
        log.write(jsonio.dumps(entry | {"customType": "turnpike", "content": text, "display": False}) + b"\n")


def withdraw_refused_input(file: Path) -> bool:
    """If the API's last answer was to refuse the input, hide that from later requests, which it would refuse too.

    The file keeps the input, since pi has an entry for changing what the model sees. Returns whether any was hidden.
    """
    leaf, unanswered, error = _unanswered(file)
    if not (error and error.blames_input):
        return False
    with_images = [entry for entry in unanswered if _has_image(entry)] if error.names_media else []
    with open_regular(file, "ab") as log:
        for entry in with_images or unanswered:
            edit = {"type": "context_edit", "id": uuid.uuid4().hex, "parentId": leaf, "timestamp": _now()}
            log.write(jsonio.dumps(edit | {"targetId": entry.get("id"), "replacement": _WITHDRAWN}) + b"\n")
            leaf = edit["id"]
    return bool(unanswered)


def _unanswered(file: Path) -> tuple[object, list[JsonObject], ApiError | None]:
    """The last entry's id, the prompts and tool results that the model has not answered, and the latest error."""
    leaf, edited, unanswered, error = None, [], [], None
    for entry in _branch_backwards(file):
        leaf, message = leaf or entry.get("id"), as_object(entry.get("message"))
        if entry.get("replacement") == _WITHDRAWN and not error:
            break  # The API has not been asked since an earlier withdrawal.
        if entry.get("type") == "context_edit":
            edited.append(entry.get("targetId"))
        elif message.get("role") in ("user", "toolResult") and error and entry.get("id") not in edited:
            unanswered.append(entry)
        elif message.get("stopReason") == "error":
            error = error or ApiError.of(message)
        elif message.get("role") == "assistant" and message.get("stopReason") != "aborted":
            break
    return leaf, unanswered, error


def _branch_backwards(file: Path) -> Iterator[JsonObject]:
    """The entries form a tree, and the conversation is the path from the last one to the root."""
    wanted = None
    for _, line in jsonl.backwards(file):
        if (entry := parse_object(line)) and wanted in (None, entry.get("id")):
            yield entry
            if not (wanted := as_text(entry.get("parentId"))):
                return


def _has_image(entry: JsonObject) -> bool:
    return any(block.get("type") == "image" for block in as_objects(entry["message"].get("content")))


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
