import shutil

import pytest

from turnpike_core.values import jsonio
from turnpike_core.values.shapes import parse_object
from turnpike_functions.agents.codex import rollout
from turnpike_functions.agents.codex.threads import Threads

A, B, C = (f"01a2ac44-0000-7000-8000-00000000000{n}" for n in (1, 2, 3))
STEPS = {
    "start": ("event_msg", {"type": "task_started"}),
    "end": ("event_msg", {"type": "task_complete"}),
    "count": ("event_msg", {"type": "token_count"}),
    "say": ("response_item", {"type": "message", "role": "assistant"}),
    **{f"call{n}": ("response_item", {"type": "function_call", "call_id": n}) for n in "12"},
    **{f"out{n}": ("response_item", {"type": "function_call_output", "call_id": n, "o": "x" * 200_000}) for n in "12"},
}


def line(kind, payload):
    return jsonio.dumps({"type": kind, "payload": payload}) + b"\n"


def write(home, thread, **meta):
    name = f"sessions/2026/01/02/rollout-2026-01-02T03-04-05-{thread}.jsonl"
    (home / name).parent.mkdir(parents=True, exist_ok=True)
    (home / name).write_bytes(line("session_meta", meta))
    return name


def test_a_thread_is_resumable_only_while_its_rollout_and_its_parents_are_whole(tmp_path):
    threads = Threads(tmp_path)
    assert threads.needed(B) == []
    fork = write(tmp_path, B, history_base={"thread_id": A})
    assert threads.needed(B) == []
    parent, subagent = write(tmp_path, A), write(tmp_path, C, parent_thread_id=B)
    assert threads.needed(B) == [fork, parent, subagent]
    assert (threads.needed(A), list(threads.owned(B))) == ([parent], [B, C])
    (tmp_path / fork).write_bytes(b'{"type":"session_meta"}')
    assert threads.needed(B) == []
    shutil.rmtree(tmp_path / "sessions/2026")
    assert threads.rollout(A) is None


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("start call1 out1 count", True),
        ("start say call1 call2 out1 out2 count", True),
        ("start call1 out1", False),
        ("start call1 call2 out2 count", False),
        ("start call1 out1 count call2", False),
        ("start call1 out1 count say", False),
        ("start call1 out1 count end", False),
        ("start call1 out1 count start", False),
    ],
)
def test_a_turn_is_left_only_between_calls(tmp_path, steps, expected):
    path = tmp_path / "rollout"
    path.write_bytes(b"".join(line(*STEPS[step]) for step in steps.split()))
    assert rollout.is_between_calls(path) is expected


@pytest.mark.parametrize("continuing", [True, False])
def test_a_killed_turn_is_declared_over_unless_it_is_continued(tmp_path, continuing):
    path = tmp_path / "rollout"
    path.write_bytes(line(*STEPS["start"]) + b'{"torn')
    rollout.prepare_resume(path, "", continuing=continuing)
    last = parse_object(path.read_bytes().splitlines()[-1])
    assert ("<turn_aborted>" in str(last)) is not continuing
