"""A conversation's main transcript: reading it, and mending what would spoil the session's next turn.

It is JSON lines. Those with a `uuid` are messages, each naming its parent, and the rest is bookkeeping.
"""

from collections.abc import Callable, Iterator
from itertools import starmap, takewhile
from pathlib import Path

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text, parse_object
from turnpike_functions.agents import jsonl
from turnpike_functions.agents.claude.api_errors import ApiError
from turnpike_functions.turn import notices

_WITHDRAWN = "[Removed: the model's API refused the request that held this, and would refuse it again.]"
_MEDIA = ("image", "document")
_PLACE = ("uuid", "parentUuid", "isSidechain", "timestamp", "sessionId", "cwd", "version", "slug")

Edit = Callable[[JsonObject], JsonObject]


def withdraw_refused_input(path: Path) -> bool:
    """Remove the input that made the API refuse the last request, if any. Returns whether some was removed.

    The CLI does this for the few refusals that it knows. After any other, it would send the same input with every turn.
    """
    exchange = ((at, entry) for at, entry in backwards(path) if "uuid" in entry and entry.get("type") != "system")
    error = ApiError.in_transcript(next(exchange, (0, {}))[1])
    if not (error and error.blames_input):
        return False
    # All that came before the model's last answer was accepted once.
    unaccepted = dict(takewhile(lambda found: not is_answer(found[1]), exchange))
    # An earlier image can be refused later, by another model or as one too many.
    blames_earlier_media = error.names_media and all(_without_media(e) == e for e in unaccepted.values())
    if blames_earlier_media and rewrite(path, 0, _without_media):
        return True
    return bool(unaccepted) and rewrite(path, min(unaccepted), _withdrawn)


def images_in(path: Path, mark: bytes) -> int | None:
    """The number of images in the message with this mark, or None if it has not been written."""
    entry = next((parse_object(line) for _, line in jsonl.backwards(path) if mark in line), None)
    blocks = as_objects(as_object(entry.get("message")).get("content")) if entry else None
    return None if blocks is None else sum(block.get("type") == "image" for block in blocks)


def is_planning(path: Path) -> bool | None:
    """Whether the conversation was last in plan mode, or None if it does not say."""
    for _, entry in backwards(path):
        match entry:
            case {"type": "user", "permissionMode": str(mode)}:
                return mode == "plan"
            case {"type": "user", "toolUseResult": {"plan": _, "isAgent": False}}:
                return False
            case {"type": "user", "toolUseResult": {"message": str(said)}} if said.startswith("Entered plan mode"):
                return True
    return None


def unite(copies: list[Path]) -> Path:
    """Merge several copies of a conversation's transcript into one, and return that file.

    Older releases stored a transcript that the CLI had moved under both of its names. The CLI then resumed the stale
    one, so each may have turns that the other lacks.
    """
    kept, *others = sorted(copies, key=lambda path: (_last_written(path), path.stat().st_size), reverse=True)
    for other in others:
        _take_missing_messages(kept, other)
        other.unlink()
    return kept


def is_answer(entry: JsonObject) -> bool:
    return entry.get("type") == "assistant" and as_object(entry.get("message")).get("model") != "<synthetic>"


def is_prompt(entry: JsonObject) -> bool:
    blocks = as_objects(as_object(entry.get("message")).get("content"))
    is_result = any(block.get("type") == "tool_result" for block in blocks)
    return entry.get("type") == "user" and not (is_result or entry.get("isMeta"))


def _withdrawn(entry: JsonObject) -> JsonObject:
    if entry.get("type") == "attachment":  # The CLI attaches again whatever the model still needs to be told.
        return silenced(entry)
    if entry.get("type") != "user" or entry.get("isCompactSummary"):
        return entry
    blocks = as_objects(as_object(entry.get("message")).get("content"))
    results = [block | {"content": _WITHDRAWN} for block in blocks if block.get("type") == "tool_result"]
    notice = notices.leading(as_text(blocks[0].get("text"))) if blocks else ""
    return with_content(entry, results or [{"type": "text", "text": notice + _WITHDRAWN}])


def _without_media(entry: JsonObject) -> JsonObject:
    def cleaned(block: JsonObject) -> JsonObject:
        if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
            return block | {"content": [cleaned(inner) for inner in as_objects(block["content"])]}
        return {"type": "text", "text": _WITHDRAWN} if block.get("type") in _MEDIA else block

    if as_object(as_object(entry.get("attachment")).get("content")).get("type") in ("image", "pdf"):
        return silenced(entry)
    steer = as_object(entry.get("attachment"))
    if (said := [cleaned(block) for block in as_objects(steer.get("prompt"))]) != as_objects(steer.get("prompt")):
        # The CLI renders a steering message anew if the entry has no copy of how the model saw it.
        return {key: entry[key] for key in entry if key != "rendered"} | {"attachment": steer | {"prompt": said}}
    blocks = as_objects(as_object(entry.get("message")).get("content"))
    without = [cleaned(block) for block in blocks]
    return entry if without == blocks else with_content(entry, without)


def with_content(entry: JsonObject, content: list[JsonObject]) -> JsonObject:
    # `toolUseResult` is a second copy of a tool's result.
    kept = {key: value for key, value in entry.items() if key != "toolUseResult"}
    return kept | {"message": as_object(entry.get("message")) | {"content": content}}


def silenced(entry: JsonObject) -> JsonObject:
    """A message that keeps the entry's place among its parent and children, and that the model is not sent."""
    note = {"type": "system", "subtype": "informational", "level": "info", "content": "Removed by Turnpike."}
    return place_of(entry) | note


def place_of(entry: JsonObject) -> JsonObject:
    return {key: entry[key] for key in _PLACE if key in entry}


def _take_missing_messages(kept: Path, other: Path) -> None:
    ours, theirs = _message_ids(kept), _message_ids(other)
    if not (missing := theirs.keys() - ours.keys()):
        return
    last = next(uuid for uuid in reversed(theirs) if uuid in missing)

    def lines() -> Iterator[bytes]:
        joined = False
        for line, entry in _forwards(kept):
            if joined or (uuid := as_text(entry.get("uuid"))) not in ours or uuid in theirs:
                yield line
            elif is_prompt(entry):
                yield from missing_lines()
                yield jsonl.in_place_of(line, entry | {"parentUuid": last})
                joined = True
            else:  # The CLI made this entry up to close a turn that it found cut off, and the real end replaces it.
                yield jsonl.in_place_of(line, silenced(entry))
        if not joined:
            yield from missing_lines()

    def missing_lines() -> Iterator[bytes]:
        return (line for line, entry in _forwards(other) if as_text(entry.get("uuid")) in missing)

    jsonl.replace(kept, lines())


def _message_ids(path: Path) -> dict[str, None]:
    return dict.fromkeys(uuid for _, entry in _forwards(path) if (uuid := as_text(entry.get("uuid"))))


def _last_written(path: Path) -> str:
    return next((as_text(entry.get("timestamp")) for _, entry in backwards(path) if "uuid" in entry), "")


def rewrite(path: Path, start: int, edit: Edit) -> bool:
    """Edit each entry from the offset `start` on. Returns whether any changed."""

    def edited(offset: int, line: bytes) -> bytes:
        entry = parse_object(line) if offset >= start else None
        return jsonl.in_place_of(line, new) if entry and (new := edit(entry)) != entry else line

    if all(edited(offset, line) == line for offset, line in jsonl.forwards(path, start)):
        return False
    jsonl.replace(path, starmap(edited, jsonl.forwards(path)))
    return True


def _forwards(path: Path) -> Iterator[tuple[bytes, JsonObject]]:
    """Each whole line, with its entry."""
    return ((line, parse_object(line) or {}) for _, line in jsonl.forwards(path) if line.endswith(b"\n"))


def backwards(path: Path) -> Iterator[tuple[int, JsonObject]]:
    """Each entry after its offset, the last first."""
    return ((offset, parse_object(line) or {}) for offset, line in jsonl.backwards(path))
