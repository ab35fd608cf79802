"""Taking what the model's API refused out of a rollout, since Codex would send it again with every later request."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.errors import ContextTooLong, RequestRefused
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, as_text, parse_object
from turnpike_functions.agents.codex import failures, rollout
from turnpike_functions.agents.codex.rollout import Entry

_LEFT_OUT = "[Left out, because the model's API refused the request that held it.]"
_DEALT_WITH = "turnpike_left_out_input"
# The API names `url` as the parameter of an image that it cannot read.
_BLAMES_A_SETTING = re.compile(r'"param":\s*"(?!input|messages|url|image)\w')
_BLAMES_AN_IMAGE = re.compile(r"image(?!_gen)", re.IGNORECASE)
_BLAMES_A_CALL = re.compile(r"input\[\d+\]\.(name|arguments)")
_ARGUMENT_CHARACTERS = 256 << 10

Edit = Callable[[JsonObject], bool]
"""Changes one item of the model's history, and says whether there was anything to change."""


@dataclass(frozen=True)
class _Refusal:
    message: str
    offset: int
    """The offset at which the rollout records the refusal."""
    unanswered_from: int
    """Where the input begins that the API has never accepted."""


def leave_out_refused_input(path: Path) -> bool:
    """If the API has refused a request since its last answer, remove the least input that explains why."""
    if (refusal := _pending_refusal(path)) is None:
        return False
    for edit, start in _remedies(refusal):
        # This edits copies, to learn whether the remedy applies.
        if any(entry.offset < refusal.offset and _edited(entry, edit) for entry in rollout.entries(path, start)):
            _apply(path, edit, start, refusal)
            return True
    return False


def _pending_refusal(path: Path) -> _Refusal | None:
    found: Entry | None = None
    start = 0
    for entry in rollout.newest_first(path):
        if _is_answer(entry):
            break
        start = entry.offset
        if found is None and entry.payload.get(_DEALT_WITH):
            return None
        if found is None and _is_refusal(entry):
            found = entry
    return _Refusal(rollout.error_of(found)[0], found.offset, start) if found else None


def _is_answer(entry: Entry) -> bool:
    if entry.kind == "response_item":
        return entry.what.endswith("_call") or entry.payload.get("role") == "assistant"
    # A compaction repeats earlier prompts, which the API accepted in the request for its summary.
    is_answered = entry.kind in ("token_usage_record", "compacted")
    return is_answered or (entry.what == "task_complete" and not entry.payload.get("error"))


def _is_refusal(entry: Entry) -> bool:
    codes = (RequestRefused.code, ContextTooLong.code)
    return entry.what == "task_complete" and failures.api_error_code(*rollout.error_of(entry)) in codes


def _remedies(refusal: _Refusal) -> list[tuple[Edit, int]]:
    """Edits with the offset from which each applies, the likeliest first."""
    if _BLAMES_A_SETTING.search(refusal.message):
        return []
    remedies: list[tuple[Edit, int]] = []
    if _BLAMES_AN_IMAGE.search(refusal.message):  # Another model may refuse an image that an earlier one accepted.
        remedies += [(_drop_images, refusal.unanswered_from), (_drop_images, 0)]
    if "encrypted" in refusal.message.lower():  # Only the account that was given reasoning can send it back.
        remedies.append((_drop_reasoning, 0))
    if _BLAMES_A_CALL.search(refusal.message):
        remedies.append((_tidy_call, 0))
    return [*remedies, (_drop_input, refusal.unanswered_from)]


def _apply(path: Path, edit: Edit, start: int, refusal: _Refusal) -> None:
    def change(entry: Entry) -> bool:
        if entry.offset == refusal.offset:
            # Without the mark, the next turn would look for more to remove.
            entry.payload[_DEALT_WITH] = True
            return True
        return start <= entry.offset < refusal.offset and _edited(entry, edit)

    rollout.rewrite(path, change)


def _edited(entry: Entry, edit: Edit) -> bool:
    items = [entry.payload] if entry.kind == "response_item" else as_list(entry.payload.get("replacement_history"))
    return sum(edit(as_object(item)) for item in items) > 0


def _drop_images(item: JsonObject) -> bool:
    blocks = map(as_object, as_list(item.get("content") or item.get("output")))
    return _blank([block for block in blocks if block.get("type") == "input_image"])


def _drop_reasoning(item: JsonObject) -> bool:
    """The API refuses an id whose reasoning is missing, so the ids go too. Codex never sends an item of type other."""
    if item.get("type") == "reasoning":
        item.clear()
        item["type"] = "other"
        return True
    is_the_models = as_text(item.get("type")).endswith("_call") or item.get("role") == "assistant"
    return is_the_models and item.pop("id", None) is not None


def _tidy_call(item: JsonObject) -> bool:
    """A model can make a call whose name or arguments its own API will not take back."""
    if item.get("type") != "function_call":
        return False
    before, arguments = dict(item), as_text(item.get("arguments"))
    item["name"] = re.sub(r"[^A-Za-z0-9_-]", "_", as_text(item.get("name"))[:64]) or "_"
    if len(arguments) > _ARGUMENT_CHARACTERS or parse_object(arguments.encode(errors="replace")) is None:
        item["arguments"] = "{}"
    return item != before


def _drop_input(item: JsonObject) -> bool:
    """Prompts, instructions and tools' results. What Codex says of its environment stays, as it is said only once."""
    if item.get("type") in ("function_call_output", "custom_tool_call_output"):
        before, item["output"] = item.get("output"), f"The call was made. Its result: {_LEFT_OUT}"
        return bool(before != item["output"])
    if item.get("type") == "tool_search_output":
        found, item["tools"] = item.get("tools"), []
        return bool(found)
    is_users = item.get("role") == "user"
    return _blank(
        [
            block
            for kind, block in rollout.blocks_of(item)
            if kind.startswith("user.") or kind == rollout.INSTRUCTIONS or (is_users and not kind)
        ]
    )


def _blank(blocks: list[JsonObject]) -> bool:
    blocks = [block for block in blocks if block.get("text") != _LEFT_OUT]
    for block in blocks:
        block.clear()
        block.update(type="input_text", text=_LEFT_OUT)
    return bool(blocks)
