"""What a caller of the stock `claude-code` worker relies on."""

import json
import uuid

import pytest

from tests.harness import eventually, script
from tests.harness.disks import contents, paths_in
from tests.harness.faults import answers_of, home_of
from tests.harness.sessions import AGENTS, CLAUDE_REQUEST_USD, ENDED, Session, ending, failed, refused, subagent, unique

BUSY = {"busy": True, "reason": "a run is already active for this session"}
USAGE = {"input_tokens": 100, "output_tokens": 10, "cache_read_tokens": 0, "cache_write_tokens": 0}


def last_prompt(model):
    content = next(m for m in reversed(model.requests[-1]["messages"]) if m["role"] == "user")["content"]
    return content if isinstance(content, str) else content[-1]["text"]


def init_line(session):
    return [line for line in session.events("raw") if line.get("subtype") == "init"][-1]


def test_a_turn_replies_with_its_result_and_leaves_a_record(pooled, claude):
    prompt = script({"shell": "echo files", "hold": "go"}, {"text": "done"})
    call = claude.run_later(prompt)
    eventually(lambda: pooled.model.held("go"))
    assert (claude.status()["live"], claude.record["status"]) == (True, "working")
    assert last_prompt(pooled.model) == prompt
    assert "assistant" not in [message["role"] for message in pooled.model.requests[0]["messages"]]
    pooled.model.release("go")

    reply, native_id = call.result(), init_line(claude)["session_id"]
    usage, cost = USAGE | {"input_tokens": 200, "output_tokens": 20}, pytest.approx(2 * CLAUDE_REQUEST_USD)
    common = {"session_id": claude.id, "claude_session_id": native_id, "total_cost_usd": cost, "usage": usage}
    turn_id = reply.pop("turn_id")
    assert uuid.UUID(turn_id)
    assert reply == common | {"result": "done", "stop_reason": "end", "is_error": False, "num_turns": 2, "handler": "a"}
    status = claude.status()
    settled_at = status["record"].pop("updated_at_ms")
    assert settled_at >= pooled.model.requests[-1].time * 1000 - 1
    last_turn = {"turn_id": turn_id, "settled_at_ms": settled_at, "stop_reason": "end", "is_error": False}
    record = common | {"cwd": "", "model": "", "status": "done", "turns": 2, "pool": "default"}
    assert status == {"session_id": claude.id, "live": False, "record": record, "last_turn": last_turn}


def test_the_prompt_is_the_last_user_message(pooled, claude):
    blocks = [{"type": "text", "text": "line one"}, {"type": "image"}, {"type": "text", "text": "line two"}]
    earlier = [{"role": "user", "content": "DISCARDED"}, {"role": "assistant", "content": "DISCARDED"}]
    assert claude.call("run", messages=[*earlier, {"role": "user", "content": blocks}])["result"] == "reply 1"
    assert last_prompt(pooled.model) == "line one\nline two"
    assert "DISCARDED" not in pooled.model.requests[-1].text

    messages = [{"role": "user", "content": "plain", "timestamp": 0}]
    request = {"session_id": claude.id, "messages": messages, "timeout_ms": 1.0, "provider": "any"}
    assert claude.caller.call("run::start_and_wait", request)["result"] == "reply 2"
    assert last_prompt(pooled.model) == "plain"

    claude.call("run", prompt="direct", messages=messages, model=None, options=None, max_turns=None)
    assert last_prompt(pooled.model) == "direct"


def test_start_answers_at_once_and_a_live_session_is_busy(pooled, caller):
    started = caller.call("claude::start", {"prompt": script({"hold": "go"})})
    assert started["started"] is True
    session = Session(caller, "claude", str(uuid.UUID(started["session_id"])))
    assert session.status()["live"]
    eventually(lambda: pooled.model.held("go"))
    before = session.record

    assert session.run(model="other", pool="batch") == {"session_id": session.id, **BUSY}
    assert session.call("start", prompt="hi") == {"session_id": session.id, "started": False, **BUSY}
    with refused("invocation_failed", "requires `prompt`"):
        session.call("start")
    assert session.record | {"claude_session_id": None} == before | {"claude_session_id": None}

    pooled.model.release("go")
    eventually(lambda: session.record["status"] == "done")
    assert len(pooled.model.requests) == 1


def test_an_unknown_session_is_neither_live_nor_stoppable(session):
    assert session.status() == {"session_id": session.id, "live": False, "record": None}
    assert session.call("stop") == {"session_id": session.id, "stopped": False, "reason": "no live run"}


@pytest.mark.parametrize("agent", AGENTS)
def test_twenty_simultaneous_calls_make_one_turn(shared_fleet, agent):
    callers, session_id = [shared_fleet.caller() for _ in range(4)], unique()
    calls = [Session(callers[n % 4], agent, session_id).run_later(script({"hold": "go"})) for n in range(20)]
    eventually(lambda: sum(call.done() for call in calls) == 19)
    shared_fleet.model.release("go")
    replies = [call.result() for call in calls]
    assert replies.count({"session_id": session_id, **BUSY}) == 19
    assert [reply["result"] for reply in replies if "result" in reply] == ["reply 1"]
    assert len(shared_fleet.model.requests) == 1


def test_model_and_cwd_stick_and_other_fields_hold_for_one_turn(pooled, claude, tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "CLAUDE.md").write_text("PROJECT RULES")
    claude.run("PLUM", cwd=str(first), model="claude-haiku-4-5", permission_mode="plan", disallowed_tools=["Write"])
    init = init_line(claude)
    assert (init["cwd"], init["model"], init["permissionMode"]) == (str(first), "claude-haiku-4-5", "plan")
    assert "Write" not in init["tools"]
    assert "PROJECT RULES" not in pooled.model.requests[-1].text

    assert claude.call("run", prompt="again")["num_turns"] == 2
    init = init_line(claude)
    assert (init["cwd"], init["model"], init["permissionMode"]) == (str(first), "claude-haiku-4-5", "acceptEdits")
    assert "Write" in init["tools"]

    assert claude.run(cwd=str(tmp_path), model="claude-sonnet-4-5")["result"] == "reply 3"
    assert pooled.model.requests[-1]["model"].startswith("claude-sonnet-4-5")
    assert "PLUM" in pooled.model.requests[-1].text
    assert (init_line(claude)["cwd"], claude.record["cwd"]) == (str(tmp_path), str(tmp_path))
    assert claude.record["model"] == "claude-sonnet-4-5"


def test_options_win_over_fields_and_a_fork_is_followed(pooled, claude):
    original = claude.run("PLUM")["claude_session_id"]
    options = {"maxTurns": 2, "forkSession": True, "includePartialMessages": True, "model": "claude-haiku-4-5"}
    reply = claude.run(script(*[{"shell": "true"}] * 7), max_turns=7, options=options)
    assert ending(reply) == ("error_max_turns", True, None)
    assert "maximum number of turns (2)" in reply["result"]
    assert len(pooled.model.requests) == 1 + 2
    assert "PLUM" in pooled.model.requests[-1].text
    assert "stream_event" in {line["type"] for line in claude.events("raw")}
    assert claude.record["claude_session_id"] == reply["claude_session_id"] != original
    assert (claude.record["status"], claude.record["model"]) == ("error", "")
    assert claude.events()[-2]["message"]["stop_reason"] == "error_max_turns"


def test_the_system_prompt_takes_effect_on_every_turn(pooled, claude):
    def system(**fields):
        claude.run(**fields)
        return json.dumps(pooled.model.requests[-1]["system"])

    assert "FIRST RULES" in system(append_system_prompt="FIRST RULES", iii_context=False)
    second = system(append_system_prompt="SECOND RULES")
    assert ("SECOND RULES" in second, "FIRST RULES" in second, "iii trigger" in second) == (True, False, True)
    third = system(system_prompt="ONLY THIS")
    assert ("ONLY THIS" in third, "SECOND RULES" in third, "iii trigger" in third) == (True, False, False)


def test_the_total_cost_is_the_sum_of_the_turns_wherever_they_ran(claude):
    replies = [claude.run(pool=pool) for pool in ("default", "default", "batch")]
    assert [reply["total_cost_usd"] / CLAUDE_REQUEST_USD for reply in replies] == pytest.approx([1, 2, 3])
    assert [(reply["num_turns"], reply["usage"]) for reply in replies] == [(1, USAGE), (2, USAGE), (3, USAGE)]


def test_a_background_subagent_belongs_to_its_turn(pooled, claude):
    raw = claude.bind("raw")
    helper = subagent(script({"hold": "sub", "text": "x"}), background=True)
    call = claude.run_later(script(helper, {"text": "waiting"}, {"text": "42"}))
    assert raw.wait_for("result")["result"] == "waiting"
    assert claude.status()["live"]
    pooled.model.release("sub")
    assert call.result()["result"] == "42"
    first = [frame["type"] for frame in claude.events()]
    assert (first.count("agent_end"), first[-1]) == (1, "agent_end")

    assert claude.run(script({"text": "next"}))["result"] == "next"
    assert [frame["type"] for frame in claude.events()[len(first) :]] == ["message_complete", "turn_end", "agent_end"]


def test_a_command_that_outlives_the_turn_is_ended_and_named(pooled, claude):
    later = {"shell": "touch begun; sleep 617; touch done", "input": {"run_in_background": True}}
    reply = claude.run(script(later, {"shell": "until [ -e begun ]; do sleep 0.05; done"}, {"text": "waiting"}))
    assert (ending(reply), reply["result"]) == (ENDED, "waiting")
    assert any("sleep 617" in command for command in reply["ended_commands"]), reply
    assert "sleep" not in answers_of(pooled.local.strays(), "name").values()
    assert not {"CronCreate", "ScheduleWakeup", "Monitor"} & set(init_line(claude)["tools"])


@pytest.mark.parametrize(("status", "code"), [(429, "rate_limited"), (400, "request_refused")])
def test_an_api_error_fails_the_turn_with_the_apis_words(session, status, code):
    reply = session.outcome(session.start(script({"error": status})))
    assert ending(reply) == failed(code)
    # Codex keeps the body of a 429 to itself.
    assert ("429" if (session.agent, status) == ("codex", 429) else f"scripted error {status}") in reply["result"]
    assert (session.record["status"], session.status()["live"]) == ("error", False)
    turn_end, agent_end = session.events()[-2:]
    assert (turn_end["message"]["stop_reason"], agent_end["type"]) == ("error", "agent_end")
    assert turn_end["message"]["error_message"] == reply["result"]


def test_the_caller_reads_why_the_cli_could_not_start(claude):
    reply = claude.run(options={"extraArgs": {"no-such-flag": None}})
    assert ending(reply) == failed("agent_start_failed")
    assert "unknown option '--no-such-flag'" in reply["result"]
    turn_end, agent_end = claude.events()
    assert turn_end["message"]["content"] == [{"type": "text", "text": reply["result"]}]
    assert agent_end["messages"] == [turn_end["message"]]

    assert "/no/such/claude" in claude.run(options={"pathToClaudeCodeExecutable": "/no/such/claude"})["result"]
    assert claude.run()["result"] == "reply 1"


def test_the_agent_never_sees_the_servers_passwords(pooled, session):
    assert pooled.password in pooled.handlers["a"].environment["TURNPIKE_REDIS_URL"]
    session.run(script({"shell": "env"}))
    assert "PATH=" in session.last_output()
    assert "TURNPIKE_" not in session.last_output()
    files = (path for path in paths_in(home_of(pooled.handlers["a"], session)) if path.suffix == ".jsonl")
    transcripts = [data.decode() for _, data in contents(files)]
    assert any("PATH=" in text for text in transcripts)
    logs = [service.log for service in (*pooled.relays, *pooled.handlers.values())]
    for text in (json.dumps(session.events("raw")), pooled.model.requests[-1].text, *transcripts, *logs):
        assert pooled.password not in text


@pytest.mark.parametrize("session_id", ["", "../../a b.*>\n\0$(x) 会話", "x" * 5000], ids=["empty", "odd", "long"])
def test_any_string_names_a_session(caller, session_id):
    session = Session(caller, "claude", session_id)
    reply = session.run(turn_id=f"{session_id[:50]}{unique()}")
    assert (reply["session_id"], reply["result"], session.record["session_id"]) == (session_id, "reply 1", session_id)
    assert session.call("sessions::delete")["deleted"]


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


BAD_FIELDS = [
    ({"prompt": None}, "requires `prompt` or a user message in `messages`"),
    ({"prompt": None, "messages": [{"role": "assistant", "content": "x"}]}, "requires `prompt`"),
    ({"prompt": None, "messages": [{"role": "user", "content": [{"text": "x"}]}]}, "messages.0.content.0"),
    ({"prompt": 7}, "prompt: Input should be a valid string"),
    ({"messages": "hi"}, "messages: Input should be a valid list"),
    ({"permission_mode": "yolo"}, "permission_mode: Input should be 'default', 'acceptEdits'"),
    ({"max_turns": -1}, "max_turns: Input should be greater than 0"),
    ({"max_turns": "3"}, "max_turns: Input should be a valid integer"),
    ({"max_turns": 2.5}, "max_turns: Input should be a valid integer"),
    ({"timeout_ms": 0}, "timeout_ms"),
    ({"allowed_tools": "Bash"}, "allowed_tools"),
    ({"iii_context": "yes"}, "iii_context"),
    ({"cwd": "/a\0b"}, "cwd: must not contain a NUL"),
    ({"cwd": "/a", "workspace": {}}, "cwd and workspace exclude each other"),
    ({"workspace": {"url": "x"}}, "workspace.url"),
    ({"options": []}, "options"),
    ({"options": {"resume": "other"}}, "options.resume"),
    ({"options": {"max_turns": 3}}, "maxTurns"),
    ({"options": {"settings": nested(70)}}, "options nests deeper than max_nesting"),
    ({"turn_id": ""}, "turn_id"),
    ({"turn_id": "x" * 201}, "turn_id"),
    ({"on_busy": "wait"}, "on_busy: Input should be 'reject', 'enqueue', 'interrupt' or 'steer'"),
    ({"pool": "No Pool"}, "pool: String should match"),
    ({"max_duration_ms": 0}, "max_duration_ms"),
    ({"max_session_cost_usd": -1}, "max_session_cost_usd"),
]


def test_bad_input_is_named_and_changes_nothing(pooled, claude):
    claude.run()
    new = Session(claude.caller)
    before = claude.status(), claude.replay()
    for fields, words in BAD_FIELDS:
        for session, verb in ((claude, "run"), (new, "start")):
            with refused("invocation_failed", words):
                session.call(verb, **{"prompt": "hi", "model": "changed"} | fields)
    for verb in ("stop", "status", "sessions::delete", "events::list"):
        with refused("invocation_failed", "session_id: Field required"):
            claude.caller.call(f"claude::{verb}")
    assert (claude.status(), claude.replay()) == before
    assert new.record is None
    assert claude.run()["result"] == "reply 2"


VERBS = "run start stop status result sessions::list sessions::delete events::list workspace::diff"
VERBS += " workspace::list workspace::read"


def test_every_function_has_a_flat_described_schema(session):
    ids = [f"{session.agent}::{verb}" for verb in VERBS.split()] + ["claude::task", "run::start_and_wait"]
    for function_id in ids:
        info = session.caller.call("engine::functions::info", {"function_id": function_id})
        assert info["description"]
        for schema in (info["request_schema"], info["response_schema"]):
            assert not any(f'"{word}"' in json.dumps(schema) for word in ("$ref", "$defs", "$schema", "anyOf"))
            undescribed = [name for name, field in schema["properties"].items() if not field.get("description")]
            assert not undescribed, function_id
    assert not session.caller.has_function("claude::terminal::describe")
