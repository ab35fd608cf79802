"""What is read from Claude Code's transcript, and changed in it, before a turn goes on."""

import json

import pytest

from turnpike_core.contract.inputs import NOT_RUN_YET
from turnpike_functions.agents.claude import history
from turnpike_functions.agents.claude.deferral import Deferral

PROMPT = {"type": "user", "permissionMode": "default", "message": {"content": [{"type": "text", "text": "hi"}]}}
CALL = {"type": "assistant", "message": {"id": "first", "content": [{"type": "tool_use", "id": "call"}]}}
ANSWER = {"type": "assistant", "message": {"id": "second", "content": [{"type": "text", "text": "ok"}]}}
PLANNING = {"type": "user", "toolUseResult": {"message": "Entered plan mode. Explore."}}
APPROVED = {"type": "user", "toolUseResult": {"plan": "P", "isAgent": False}}


def result(content, *, is_error):
    block = {"type": "tool_result", "tool_use_id": "call", "content": content, "is_error": is_error}
    return {"type": "user", "message": {"content": [block]}}


PUT_OFF = result(f"PreToolUse:Bash hook error: {NOT_RUN_YET}", is_error=True)


def transcript(folder, entries):
    path = folder / "t.jsonl"
    path.write_text("".join(json.dumps(entry | {"uuid": str(n)}) + "\n" for n, entry in enumerate(entries)))
    return path


@pytest.mark.parametrize(
    "entries",
    [
        [PROMPT, ANSWER],
        [PROMPT, CALL, result("it ran", is_error=True)],
        [PROMPT, CALL, PUT_OFF, ANSWER],
        [PROMPT, CALL, PUT_OFF, PROMPT],
    ],
)
def test_a_call_that_ran_or_that_the_conversation_has_left_behind_is_not_deferred(tmp_path, entries):
    before = (path := transcript(tmp_path, entries)).read_bytes()
    assert (Deferral.arm(path, "call", "default"), path.read_bytes()) == (None, before)


def test_a_call_can_be_deferred_again_if_a_handler_was_lost_before_it_ran(tmp_path):
    path = transcript(tmp_path, [PROMPT, CALL, PUT_OFF])
    for _ in range(2):
        size, deferral = path.stat().st_size, Deferral.arm(path, "call", "default")
        assert (deferral.offset >= size, path.read_bytes().count(b"hook_deferred_tool")) == (True, 1)
        deferral.disarm()
        deferral.disarm()
        assert [json.loads(line)["type"] for line in path.read_bytes().splitlines()][-2:] == ["system", "system"]


@pytest.mark.parametrize(
    ("entries", "planning"),
    [
        ([ANSWER], None),
        ([PROMPT | {"permissionMode": "plan"}, CALL, PUT_OFF], True),
        ([PROMPT | {"permissionMode": "plan"}, APPROVED, ANSWER], False),
        ([PROMPT, PLANNING, APPROVED, PLANNING], True),
        ([PLANNING, PROMPT], False),
    ],
)
def test_the_last_change_of_mode_says_whether_the_agent_is_planning(tmp_path, entries, planning):
    assert history.is_planning(transcript(tmp_path, entries)) is planning


def test_a_steering_message_keeps_its_words_when_its_image_is_refused_later(tmp_path):
    said = {"type": "queued_command", "prompt": [{"type": "image"}, {"type": "text", "text": "PLUM"}]}
    steer = {"type": "attachment", "attachment": said, "rendered": [{"content": said["prompt"]}]}
    refusal = {"isApiErrorMessage": True, "apiErrorStatus": 400, "message": {"content": [{"text": "no images"}]}}
    assert history.withdraw_refused_input(path := transcript(tmp_path, [PROMPT, steer, ANSWER, PROMPT, refusal]))
    assert (b'"image"' in path.read_bytes(), b"PLUM" in path.read_bytes()) == (False, True)
