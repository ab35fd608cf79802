"""`codex::*` as the stock worker's callers know it."""

import json
import shlex
import tomllib

import pytest

from tests.e2e.replacement.stock import CLIS
from tests.harness import eventually, script
from tests.harness.sessions import ABORTED, ENDED, Session, ending, failed, refused, unique
from tests.integration.codex_rig import MCP_SERVER

IMAGE = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"


@pytest.fixture
def wrapped(deployed, configure, tmp_path):
    """Configures a CLI that notes its arguments and settings, runs `first`, and then is the real one."""

    def wrap(first="", **config):
        (cli := deployed.directory / "bin" / unique("codex")).write_text(
            f"""#!/bin/sh
if [ "$1" = exec ]; then
    printf '%s\\n' "$@" > {tmp_path}/arguments
    cat "$CODEX_HOME/${{3#--profile=}}.config.toml" > {tmp_path}/settings
    {first}
fi
exec {CLIS["codex"]} "$@"
"""
        )
        cli.chmod(0o755)
        configure("codex", codex_executable=str(cli), **config)

    wrap.arguments = lambda: (tmp_path / "arguments").read_text().splitlines()
    wrap.settings = lambda: tomllib.loads((tmp_path / "settings").read_text())
    return wrap


def printing(*lines):
    return "printf '%s\\n' " + shlex.join(line if isinstance(line, str) else json.dumps(line) for line in lines)


def test_a_turn_gives_the_stock_reply_record_frames_and_feeds(deployed, caller, codex):
    frames, raw, others = codex.bind(), codex.bind("raw"), Session(caller, "codex").bind()
    reply = codex.run(script({"thinking": "pondering", "shell": "echo files"}, {"text": "done"}), model="gpt-5.5")

    usage = {"input_tokens": 200, "output_tokens": 20, "cache_read_tokens": 0, "reasoning_tokens": 0}
    assert (ending(reply), reply["result"], reply["num_turns"], reply["usage"]) == (ENDED, "done", 1, usage)
    assert "total_cost_usd" not in reply
    record = {"session_id": codex.id, "codex_thread_id": reply["codex_thread_id"], "cwd": "", "model": "gpt-5.5"}
    assert (record | {"status": "done", "turns": 1, "usage": usage}).items() <= codex.record.items()
    assert caller.call("codex::sessions::list", {"prefix": codex.id})["sessions"] == [codex.record]

    frames.wait_for("agent_end")
    thought, start, end, answer, turn_end, agent_end = frames.events
    assert thought["message"]["content"] == [{"type": "thinking", "text": "pondering"}]
    assert (start["type"], start["function_id"]) == ("function_execution_start", "codex::shell")
    assert "echo files" in start["args"]["command"]
    assert (end["function_call_id"], end["is_error"]) == (start["function_call_id"], False)
    assert end["result"] == {"content": [{"type": "text", "text": "files\n"}], "details": None}
    assert (answer["type"], answer["message"]["provider"], answer["message"]["usage"]) == (
        "message_complete",
        "codex",
        None,
    )
    assert turn_end["message"]["content"] == answer["message"]["content"] == [{"type": "text", "text": "done"}]
    assert (turn_end["message"]["usage"], turn_end["function_results"], agent_end["messages"]) == (usage, [], [])

    raw.wait_for("turn.completed")
    assert raw.events[:2] == [
        {"type": "thread.started", "thread_id": reply["codex_thread_id"]},
        {"type": "turn.started"},
    ]
    for feed, stream in ((frames, "agent::events"), (raw, "codex::events")):
        assert [(one["seq"], one["source"]) for one in feed.payloads] == [(n, "codex") for n in range(len(feed.events))]
        eventually(lambda feed=feed, stream=stream: caller.stream(stream, codex.id) == feed.events)
    assert others.received == []


def test_fields_reach_the_cli_and_a_thread_resumes_elsewhere_with_an_image(deployed, caller, wrapped, tmp_path):
    wrapped()
    session = Session(caller, "codex")
    first = session.run("Remember PLUM", sandbox_mode="", approval_policy="", model="gpt-5.4", cwd=str(tmp_path))
    assert wrapped.arguments()[:2] == ["exec", "--json"]
    defaults = {"--sandbox=workspace-write", "--skip-git-repo-check", '--config=approval_policy="never"'}
    assert defaults | {"--model=gpt-5.4", f"--cd={tmp_path}"} <= set(wrapped.arguments())
    assert "resume" not in wrapped.arguments()

    (moved := tmp_path / "moved").mkdir()
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    config = {"developer_instructions": 'line one\n"line two" \\', "mcp_servers": {"github": MCP_SERVER}}
    fields = {"model": "gpt-5.5", "cwd": str(moved), "sandbox_mode": "read-only", "reasoning_effort": "high"}
    fields |= {
        "images": [IMAGE],
        "output_schema": schema,
        "codex_config": config,
        "additional_directories": [str(tmp_path)],
    }
    second = session.run("What is this?", pool="batch", **fields)
    assert (second["result"], second["handler"], second["num_turns"]) == ("reply 2", "b", 2)
    assert second["codex_thread_id"] == first["codex_thread_id"]
    assert wrapped.arguments()[-3:-1] == ["resume", first["codex_thread_id"]]
    assert {"--sandbox=read-only", f"--cd={moved}", f"--add-dir={tmp_path}"} <= set(wrapped.arguments())
    assert config.items() <= wrapped.settings().items()
    asked = deployed.model.requests[-1]
    assert (asked["model"], asked["reasoning"]["effort"], asked["text"]["format"]["schema"]) == (
        "gpt-5.5",
        "high",
        schema,
    )
    assert all(part in asked.text for part in ("PLUM", '"image_url":"data:image/', "mcp__github"))
    assert (session.record["model"], session.record["cwd"]) == ("gpt-5.5", str(moved))


def test_the_prompt_is_the_last_user_message_and_a_missing_one_is_a_reply(deployed, codex):
    def user(content):
        return {"role": "user", "content": content}

    blocks = [{"type": "text", "text": "second"}, {"type": "text", "text": ""}, {"type": "text", "text": "third"}]
    answer = {"role": "assistant", "content": "earlier"}
    for messages, prompt in [([user("first"), answer, user(blocks)], "second\n\nthird"), ([user("plain")], "plain")]:
        codex.call("run", messages=messages, system_prompt="unknown keys are ignored", model=None)
        assert deployed.model.requests[-1]["input"][-1]["content"] == [{"type": "input_text", "text": prompt}]

    for messages, cause in [([answer], "requires `prompt`"), ([user({"a": 1})], "unsupported message content")]:
        reply = codex.call("run", messages=messages)
        assert (set(reply), reply["is_error"], cause in reply["result"]) == (
            {"session_id", "is_error", "result"},
            True,
            True,
        )
    with refused("invocation_failed", "skip_git_repo_check"):
        codex.run(skip_git_repo_check="yes")
    assert codex.record["turns"] == 2

    empty = codex.call("run", prompt="", messages=[user("not this")])
    assert (empty["is_error"], "No prompt" in empty["result"]) == (True, True)


def test_every_kind_of_item_becomes_the_stock_frames(codex, wrapped):
    def completed(kind, **item):
        return {"type": "item.completed", "item": {"id": unique(), "type": kind, **item}}

    call = {"server": "github", "tool": "create_issue", "arguments": {"title": "x"}, "status": "completed"}
    lines = [
        completed("command_execution", command="false", aggregated_output="no", status="failed"),
        completed("command_execution", command="x", aggregated_output="two", status="completed", exit_code=2),
        completed("mcp_tool_call", **call, result={"number": 7}),
        completed("mcp_tool_call", **call, error={"message": "forbidden"}),
        completed("web_search", query="turnpikes"),
        completed("file_change", changes=[], status="completed"),
        completed("hologram"),
        {"type": "turn.rewound", "steps": [1.5, None]},
        {"type": "error", "message": "Reconnecting... 1/5"},
    ]
    wrapped(printing(*lines, "", "not JSON"))
    assert ending(codex.run()) == ENDED
    assert codex.events("raw")[: len(lines) + 1] == [
        *lines,
        {"type": "thread.started", "thread_id": codex.record["codex_thread_id"]},
    ]
    frames = codex.events()[:-3]
    assert [frame["type"] for frame in frames] == ["function_execution_start", "function_execution_end"] * 6
    assert [(end["function_id"], end["result"]["content"][0]["text"], end["is_error"]) for end in frames[1::2]] == [
        ("codex::shell", "no", True),
        ("codex::shell", "two", True),
        ("github::create_issue", '{"number":7}', False),
        ("github::create_issue", "forbidden", True),
        ("codex::web_search", "turnpikes", False),
        ("codex::apply_patch", "[]", False),
    ]


def test_usage_is_renamed_and_what_is_missing_is_zero(codex, wrapped):
    for usage, cached, reasoning in [({"cached_input_tokens": 100, "reasoning_output_tokens": 7}, 100, 7), ({}, 0, 0)]:
        rewrite = f"""s/^{{"type":"turn.completed".*/{json.dumps({"type": "turn.completed", "usage": usage})}/"""
        wrapped(f"""{CLIS["codex"]} "$@" | sed -u {shlex.quote(rewrite)}; exit""")
        zeros = {"input_tokens": 0, "output_tokens": 0}
        assert codex.run()["usage"] == zeros | {"cache_read_tokens": cached, "reasoning_tokens": reasoning}


def test_a_failed_turn_has_only_closing_frames_and_a_retry_is_no_failure(codex):
    reply = codex.run(script({"error": 400}))
    assert (ending(reply), "scripted error 400" in reply["result"]) == (failed("request_refused"), True)
    turn_end, _ = codex.events()
    assert (turn_end["message"]["error_message"], codex.record["status"]) == (reply["result"], "error")

    retry = {"model_providers.scripted.stream_max_retries": 2}
    reply = codex.run(script({"error": 500, "times": 1, "text": "at last"}), codex_config=retry)
    assert (ending(reply), reply["result"], reply["num_turns"]) == (ENDED, "at last", 2)
    assert any("Reconnecting" in line.get("message", "") for line in codex.events("raw"))


def test_start_busy_and_stop(deployed, codex):
    turn = codex.start("Remember PLUM " + script({"hold": "never"}))
    eventually(lambda: deployed.model.held("never"))
    busy = {"session_id": codex.id, "busy": True, "reason": "a run is already active for this session"}
    assert codex.run() == codex.call("run") == busy
    assert codex.call("start", prompt="hi") == busy | {"started": False}
    assert (codex.status()["live"], codex.record["status"]) == (True, "working")

    assert codex.call("stop") == {"session_id": codex.id, "stopped": True, "reason": None}
    outcome = codex.outcome(turn)
    assert (ending(outcome), outcome["result"], codex.record["status"]) == (ABORTED, "", "done")
    assert codex.call("stop") == {"session_id": codex.id, "stopped": False, "reason": "no live run"}
    assert (codex.run(pool="batch")["num_turns"], "PLUM" in deployed.model.requests[-1].text) == (2, True)


def test_a_thread_that_is_stopped_before_it_has_a_rollout_is_not_resumed(codex, wrapped):
    started = {"type": "thread.started", "thread_id": "01a2ac44-946c-74b3-9c67-8a9a68ee82c9"}
    wrapped(f"{printing(started)}; exec sleep 600")
    raw = codex.bind("raw")
    turn = codex.start()
    raw.wait_for("thread.started")
    codex.call("stop")
    assert (ending(codex.outcome(turn)), codex.record["codex_thread_id"]) == (ABORTED, None)
    wrapped()
    assert codex.run()["result"] == "reply 1"


def test_the_caller_reads_why_the_sandbox_cannot_start_and_it_is_not_weakened(caller, wrapped, tmp_path):
    cause = "bwrap: Creating new namespace failed: Operation not permitted"
    wrapped(f"echo started >> {tmp_path}/starts; echo '{cause}' >&2; exit 1")
    reply = Session(caller, "codex").run()
    assert (ending(reply), reply["sandbox_error"]) == (failed("agent_start_failed"), cause)
    assert cause in reply["result"]
    assert ((tmp_path / "starts").read_text(), "--sandbox=workspace-write" in wrapped.arguments()) == (
        "started\n",
        True,
    )


def test_a_handler_takes_turns_only_for_the_agents_that_it_has(deployed, claude, codex):
    pool = unique("pool")
    lacking = deployed.add_handler(unique("lacking"), pool=pool, codex_executable="/no/such/codex")
    eventually(lambda: "/no/such/codex" in lacking.log)
    turn = codex.start(pool=pool)
    assert claude.run(pool=pool)["handler"] == lacking.name
    assert codex.result(turn)["state"] == "queued"

    having = deployed.add_handler(unique("having"), pool=pool, agents="codex")
    assert (ending(outcome := codex.outcome(turn)), outcome["handler"]) == (ENDED, having.name)
    lacking.kill()
    having.kill()
