"""A request's files and attachments, from a caller to the agent and on to another handler."""

from functools import partial

from tests.harness import eventually, script
from tests.harness.fake_agent import FakeDriver, FakeProtocol
from tests.harness.media import PNG, block, encoded, saying
from tests.harness.sessions import ENDED, Session, ending, failed, refused
from turnpike_core.errors import AgentStartFailed
from turnpike_core.store.keys import session_key, turn_key


def texts(files):
    return [{"path": path, "text": text} for path, text in files.items()]


def output(session, command, **fields):
    assert ending(session.run(script({"shell": command}), **fields)) == ENDED
    return session.last_output()


def codes(reply):
    return [warning["code"] for warning in reply.get("warnings", [])]


def test_files_are_stored_though_the_agent_calls_no_tool(session, monkeypatch):
    monkeypatch.setattr(FakeProtocol, "acts_unseen", False)
    files = [{"path": "a/b.txt", "text": "é\r\n"}, {"path": "-c", "base64": encoded(b"\0\xff")}]
    reply = session.run(files=files)
    assert (ending(reply), codes(reply)) == (ENDED, [])
    assert output(session, "cat a/b.txt ./-c | od -An -tx1", pool="batch") == "c3 a9 0d 0a 00 ff"


def test_a_file_is_written_under_the_name_that_it_is_listed_and_read_by(claude):
    files = {r"caf\xe9": "latin", r"caf\x5cxe9": "literal"}
    assert output(claude, r"""cat "$(printf 'caf\351')" 'caf\xe9'""", files=texts(files)) == "latinliteral"
    assert {path: claude.call("workspace::read", path=path)["text"] for path in files} == files


def test_a_turn_that_moves_keeps_the_agents_edits_even_to_an_ignored_file(pooled, claude, add_handlers):
    pool, first = add_handlers()
    edit = {"shell": "echo edited | tee plain > .env; rm gone"}
    prompt = script(edit, {"hold": "moved", "shell": "cat plain .env; ls"})
    files = texts({".gitignore": ".env", ".env": "sent", "plain": "sent", "gone": "sent"})
    turn_id = claude.start(prompt, files=files, pool=pool)
    eventually(lambda: pooled.model.held("moved"), "the edits")
    first.terminate()
    first.stop()  # The second signal interrupts the agent.
    add_handlers(pool=pool)
    pooled.model.release("moved")

    reply = claude.outcome(turn_id)
    assert (ending(reply), claude.last_output()) == (ENDED, "edited\nedited\nplain")
    assert (codes(reply), '".env"' in reply["warnings"][0]["message"]) == (["files_ignored"], True)


def test_an_ignored_file_that_is_kept_travels_without_a_warning(claude):
    reply = claude.run(files=texts({".gitignore": ".env", ".env": "sent"}), workspace={"keep": [".env"]})
    assert (codes(reply), output(claude, "true"), output(claude, "cat .env", pool="batch")) == ([], "", "sent")


def test_a_link_out_of_the_workspace_fails_the_turn_and_changes_nothing(pooled, claude, tmp_path):
    output(claude, f"ln -s {tmp_path} out; echo old > a")
    sticky = {"model": "other", "pool": "batch", "workspace": {"keep": ["a"]}, "parent_session_id": "parent"}
    stored = partial(pooled.redis.hmget, pooled.key("session", session_key("claude", claude.id)), "native_id", *sticky)
    asked, before = len(pooled.model.requests), stored()
    reply = claude.run(files=texts({"a": "new", "out/canary": "new"}), new_conversation=True, **sticky)
    assert stored() == before
    assert (ending(reply), '"out/canary"' in reply["result"]) == (failed("files_refused"), True)
    assert (list(tmp_path.iterdir()), len(pooled.model.requests), output(claude, "cat a")) == ([], asked, "old")


def test_nothing_stays_of_the_workspace_of_a_first_turn_whose_files_are_refused(claude):
    reply = claude.run(files=texts({"out/a": ""}), workspace={"setup": "ln -s .. out"})
    assert ending(reply) == failed("files_refused")
    assert output(claude, "ls", files=texts({"a": ""})) == "a"


def test_a_turn_whose_agent_does_not_start_takes_its_files_back(claude, monkeypatch):
    async def prepare(driver, turn, job):
        raise AgentStartFailed((turn.cwd / "ignored").read_text())

    output(claude, "echo 'ignored*' > .gitignore; echo old > ignored")
    with monkeypatch.context() as patch:
        patch.setattr(FakeDriver, "prepare", prepare)
        assert claude.run(files=texts({"ignored": "new", "ignored-too": "new"}))["result"] == "new"
    assert output(claude, "cat ignored*") == "old"


def test_a_warm_agent_is_replaced_only_for_new_configuration(claude, monkeypatch):
    async def prepare(driver, turn, job):
        started.append(turn.spec.prompt)
        return await real_prepare(driver, turn, job)

    started, real_prepare = [], FakeDriver.prepare
    monkeypatch.setattr(FakeDriver, "prepare", prepare)
    monkeypatch.setattr(FakeProtocol, "reusable", True)
    monkeypatch.setattr(FakeProtocol, "suits", lambda protocol, turn: True)
    for path in ("first", "second", "AGENTS.md"):
        assert ending(claude.run(path, files=texts({path: ""}))) == ENDED
    assert started == ["first", "AGENTS.md"]


def test_files_never_reach_a_cwd_that_sticks_even_from_a_turn_that_was_ahead(pooled, claude, tmp_path):
    claude.start(script({"hold": "ahead"}), cwd=str(tmp_path))
    behind = claude.start(files=texts({"a": ""}), on_busy="enqueue")
    pooled.model.release("ahead")
    assert ending(claude.outcome(behind)) == failed("files_refused")
    with refused("invocation_failed", "files", str(tmp_path)):
        claude.run(files=texts({"a": ""}))
    assert list(tmp_path.iterdir()) == []


def test_a_retry_is_answered_though_the_session_has_since_moved_to_a_cwd(claude, tmp_path):
    request = {"files": texts({"a": ""}), "turn_id": claude.id}
    first = claude.run(**request)
    claude.run(cwd=str(tmp_path))
    assert claude.run(**request) == first


def test_under_a_route_paths_begin_where_the_agent_works(claude, live):
    live(routes=[{"cwd_prefix": "/home/me/app", "workspace": {"setup": "mkdir -p lib"}}])
    assert output(claude, "cat ../lib/a", cwd="/home/me/app/lib", files=texts({"a": "sent"})) == "sent"


def test_only_a_turn_with_files_or_attachments_needs_format_2(pooled, claude, unserved):
    def stored_format(**fields):
        turn_id = claude.call("start", pool=unserved, on_busy="enqueue", **fields)["turn_id"]
        return int(pooled.redis.hget(pooled.key("turn", turn_key("claude", turn_id)), "format"))

    assert stored_format(prompt="hi", files=[], images=[]) == 1
    assert stored_format(messages=saying("hi", {"type": "image"})) == 1
    assert stored_format(messages=saying("hi", block("image", PNG))) == 2
    assert stored_format(prompt="hi", files=texts({"a": ""})) == 2
    claude.call("stop")


def test_attachments_reach_the_driver_unless_a_task_displaces_their_message(pooled, claude):
    messages = saying("hi", block("image", PNG))
    claude.call("run", messages=messages)
    claude.settled(claude.call("task", task="other", messages=messages)["turn_id"])
    assert [[one.data for one in asked.turn.attachments] for asked in pooled.model.requests[-2:]] == [[PNG], []]


def test_under_the_gate_configuration_is_refused_by_its_name_and_through_a_link(fleet):
    fleet.add_relay(config={"claude": {"approval_gate": True}}, agents="claude")
    fleet.add_handler("a", agents="claude")
    session = Session(fleet.caller())
    session.caller.serve("policy::check_permissions", lambda _: {"decision": "allow"})
    output(session, "ln -s config .claude", files=texts({"config/before-the-link": ""}))
    with refused("invocation_failed", ".mcp.json", "approval gate"):
        session.run(files=texts({".mcp.json": "{}"}))
    assert ending(session.run(files=texts({"config/settings.json": "{}"}))) == failed("files_refused")
