"""Whatever a rollout holds, the driver reads past it."""

from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.examples import examples
from turnpike_core.runtime import trees
from turnpike_core.values import jsonio
from turnpike_functions.agents.codex import pauses, refusals, rollout, warnings
from turnpike_functions.agents.codex.denials import denials
from turnpike_functions.agents.codex.threads import Threads

WORDS = st.sampled_from(
    [
        *("message", "reasoning", "function_call", "function_call_output", "tool_search_output", "task_complete"),
        *("user", "input_image", "read-only", "fatal: '.git/a': Read-only file system", "\ud800", rollout.INSTRUCTIONS),
    ]
)
KEYS = st.sampled_from(
    [
        *("type", "role", "content", "output", "text", "error", "message", "call_id", "name", "arguments", "info"),
        *("replacement_history", "sandbox_policy", "internal_chat_message_metadata_passthrough", "codex_error_info"),
    ]
)
JUNK = st.recursive(
    st.none() | st.integers() | WORDS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6
)
ENTRIES = st.fixed_dictionaries(
    {
        "type": st.sampled_from(["response_item", "event_msg", "turn_context", "compacted", []]),
        "payload": st.fixed_dictionaries({"type": WORDS}, optional=dict.fromkeys(["content", "output"], JUNK)) | JUNK,
    }
)
REFUSALS = st.sampled_from(["{}", "{image", "{encrypted", "{input[1].name"])


@settings(derandomize=True, deadline=None, database=None, max_examples=examples(60))
@given(st.lists(ENTRIES.map(jsonio.dumps) | st.binary(max_size=5), max_size=5), REFUSALS)
def test_junk_in_a_rollout_fails_no_reader_and_no_line_is_lost(tmp_path_factory, lines, refusal):
    path = tmp_path_factory.getbasetemp() / "junk-rollout.jsonl"
    end = {"type": "event_msg", "payload": {"type": "task_complete", "error": {"message": refusal}}}
    path.write_bytes(before := b"\n".join([*lines, jsonio.dumps(end), b""]))

    refusals.leave_out_refused_input(path)
    assert not refusals.leave_out_refused_input(path)
    assert len(path.read_bytes().split(b"\n")[0]) >= len(before.split(b"\n")[0])
    assert path.read_bytes().count(b"\n") == before.count(b"\n")
    assert list(rollout.newest_first(path)) == list(rollout.entries(path))[::-1]

    rollout.prepare_resume(path, "rules", continuing=False)
    assert (rollout.total_usage(path), rollout.is_between_calls(path)) == (None, False)
    assert (rollout.uncounted_usage(path, 0), bool(pauses.note(rollout.newest_first(path)))) == (None, True)
    for warning in (*denials(rollout.entries(path), Path("/w")), *warnings.of_images(rollout.entries(path), ["i"])):
        assert warning.model_dump_json()


def test_folders_of_any_depth_among_the_rollouts_are_passed_over(tmp_path):
    (folder := tmp_path / "sessions").mkdir()
    for _ in range(1100):
        (folder := folder / "a").mkdir()
    try:
        assert Threads(tmp_path).needed("01a2ac44-0000-7000-8000-000000000001") == []
    finally:
        trees.remove(tmp_path / "sessions")
