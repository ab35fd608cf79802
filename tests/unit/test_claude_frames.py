"""Claude's lines as frames and as an outcome."""

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.harness.examples import examples
from tests.harness.replay import recorded
from turnpike_core.agents.claude.contract import CONTRACT as CLAUDE
from turnpike_core.contract.frames import function_id
from turnpike_core.contract.turns import Closing, Outcome, Record
from turnpike_functions.agents.claude.progress import Progress
from turnpike_functions.agents.claude.translate import Translator, usage


def translate(lines):
    translator = Translator("asked-for")
    return [frame for at, line in enumerate(lines) for frame in translator.frames(line, at * 10)]


def close(frames, **outcome):
    return CLAUDE.closing_frames(Closing(outcome=Outcome(**outcome), record=Record(session_id="s"), at_ms=99), frames)


def outcome_of(lines):
    progress = Progress("prompt")
    for line in lines:
        progress.note(line)
    return progress.outcome(capped_by_session=False)


def test_a_tool_turn_becomes_the_stock_frames():
    frames = translate(recorded("claude-tool"))
    call = ["message_complete", "function_execution_start", "function_execution_end"]
    assert [frame["type"] for frame in frames] == [*call, *call, "message_complete"]
    assert (frames[1]["function_id"], frames[1]["args"]) == ("claude-code::Bash", {"command": "echo hi"})
    assert frames[2]["result"] == {"content": [{"type": "text", "text": "hi"}], "details": None}
    assert frames[2]["duration_ms"] == 10
    turn_end, agent_end = close(frames)
    assert turn_end["message"] == frames[-1]["message"]
    assert turn_end["function_results"] == agent_end["messages"][1::2]
    assert [message["timestamp"] for message in agent_end["messages"]] == [10, 20, 30, 40, 50]


def test_blocks_are_renamed_and_empty_or_unknown_ones_dropped():
    blocks = [{"type": "thinking", "thinking": "hm"}, {"type": "text"}, {"type": "new"}, {"type": "text", "text": "a"}]
    (frame,) = translate([{"type": "assistant", "message": {"content": blocks}}])
    assert frame["message"]["content"] == [{"type": "thinking", "text": "hm"}, {"type": "text", "text": "a"}]
    assert (frame["message"]["model"], frame["message"]["usage"]) == ("asked-for", None)
    assert function_id("claude-code", "mcp__github__create_issue") == "github::create_issue"
    counts = {"input_tokens": 10, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 7}
    assert usage(counts) == {"input_tokens": 10, "output_tokens": 0, "cache_read_tokens": 100, "cache_write_tokens": 7}


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ([{"type": "text", "text": "a"}, {"type": "image"}], ["a", '{"type":"image"}']),
        (["plain", 42, None], ['"plain"', "42", "null"]),
        ({"ok": True}, ['{"ok":true}']),
        (None, ["null"]),
    ],
)
def test_tool_results_become_text(content, texts):
    (frame,) = translate([{"type": "user", "message": {"content": [{"type": "tool_result", "content": content}]}}])
    assert [block["text"] for block in frame["result"]["content"]] == texts
    assert (frame["function_id"], frame["duration_ms"]) == ("claude-code::unknown", 0)


@pytest.mark.parametrize(
    "lines", [[], recorded("claude-text"), recorded("claude-text-partial"), recorded("claude-interrupted-tool")]
)
def test_a_failure_shows_in_turn_end(lines):
    turn_end, agent_end = close(translate(lines), result="lost", stop_reason="error", is_error=True)
    assert (turn_end["message"]["stop_reason"], turn_end["message"]["error_message"]) == ("error", "lost")
    assert agent_end["messages"]


@pytest.mark.parametrize(
    ("name", "stop_reason", "said"),
    [
        ("api-error", "error", "API Error"),
        ("api-error-529", "error", "529"),
        ("interrupted", "error_during_execution", ""),
    ],
)
def test_a_failed_result_is_an_error_whatever_its_subtype(name, stop_reason, said):
    outcome = outcome_of(recorded(f"claude-{name}"))
    assert (outcome.is_error, outcome.stop_reason) == (True, stop_reason)
    assert said in outcome.result


def test_running_totals_are_not_counted_twice():
    assert outcome_of([{"type": "result", "total_cost_usd": total} for total in (1, 2, 3)]).cost_usd == 3
    resumed = {"type": "result", "total_cost_usd": 9, "model_usage_since_last_result": {"m": {"costUSD": 1}}}
    assert outcome_of([resumed]).cost_usd == 1


KEYS = "id name input text thinking content tool_use_id is_error usage model errors num_turns status costUSD"
FIELDS = "subtype task_id patch uuid errors result usage num_turns total_cost_usd model_usage_since_last_result origin"
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(st.sampled_from(KEYS.split()), v), max_leaves=4)


def typed(types, keys, **more):
    optional = dict.fromkeys(keys.split(), values) | more
    return st.fixed_dictionaries({"type": st.sampled_from(types) | values}, optional=optional)


blocks = typed(["text", "thinking", "tool_use", "tool_result"], "id name input text content tool_use_id")
messages = st.fixed_dictionaries({"content": st.lists(blocks, max_size=3) | values, "usage": values}) | values
any_line = typed(["assistant", "user", "system", "result"], FIELDS, message=messages)


@seed(1)
@settings(max_examples=examples(60), deadline=None, database=None, suppress_health_check=["too_slow"])
@given(st.lists(any_line, max_size=4))
def test_lines_of_any_shape_give_well_formed_frames_and_an_outcome(lines):
    frames = translate(lines)
    kinds = [frame["type"] for frame in frames]
    assert kinds.count("message_complete") == sum(line["type"] == "assistant" for line in lines)
    turn_end, agent_end = close(frames)
    assert len(turn_end["function_results"]) == kinds.count("function_execution_end")
    assert turn_end["message"] in agent_end["messages"]
    assert close(frames) == (turn_end, agent_end)
    assert outcome_of(lines).cost_usd >= 0
