"""Whatever Claude Code prints or writes down, reading it raises nothing and gives values that can be stored."""

import json
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.examples import examples
from turnpike_core.agents.claude.options import Options
from turnpike_core.contract.turns import Outcome
from turnpike_functions.agents.claude import history
from turnpike_functions.agents.claude.deferral import Deferral
from turnpike_functions.agents.claude.omissions import Omissions
from turnpike_functions.agents.claude.progress import Progress
from turnpike_functions.agents.claude.translate import Translator

SERVER, DENIAL = {"name": "s", "status": "failed"}, {"tool_name": "Bash"}
RESULT = {"type": "tool_result", "tool_use_id": "t", "content": [{"type": "image"}]}
LINES = [
    {"type": "system", "subtype": "init", "session_id": "x", "mcp_servers": [SERVER], "skills": ["a"], "tools": []},
    {"type": "system", "subtype": "init", "plugin_errors": [{"message": "m"}], "mcp_server_errors": [SERVER]},
    {"type": "system", "subtype": "task_updated", "task_id": "t", "patch": {"status": "failed"}},
    {"type": "system", "subtype": "model_fallback", "original_model": "a", "content": "c"},
    {"type": "assistant", "uuid": "u", "error": "e", "message": {"content": [{"type": "tool_use", "id": "t"}]}},
    {"type": "user", "uuid": "u", "tool_use_result": {"questions": [{"question": "q"}], "answers": {}}},
    {"type": "result", "is_error": True, "api_error_status": 400, "errors": ["e"], "permission_denials": [DENIAL]},
    {"type": "result", "num_turns": 1, "total_cost_usd": 1, "usage": {"input_tokens": 1}, "origin": {"kind": "k"}},
]
ENTRIES = [
    {"type": "user", "uuid": "a", "timestamp": "1", "message": {"content": [RESULT]}},
    {"type": "attachment", "uuid": "b", "attachment": {"content": {"type": "pdf"}}},
    {"type": "attachment", "uuid": "e", "attachment": {"prompt": [{"type": "image"}]}},
    {"type": "assistant", "uuid": "c", "message": {"model": "m", "content": [{"type": "tool_use", "id": "t"}]}},
    {"uuid": "d", "isApiErrorMessage": True, "apiErrorStatus": 400, "message": {"content": [{"text": "image"}]}},
]
ODD = st.sampled_from([None, True, -1, 10**30, float("nan"), float("inf"), "", "\0", [], [[]], [{}], {}, {"a": []}])


def bent(value):
    """The value with some of its parts replaced by odd ones."""
    if isinstance(value, dict):
        same = st.fixed_dictionaries({key: bent(item) for key, item in value.items()})
    else:
        same = st.tuples(*map(bent, value)).map(list) if isinstance(value, list) else st.just(value)
    return st.integers(0, 5).flatmap(lambda draw: ODD if draw == 5 else same)


@settings(derandomize=True, deadline=None, max_examples=examples(150))
@given(st.lists(st.one_of(*map(bent, LINES)).filter(lambda line: isinstance(line, dict)), max_size=6))
def test_any_lines_come_to_an_outcome_that_can_be_stored(lines):
    progress, translator = Progress("prompt"), Translator()
    omissions = Omissions(Options.model_validate({"skills": ["b"], "tools": ["Bash"]}))
    for line in lines:
        progress.note(line)
        omissions.note(line)
        translator.frames(line, 0)
    outcome = omissions.applied_to(progress.outcome(capped_by_session=False))
    assert Outcome.model_validate_json(outcome.model_dump_json()) == outcome
    assert all(0 <= n < 2**53 for n in (outcome.num_turns, outcome.cost_usd, *(outcome.usage or {}).values()))
    assert progress.native_id is None


@settings(derandomize=True, deadline=None, max_examples=examples(100))
@given(st.lists(st.lists(st.one_of(*map(bent, ENTRIES)), max_size=5), min_size=1, max_size=2))
def test_mending_any_transcripts_leaves_one_that_is_no_shorter(copies):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.jsonl") for number in range(len(copies))]
        sizes = {
            path: path.write_text("junk\n" + "".join(json.dumps(entry) + "\n" for entry in entries))
            for path, entries in zip(paths, copies, strict=True)
        }
        kept = history.unite(paths)
        history.withdraw_refused_input(kept)
        history.is_planning(kept)
        if deferral := Deferral.arm(kept, "t", "default"):
            deferral.disarm()
        assert list(Path(folder).iterdir()) == [kept]
        assert kept.stat().st_size >= sizes[kept]
