"""What the model is told when a turn that was put off goes on. Codex records such a turn as aborted by the user."""

from collections.abc import Iterable, Iterator

from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_functions.agents.codex.rollout import Entry

_PAUSED = (
    "Nobody aborted the turn: it was paused at a call that needed a person's answer. Any subagent, script or "
    "background command was ended with the pause, and what it had done by then stays done. If the call was a "
    "subagent's or a script's, take up its work from that call on."
)
_FINISHED = "These calls ended before the pause, even if their results say that they were aborted:"
_CALLS = ("CommandExecution", "FileChange", "McpToolCall")
_FIELDS = ("command", "server", "tool", "status", "exit_code", "aggregated_output", "stdout", "result", "error")
_MAX_CALLS, _CALL_CHARACTERS = 20, 4000


def note(newest_first: Iterable[Entry]) -> str:
    ended = [_summary(item) for item in _unreported(newest_first)][:_MAX_CALLS]
    return "\n".join([_PAUSED, _FINISHED, *reversed(ended)]) if ended else _PAUSED


def _unreported(newest_first: Iterable[Entry]) -> Iterator[JsonObject]:
    """The last step's calls that ended and have no result.

    Codex writes a step's results in order, so they wait behind the call that is put off, and an interrupt gives it only
    a tenth of a second to write them. A script's calls have no results of their own.
    """
    reported: set[str] = set()
    has_seen_a_call = False
    for entry in newest_first:
        is_output = entry.kind == "response_item" and entry.what.endswith("_output")
        if entry.what == "task_started" or (is_output and has_seen_a_call):
            return
        has_seen_a_call = has_seen_a_call or (entry.kind == "response_item" and entry.what.endswith("_call"))
        if is_output and "aborted by user" not in as_text(entry.payload.get("output")):
            reported.add(as_text(entry.payload.get("call_id")))
        item = as_object(entry.payload.get("item"))
        if entry.what == "item_completed" and item.get("type") in _CALLS and as_text(item.get("id")) not in reported:
            yield item


def _summary(item: JsonObject) -> str:
    return jsonio.dumps({key: item[key] for key in _FIELDS if key in item}).decode()[:_CALL_CHARACTERS]
