"""What the app-server's protocol does about steering, verdicts and orders that come at awkward moments."""

import signal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.harness.examples import examples
from tests.harness.replay import emitted, resolved
from tests.unit.codex_server import Server
from turnpike_functions.agents.codex import gate
from turnpike_functions.agents.codex.server import WarmProtocol
from turnpike_functions.agents.protocol import (
    Allow,
    AskGate,
    Deny,
    Finished,
    Later,
    Ready,
    Send,
    SendAndClose,
    SetTimer,
    Signal,
    Spent,
    WithdrawAsk,
)
from turnpike_functions.turn.prompts import Steer

STEER = Steer("id", resolved().spec)
APPROVE_COMMAND = "item/commandExecution/requestApproval"


def asking():
    return Server(is_gated=True, waits_for_input=True).begin()


def test_a_message_that_comes_before_the_turn_has_begun_waits_for_it():
    server = Server()
    assert server.do(server.protocol.steer(STEER)) == []
    [sent] = server.begin().sent("turn/steer")
    assert sent["params"]["expectedTurnId"] == "turn"
    assert server.respond("turn/steer", error="cannot steer a compact turn") == []


@pytest.mark.parametrize("why", ["hand_over", "interrupt", "put off", "completed"])
def test_a_turn_that_is_ending_takes_no_message(why):
    (server := asking()).hook("a")
    orders = {"put off": lambda: server.rule(Later()), "completed": server.complete}
    list((orders.get(why) or getattr(server.protocol, why))())
    assert server.do(server.protocol.steer(STEER)) == []


def test_a_message_that_is_recorded_as_the_turn_ends_is_answered_in_the_same_turn():
    server = Server().begin()
    server.notify("item/completed", item={"type": "userMessage", "clientId": "id"})
    server.notify("item/completed", item={"type": "subAgentActivity"})
    server.complete()
    assert (server.sent("turn/start")[-1]["params"]["input"], server.of(SendAndClose)) == ([], [])
    server.notify("turn/started", turn={"id": "more"})
    server.notify("item/completed", item={"type": "agentMessage", "text": "answer"})
    server.complete()
    kinds = [line["type"] for line in emitted(server.actions)]
    assert kinds == ["thread.started", "turn.started", "item.completed", "turn.completed"]
    assert server.exit().outcome.result == "answer"


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_server_that_ignores_an_interrupt_is_killed(has_begun):
    server = Server().begin() if has_begun else Server()
    assert isinstance(server.do(server.protocol.interrupt())[-1], SetTimer)
    assert (len(server.sent("turn/interrupt")), len(server.of(SendAndClose))) == (has_begun, not has_begun)
    assert list(server.protocol.timer_expired()) == [Signal(signal.SIGKILL)]
    assert server.exit(-9).outcome.stop_reason == "aborted"


def test_a_command_that_never_ends_delays_a_turn_that_is_put_off_only_so_long():
    server = asking()
    server.notify("item/started", threadId="subagent", item={"type": "commandExecution", "id": "server"})
    server.hook("a")
    server.rule(Later())
    while not server.sent("turn/interrupt"):
        server.do(server.protocol.timer_expired())
    assert sum(timer.seconds for timer in server.of(SetTimer)[:-1]) == 30
    server.notify("serverRequest/resolved", requestId="hook-a")
    server.complete("interrupted")
    assert (server.exit().unfinished, list(server.protocol.notices)) == (True, [])
    assert not any(send.line.get("id") == "hook-a" for send in server.of(Send))


def test_a_call_that_was_just_allowed_runs_before_its_turn_is_put_off():
    (server := asking()).hook("a")
    server.rule(Allow(by_person=True))
    server.hook("b")
    server.rule(Later())
    for _ in range(5):
        server.do(server.protocol.timer_expired())
    server.notify("item/completed", item={"type": "commandExecution", "id": "a"})
    server.do(server.protocol.timer_expired())
    assert server.sent("turn/interrupt") == []
    server.do(server.protocol.timer_expired())
    assert server.sent("turn/interrupt")


def test_a_call_that_failed_before_it_began_does_not_delay_a_turn_that_is_put_off():
    (server := asking()).hook("a")
    server.rule(Allow())
    server.notify("thread/tokenUsage/updated")
    server.hook("b")
    server.rule(Later())
    server.do(server.protocol.timer_expired())
    assert server.sent("turn/interrupt")


def test_a_turn_that_is_put_off_is_unfinished_even_if_the_model_answers_and_aborted_if_it_is_stopped():
    (server := asking()).hook("a", agent_id="subagent")
    server.rule(Later())
    server.complete()
    assert (server.exit().unfinished, server.of(WithdrawAsk)) == (True, [])
    server.do(server.protocol.interrupt())
    assert (server.exit().unfinished, server.exit().outcome.stop_reason) == (False, "aborted")


@pytest.mark.parametrize("why", ["the turn ends", "the hook gives up"])
def test_a_subagents_call_that_gets_no_verdict_is_withdrawn_with_a_warning(why):
    (server := asking()).hook("a", agent_id="subagent")
    server.complete() if why == "the turn ends" else server.notify("serverRequest/resolved", requestId="hook-a")
    assert server.of(WithdrawAsk) == [WithdrawAsk("hook-a")]
    assert [(one.code, "codex::shell" in one.message) for one in server.protocol.notices] == [("tool_denied", True)]
    assert server.rule(Allow()) == []


def test_no_call_is_allowed_after_an_interrupt():
    (server := asking()).hook("a")
    server.do(server.protocol.interrupt())
    assert server.rule(Allow()) == []


def test_a_person_who_allowed_a_patch_is_not_asked_again_but_is_asked_about_leaving_the_sandbox():
    (server := asking()).hook("patch", "apply_patch", {"command": "*** Update File: a\n  *** Move to: ../b"})
    assert [change["path"] for change in server.of(AskGate)[0].args["changes"]] == ["/b", "/workspace/a"]
    server.rule(Allow(by_person=True))
    accepted = Send({"id": 7, "result": {"decision": "accept"}})
    assert server.request(7, "item/fileChange/requestApproval", itemId="patch") == [accepted]

    server.hook("command")
    server.rule(Allow(by_person=True))
    [asked] = server.request(8, APPROVE_COMMAND, itemId="command", command="/bin/sh -c ls")
    assert (asked.args, asked.for_policy) == ({"command": "ls", "escalation": {"outside_sandbox": True}}, False)


def test_a_subagent_that_cannot_be_told_the_reason_is_declined_and_its_parent_is_told():
    server = asking()
    server.request(7, APPROVE_COMMAND, threadId="subagent", itemId="a", command="ls")
    server.rule(Deny("QUINCE", by_person=True))
    server.respond("thread/inject_items", error="no direct input")
    assert [sent["params"]["threadId"] for sent in server.sent("thread/inject_items")] == ["subagent", "main"]
    assert server.respond("thread/inject_items") == [Send({"id": 7, "result": {"decision": "decline"}})]


@pytest.mark.parametrize("names", [[], ["a-b", "a.b"]])
def test_an_mcp_tool_whose_name_is_in_doubt_is_denied(names):
    (server := asking()).hook("a", "mcp__a_b__ping")
    server.respond(
        "mcpServerStatus/list", {"data": [{"name": name, "tools": {"": {"name": "ping"}}} for name in names]}
    )
    assert (server.of(AskGate), "cannot tell" in server.of(Send)[-1].line["result"]["denial"]) == ([], True)


@pytest.mark.parametrize("why", ["the turn ends", "the hook gives up"])
def test_a_subagents_call_that_is_dropped_while_its_mcp_tool_is_looked_up_gives_a_warning(why):
    (server := asking()).hook("a", "mcp__a__ping", agent_id="subagent")
    server.complete() if why == "the turn ends" else server.notify("serverRequest/resolved", requestId="hook-a")
    server.respond("mcpServerStatus/list", {"data": [{"name": "a", "tools": {"": {"name": "ping"}}}]})
    assert (server.of(AskGate), [one.code for one in server.protocol.notices]) == ([], ["tool_denied"])


def test_without_waiting_every_request_of_the_servers_is_turned_down():
    server = Server().begin()
    for method in (APPROVE_COMMAND, "item/tool/requestUserInput"):
        assert "error" in server.request(7, method)[0].line
    assert server.request(7, "mcpServer/elicitation/request")[0].line["result"] == {"action": "cancel"}


def steer_and_answer(server):
    server.do(server.protocol.steer(STEER))
    server.respond("turn/steer")


def steer_to_the_end(server):
    steer_and_answer(server)
    server.notify("item/completed", item={"type": "userMessage", "clientId": STEER.id})
    server.notify("item/completed", item={"type": "agentMessage"})


LOOSE_ENDS = {
    "a goal": lambda server: server.notify("thread/goal/updated"),
    "an MCP server": lambda server: server.notify("mcpServer/startupStatus/updated"),
    "a subagent": lambda server: server.notify("turn/started", threadId="subagent"),
    "a command": lambda server: server.notify("item/started", item={"type": "commandExecution", "id": "a"}),
    "a question": lambda server: server.hook("a"),
    "a warning": lambda server: server.notify("configWarning", summary="a key is ignored"),
    "a sandbox that failed": lambda server: server.protocol.receive_stderr(b"bwrap: no permissions\n"),
    "a message that is held": steer_and_answer,
    "an interrupt": lambda server: server.do(server.protocol.interrupt()),
}


@pytest.mark.parametrize("what", [None, *LOOSE_ENDS])
def test_a_server_stays_only_if_nothing_of_its_turn_could_reach_the_next(what):
    server = Server(may_stay=True, is_gated=True).begin()
    LOOSE_ENDS.get(what, steer_to_the_end)(server)
    last = server.complete()[-1]
    assert (server.protocol.reusable, isinstance(last, Finished), not server.of(SendAndClose)) == (what is None,) * 3


def test_a_warm_turn_does_not_count_the_last_turns_call_again():
    counts = {"tokenUsage": {"total": {"inputTokens": 100}, "last": {"inputTokens": 100}}}
    (server := Server(may_stay=True).begin()).notify("thread/tokenUsage/updated", **counts)
    server.complete()
    server.protocol = WarmProtocol(turn := resolved(native_id="main"), server.protocol._launch, server.protocol)
    server.do(server.protocol.start())
    assert server.respond("skills/extraRoots/set") == [Ready()]
    server.do(server.protocol.prompt(turn))
    server.notify("turn/started", turn={"id": "next"})
    server.notify("thread/tokenUsage/updated", **counts)  # Codex repeats them after some errors.
    assert len(server.of(Spent)) == 1


METHODS = st.sampled_from(
    [
        *("item/started", "item/completed", "turn/completed", "turn/plan/updated", "hook/completed", "error", None),
        *(gate.ASKS, APPROVE_COMMAND, "item/fileChange/requestApproval", "mcpServer/elicitation/request"),
    ]
)
WORDS = st.sampled_from(["fileChange", "mcpToolCall", "collabAgentToolCall", "webSearch", "Bash", "apply_patch", "\0"])
KEYS = st.sampled_from(["type", "id", "changes", "kind", "result", "error", "tool", "action", "status", "command"])
JUNK = st.recursive(
    st.none() | st.integers() | WORDS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6
)
PARAMS = st.dictionaries(st.sampled_from(["item", "turn", "plan", "run", "tool_name", "tool_input", "cwd"]), JUNK)


@settings(derandomize=True, deadline=None, database=None, max_examples=examples())
@given(st.lists(st.fixed_dictionaries({"method": METHODS, "params": PARAMS | JUNK}, optional={"id": JUNK}), max_size=5))
def test_no_shape_of_line_fails_the_protocol(lines):
    server = asking()
    for line in lines:
        server.do(server.protocol.receive(line, 0))
    for asked in server.of(AskGate):
        server.rule(Deny(""), asked)
    server.exit()
