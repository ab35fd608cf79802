"""Having the CLI run the very call that a person has allowed, with no request to the model.

A CLI that finds a deferred call in a transcript runs it unprompted, whoever resumes the conversation and whether or
not a hook is there to object. So a call that is put off is stored as a failed one. It becomes a deferred call only
once it is allowed, and only for as long as the CLI takes to read the file.
"""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from turnpike_core.contract.inputs import NOT_RUN_YET
from turnpike_core.runtime.files import open_regular
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects
from turnpike_functions.agents import jsonl
from turnpike_functions.agents.claude import history

_PASSED_OVER = "This call has not run, since another had to wait for a person. Make it again if it is still needed."


@dataclass(frozen=True)
class Deferral:
    """The entry that defers a call, at the end of a transcript. These methods block."""

    tool_use: JsonObject
    entry_id: str
    transcript: Path
    offset: int
    line: bytes

    @classmethod
    def arm(cls, transcript: Path, call_id: str, permission_mode: str) -> Self | None:
        """Defer the call, unless it is a subagent's or has run, or the conversation has gone on since."""
        step = _last_step(transcript)
        entries = list(step.values())
        calls = [block for entry in entries for block in _blocks(entry, "tool_use") if block.get("id") == call_id]
        results = [block for entry in entries for block in _blocks(entry, "tool_result")]
        if not calls or any(result.get("tool_use_id") == call_id and not _was_put_off(result) for result in results):
            return None
        history.rewrite(transcript, min(step), lambda entry: _reopened(entry, call_id))
        entry = _deferring(calls[0], entries[0], permission_mode)
        with open_regular(transcript, "ab") as file:
            offset = file.tell()
            file.write(line := jsonio.dumps(entry) + b"\n")
        return cls(calls[0], entry["uuid"], transcript, offset, line)

    def disarm(self) -> None:
        """The line is overwritten where it is, since the CLI is appending to the file. This may be repeated."""
        with open_regular(self.transcript, "r+b") as file:
            file.seek(self.offset)
            if file.read(len(self.line)) == self.line:
                file.seek(self.offset)
                file.write(jsonl.in_place_of(self.line, history.silenced(jsonio.loads(self.line))))


def _last_step(transcript: Path) -> dict[int, JsonObject]:
    """The model's last response and what followed it, by offset, the last first. Empty if a prompt followed it."""
    step: dict[int, JsonObject] = {}
    response_ids: set[str] = set()
    for offset, entry in history.backwards(transcript):
        if history.is_answer(entry):
            response_ids.add(str(as_object(entry.get("message")).get("id")))
        if history.is_prompt(entry) or len(response_ids) > 1:
            break
        if "uuid" in entry:
            step[offset] = entry
    return step if response_ids else {}


def _reopened(entry: JsonObject, call_id: str) -> JsonObject:
    """The entry as if the turn had never left off at this call."""
    if as_object(entry.get("attachment")).get("type") == "hook_stopped_continuation":
        return history.silenced(entry)
    match _blocks(entry, "tool_result"):
        case [result] if result.get("tool_use_id") == call_id:
            return history.silenced(entry)
        case [result] if _was_put_off(result):
            return history.with_content(entry, [result | {"content": _PASSED_OVER}])
    return entry


def _deferring(tool_use: JsonObject, last: JsonObject, permission_mode: str) -> JsonObject:
    deferred = {
        "type": "hook_deferred_tool",
        "toolUseID": tool_use["id"],
        "toolName": tool_use.get("name"),
        "toolInput": tool_use.get("input"),
        "hookName": "settings",
        "hookEvent": "PreToolUse",
        "permissionMode": permission_mode,
    }
    place = history.place_of(last) | {"uuid": str(uuid.uuid4()), "parentUuid": last["uuid"]}
    return place | {"type": "attachment", "attachment": deferred}


def _was_put_off(result: JsonObject) -> bool:
    return result.get("is_error") is True and NOT_RUN_YET in str(result.get("content"))


def _blocks(entry: JsonObject, kind: str) -> list[JsonObject]:
    return [block for block in as_objects(as_object(entry.get("message")).get("content")) if block.get("type") == kind]
