import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.examples import examples
from tests.harness.replay import recorded
from turnpike_core.agents.codex.contract import CONTRACT
from turnpike_core.contract.spending import Price
from turnpike_core.values import jsonio
from turnpike_functions.agents.codex.failures import api_error_code, exit_error
from turnpike_functions.agents.codex.translate import Translator, tokens_between, usage_of

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["message", "x"]), inner),
    max_leaves=3,
)
KINDS = ["command_execution", "file_change", "mcp_tool_call", "web_search", "agent_message", "reasoning", "todo_list"]
FIELDS = ["status", "text", "command", "exit_code", "changes", "server", "error", "result", "query"]
ITEMS = st.fixed_dictionaries(
    {"type": st.sampled_from(KINDS), "id": st.sampled_from(["a", "b", None, []])}, optional=dict.fromkeys(FIELDS, JSON)
)
TYPES = [
    "thread.started",
    "item.started",
    "item.updated",
    "item.completed",
    "turn.completed",
    "turn.failed",
    "error",
    [],
]
LINES = st.fixed_dictionaries(
    {"type": st.sampled_from(TYPES), "item": ITEMS | JSON},
    optional=dict.fromkeys(["thread_id", "usage", "error", "message"], JSON),
)


def translate(lines):
    turn = Translator("m")
    return turn, [frame for line in lines for frame in turn.frames(line, 7)]


def test_a_recorded_turn_with_a_command():
    turn, (start, end, message) = translate(recorded("codex-tool"))
    names = {"function_call_id": "item_0", "function_id": "codex::shell"}
    command = "/bin/bash -c 'echo hi > note.txt; cat note.txt'"
    result = {"content": [{"type": "text", "text": "hi\n"}], "details": None}
    assert start == {"type": "function_execution_start", **names, "args": {"command": command}}
    assert end == {"type": "function_execution_end", **names, "result": result, "is_error": False, "duration_ms": 0}
    assert (message["message"]["content"], message["message"]["provider"]) == (
        [{"type": "text", "text": "Done."}],
        "codex",
    )
    assert (turn.result, turn.completed, turn.usage["input_tokens"]) == ("Done.", True, 200)


def test_a_recorded_failure_has_no_frame_and_a_code():
    turn, frames = translate(recorded("codex-api-error"))
    assert (frames, api_error_code(turn.failure)) == ([], "auth_failed")


@pytest.mark.parametrize(("name", "commands"), [("interrupted", 0), ("interrupted-tool", 1)])
def test_a_recorded_interruption_is_not_an_end(name, commands):
    turn, _ = translate(recorded(f"codex-{name}"))
    assert (turn.began, turn.finished, len(turn.running_commands)) == (True, False, commands)


@pytest.mark.parametrize(
    ("item", "function_id", "text", "is_error"),
    [
        ({"type": "command_execution", "status": "completed", "exit_code": 2}, "codex::shell", "", True),
        ({"type": "command_execution", "status": "failed"}, "codex::shell", "", True),
        ({"type": "command_execution", "status": "declined"}, "codex::shell", "", False),
        ({"type": "file_change", "changes": [{"path": "a"}]}, "codex::apply_patch", '[{"path":"a"}]', False),
        ({"type": "mcp_tool_call", "server": "github", "tool": "x", "result": {}}, "github::x", "{}", False),
        ({"type": "mcp_tool_call", "error": {"message": "no"}}, "mcp::tool", "no", True),
        ({"type": "web_search", "query": "q", "status": "failed"}, "codex::web_search", "q", False),
    ],
)
def test_a_tool_that_only_completes_gets_a_start_and_an_end(item, function_id, text, is_error):
    _, (start, end) = translate([{"type": "item.completed", "item": item}])
    assert (start["type"], start["function_id"]) == ("function_execution_start", function_id)
    assert (end["result"]["content"][0]["text"], end["is_error"]) == (text, is_error)


def test_reasoning_is_thinking_and_not_the_result():
    turn, [frame] = translate([{"type": "item.completed", "item": {"type": "reasoning", "text": "hm"}}])
    assert (frame["message"]["content"], turn.result) == ([{"type": "thinking", "text": "hm"}], "")


def test_a_turn_costs_its_own_tokens_with_cached_ones_at_their_price():
    before = usage_of({"input_tokens": 1_000_000})
    after = usage_of({"input_tokens": 4_000_000, "cached_input_tokens": 2_000_000, "output_tokens": 1_000_000})
    tokens = CONTRACT.counting.to_common(tokens_between(before, after))
    assert (Price(input=2, cached_input=0.5, output=10).of(tokens), Price(input=2, output=10).of(tokens)) == (13, 16)
    assert usage_of({"reasoning_output_tokens": 7}) == dict.fromkeys(after, 0) | {"reasoning_tokens": 7}


@pytest.mark.parametrize(
    ("stderr", "code"),
    [
        ("Error: no rollout found for thread id 1", "transcript_lost"),
        ("bwrap: setting up uid map: Permission denied", "agent_start_failed"),
    ],
)
def test_the_cause_on_stderr_reaches_the_caller(stderr, code):
    error = exit_error(1, f"Reading prompt from stdin...\n{stderr}\n".encode(), "", began=False)
    assert (error.code, stderr in str(error), "Reading" in str(error)) == (code, True, False)


@settings(derandomize=True, deadline=None, database=None, max_examples=examples())
@given(st.lists(LINES, max_size=8))
def test_any_lines_give_one_start_for_each_call_before_its_end(lines):
    turn, frames = translate(lines)
    started = set()
    for frame in jsonio.loads(jsonio.dumps(frames)):
        if frame["type"] != "message_complete":
            assert (frame["function_call_id"] in started) == (frame["type"] == "function_execution_end")
            started.add(frame["function_call_id"])
    assert all(isinstance(text, str) for text in (turn.result, turn.failure or "", *turn.running_commands))


def test_calls_without_end_are_not_all_remembered():
    item = {"type": "command_execution", "command": "x" * 10_000}
    turn, _ = translate({"type": "item.started", "item": item | {"id": str(n)}} for n in range(5000))
    assert len(pickle.dumps(turn)) < 2_000_000


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("unexpected status 402 Payment Required: no", "quota_exceeded"),
        ('{"detail":"The \'a\' model is not supported when using Codex with a ChatGPT account."}', "model_not_found"),
        ("Codex ran out of room in the model's context window. Start a new thread", "context_too_long"),
        ("unexpected status 502 Bad Gateway: <html>", "model_unavailable"),
        ("stream disconnected before completion: stream closed before response.completed", "model_unavailable"),
        ("stream disconnected before completion: Rate limit reached for a", "rate_limited"),
        ("Fatal error: something of Codex's own", None),
    ],
)
def test_a_failure_is_named_from_its_message_alone(message, code):
    assert api_error_code(message) == code
