"""Claude Code's conversation, wherever the CLI puts it and whatever the model's API makes of it."""

import re

from tests.harness import eventually, script
from tests.harness.faults import home_of
from tests.harness.parts import transcript_keys
from tests.harness.sessions import ENDED, ending, failed
from turnpike_core.store.keys import session_key


def test_after_a_worktree_later_turns_have_the_whole_history_on_each_handler(pooled, claude):
    # Other options make the next turn start a new process. This one would not notice the new repository.
    claude.run(script({"shell": "git init -q && git commit -q --allow-empty -m first; seq 100000"}), max_turns=9)
    steps = {"tool": "EnterWorktree", "input": {"name": "w"}}, {"shell": "echo $((6 * 7))OUT"}
    assert ending(claude.run(script(*steps, {"text": "AH", "repeat": 2}))) == ENDED

    key = session_key("claude", claude.id)
    names = pooled.redis.hkeys(f"turnpike:manifest:{key}")
    assert [b"worktrees-w/" in name for name in names] == [True, True]
    fields = [field for part in transcript_keys(pooled.redis, key) for field in pooled.redis.hkeys(part)]
    assert {field.rpartition(b":")[0] for field in fields if b":" in field} == set(names)
    for pool, handler in (("default", "a"), ("batch", "b")):
        reply = claude.run("Again", pool=pool)
        assert (ending(reply), reply["handler"]) == (ENDED, handler)
        assert re.findall("42OUT|AHAH", pooled.model.requests[-1].text) == ["42OUT", "AHAH"]


def test_a_plan_is_read_on_another_handler_and_goes_with_the_session(pooled, claude):
    def use(tool, handler, pool, **arguments):
        path = str(home_of(pooled.handlers[handler], claude) / ".claude" / "plans" / name)
        claude.run(script({"tool": tool, "input": {"file_path": path, **arguments}}), permission_mode="plan", pool=pool)

    claude.run("Make a plan", permission_mode="plan")
    name = re.search(r"/plans/([\w-]+\.md)", pooled.model.requests[-1].text)[1]
    use("Write", "a", "default", content="THE PLAN")
    use("Read", "b", "batch")
    assert "THE PLAN" in claude.last_output()

    claude.call("sessions::delete")
    plans = [home_of(pooled.handlers[handler], claude) / ".claude" / "plans" / name for handler in "ab"]
    eventually(lambda: not any(plan.exists() for plan in plans))


def test_a_refused_document_does_not_spoil_the_next_turn_on_another_handler(pooled, claude):
    pooled.model.refuse(lambda request: '"type":"document"' in request.text, 400, message="Unheard of")
    claude.run("Remember PLUM " + script({"shell": "printf '%%PDF-1.4\\n%%%%EOF\\n' > a.pdf"}))
    refused = claude.run(script({"tool": "Read", "input": {"file_path": "a.pdf"}}))
    assert ending(refused) == failed("request_refused")
    assert [warning["code"] for warning in refused["warnings"]] == ["input_withdrawn"]

    reply = claude.run("Which fruit?", pool="batch")
    assert (ending(reply), reply["handler"], "warnings" in reply) == (ENDED, "b", False)
    assert "Remember PLUM" in pooled.model.requests[-1].text


def test_a_reply_names_a_denied_tool_a_missing_server_and_blocks_that_were_not_delivered(claude):
    blocks = [{"type": "text", "text": script({"shell": "python3 -c 'print(1)'"})}, {"type": "image"}]
    options = {"mcpServers": {"tickets": {"command": "/no/such/server"}}}
    reply = claude.call("run", messages=[{"role": "user", "content": blocks}], options=options)
    named = {warning["code"]: re.search('"(.*?)"', warning["message"])[1] for warning in reply["warnings"]}
    assert ending(reply) == ENDED
    assert named == {"tool_denied": "Bash", "mcp_server_failed": "tickets", "input_not_delivered": "image"}
