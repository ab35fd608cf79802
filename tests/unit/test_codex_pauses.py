"""What a rollout still tells of a step that an interrupt cut short."""

from turnpike_core.values import jsonio
from turnpike_functions.agents.codex import pauses, rollout


def call(name):
    return {"type": "response_item", "payload": {"type": "function_call", "call_id": name}}


def output(name, text="fine"):
    return {"type": "response_item", "payload": {"type": "function_call_output", "call_id": name, "output": text}}


def ended(name):
    item = {"type": "CommandExecution", "id": name, "aggregated_output": name.upper()}
    return {"type": "event_msg", "payload": {"type": "item_completed", "item": item}}


def written(path, *entries):
    path.write_bytes(b"".join(jsonio.dumps(entry) + b"\n" for entry in entries))
    return path


def test_the_model_is_told_of_the_calls_that_ended_and_have_no_result(tmp_path):
    earlier = [call("earlier"), ended("exec-earlier"), output("earlier")]
    names = ["reported", "aborted", "lost"]
    step = [*map(call, ["held", *names]), *map(ended, names), output("reported"), output("aborted", "aborted by user")]
    note = pauses.note(rollout.newest_first(written(tmp_path / "a", *earlier, *step)))
    assert note.splitlines()[2:] == ['{"aggregated_output":"ABORTED"}', '{"aggregated_output":"LOST"}']


def test_a_response_that_the_threads_total_lacks_is_counted_by_its_own_turn_alone(tmp_path):
    record = {"type": "token_usage_record", "payload": {"usage": {"input_tokens": 7}}}
    count = {"type": "event_msg", "payload": {"type": "token_count"}}
    path = written(tmp_path / "a", record, count, record)
    assert rollout.uncounted_usage(path, 0)["input_tokens"] == 7
    assert rollout.uncounted_usage(path, path.stat().st_size) is None
    assert rollout.uncounted_usage(written(path, record, count), 0) is None
