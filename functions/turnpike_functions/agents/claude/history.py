"""A conversation's main transcript: reading it, and mending what would spoil the session's next turn.

It is JSON lines. Those with a `uuid` are messages, each naming its parent, and the rest is bookkeeping. A mended file
is never shorter than it was, because the mirror looks for a turn's marks only beyond the size that the turn began with.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

from turnpike_core import jsonio
from turnpike_core.contract.claude.frames import as_object, as_objects, as_text
from turnpike_core.jsonio import JsonObject
from turnpike_functions.agents.claude.api_errors import ApiError

_WITHDRAWN = "[Removed: the model's API refused the request that held this, and would refuse it again.]"
_MEDIA = ("image", "document")
_PLACE = ("uuid", "parentUuid", "isSidechain", "timestamp", "sessionId", "cwd", "version", "slug")
_BLOCK_BYTES = 64 * 1024

Edit = Callable[[JsonObject], JsonObject]


def parse(line: bytes) -> JsonObject:
    try:
        return as_object(jsonio.loads(line))
    except (ValueError, RecursionError):
        return {}


def withdraw_refused_input(path: Path) -> bool:
    """If the API refused the last request for what it held, take that out. Returns whether anything was.

    The CLI does this for the few refusals that it knows. After any other, it would send the same input with every turn.
    """
    with path.open("rb") as file:
        exchange = ((at, entry) for at, entry in _backwards(file) if "uuid" in entry and entry.get("type") != "system")
        error = ApiError.in_transcript(next(exchange, (0, {}))[1])
        if not (error and error.blames_input):
            return False
        # All that came before the model's last answer was accepted once.
        unaccepted = dict(takewhile(lambda found: not _is_answer(found[1]), exchange))
    # An earlier image can be refused later, by another model or as one too many.
    blames_earlier_media = error.names_media and all(_without_media(e) == e for e in unaccepted.values())
    if blames_earlier_media and _rewrite(path, 0, _without_media):
        return True
    return bool(unaccepted) and _rewrite(path, min(unaccepted), _withdrawn)


def unite(copies: list[Path]) -> Path:
    """Leave one transcript with all that several hold, and return it.

    Older releases stored a transcript that the CLI had moved under both of its names. The CLI then resumed the stale
    one, so each may have turns that the other lacks.
    """
    kept, *others = sorted(copies, key=lambda path: (_last_written(path), path.stat().st_size), reverse=True)
    for other in others:
        _take_missing_messages(kept, other)
        other.unlink()
    return kept


def _is_answer(entry: JsonObject) -> bool:
    return entry.get("type") == "assistant" and as_object(entry.get("message")).get("model") != "<synthetic>"


def _is_prompt(entry: JsonObject) -> bool:
    blocks = as_objects(as_object(entry.get("message")).get("content"))
    is_result = any(block.get("type") == "tool_result" for block in blocks)
    return entry.get("type") == "user" and not (is_result or entry.get("isMeta"))


def _withdrawn(entry: JsonObject) -> JsonObject:
    if entry.get("type") == "attachment":  # the CLI attaches again whatever the model still needs to be told
        return _silenced(entry)
    if entry.get("type") != "user" or entry.get("isCompactSummary"):
        return entry
    blocks = as_objects(as_object(entry.get("message")).get("content"))
    results = [block | {"content": _WITHDRAWN} for block in blocks if block.get("type") == "tool_result"]
    return _with_content(entry, results or [{"type": "text", "text": _WITHDRAWN}])


def _without_media(entry: JsonObject) -> JsonObject:
    def cleaned(block: JsonObject) -> JsonObject:
        if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
            return block | {"content": [cleaned(inner) for inner in as_objects(block["content"])]}
        return {"type": "text", "text": _WITHDRAWN} if block.get("type") in _MEDIA else block

    if as_object(as_object(entry.get("attachment")).get("content")).get("type") in ("image", "pdf"):
        return _silenced(entry)
    blocks = as_objects(as_object(entry.get("message")).get("content"))
    without = [cleaned(block) for block in blocks]
    return entry if without == blocks else _with_content(entry, without)


def _with_content(entry: JsonObject, content: list[JsonObject]) -> JsonObject:
    # `toolUseResult` is a second copy of a tool's result.
    kept = {key: value for key, value in entry.items() if key != "toolUseResult"}
    return kept | {"message": as_object(entry.get("message")) | {"content": content}}


def _silenced(entry: JsonObject) -> JsonObject:
    """A message that keeps the entry's place among its parent and children, and that the model is not sent."""
    place = {key: entry[key] for key in _PLACE if key in entry}
    return place | {"type": "system", "subtype": "informational", "level": "info", "content": "Removed by Turnpike."}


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
            elif _is_prompt(entry):
                yield from missing_lines()
                yield _padded(entry | {"parentUuid": last}, line)
                joined = True
            else:  # the CLI made this up to close a turn that it found cut off, and the real end replaces it
                yield _padded(_silenced(entry), line)
        if not joined:
            yield from missing_lines()

    def missing_lines() -> Iterator[bytes]:
        return (line for line, entry in _forwards(other) if as_text(entry.get("uuid")) in missing)

    _replace(kept, 0, lines())


def _message_ids(path: Path) -> dict[str, None]:
    return dict.fromkeys(uuid for _, entry in _forwards(path) if (uuid := as_text(entry.get("uuid"))))


def _last_written(path: Path) -> str:
    with path.open("rb") as file:
        return next((as_text(entry.get("timestamp")) for _, entry in _backwards(file) if "uuid" in entry), "")


def _rewrite(path: Path, start: int, edit: Edit) -> bool:
    """Edit each entry from the offset `start` on. Returns whether any changed."""
    if all(edit(entry) == entry for _, entry in _forwards(path, start)):
        return False
    lines = (line if (new := edit(entry)) == entry else _padded(new, line) for line, entry in _forwards(path, start))
    _replace(path, start, lines)
    return True


def _padded(entry: JsonObject, replaced: bytes) -> bytes:
    return jsonio.dumps(entry).ljust(len(replaced) - 1) + b"\n"


def _replace(path: Path, start: int, lines: Iterable[bytes]) -> None:
    """Put `lines` in place of all from the offset `start` on, in one step, since the mirror may be reading."""
    partial = path.with_name(f".{path.name}.tmp.{os.getpid()}")
    try:
        shutil.copy(path, partial)
        with partial.open("r+b") as file:
            file.truncate(file.seek(start))
            file.writelines(lines)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _forwards(path: Path, start: int = 0) -> Iterator[tuple[bytes, JsonObject]]:
    with path.open("rb") as file:
        file.seek(start)
        yield from ((line, parse(line)) for line in file if line.endswith(b"\n"))


def _backwards(file: BinaryIO) -> Iterator[tuple[int, JsonObject]]:
    """Each entry with its offset, the last first."""
    end = position = file.seek(0, os.SEEK_END)
    while position:
        start = max(0, position - _BLOCK_BYTES)
        block, before = os.pread(file.fileno(), position - start, start), position - start
        while (before := block.rfind(b"\n", 0, before)) >= 0:
            begins = start + before + 1
            yield begins, parse(os.pread(file.fileno(), end - begins, begins))
            end = begins
        position = start
    yield 0, parse(os.pread(file.fileno(), end, 0))
