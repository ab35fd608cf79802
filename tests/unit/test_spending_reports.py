"""The calls that each agent's protocol reports, from its CLI's lines."""

from dataclasses import replace

from tests.harness.replay import recorded, replay, resolved
from tests.unit.codex_server import Server
from tests.unit.test_claude_protocol import CONNECTED, IDLE, TURN, started
from turnpike_core.contract.spending import Counting
from turnpike_functions.agents.opencode.progress import Progress as OpenCodeProgress
from turnpike_functions.agents.pi.progress import Progress as PiProgress
from turnpike_functions.agents.protocol import Recount, Send, SetTimer, Spent
from turnpike_functions.turn.meter import Meter


def metered(actions):
    """Each model's dollars, input and output tokens, and whether the dollars are an estimate."""
    meter = Meter(Counting(), {})
    for action in actions:
        if isinstance(action, Spent | Recount):
            meter.reported(action)
    return {
        model: (one.cost / 1e9, one.tokens["input_tokens"], one.tokens["output_tokens"], bool(one.estimated))
        for model, one in meter.reading().by_model.items()
    }


def said(message_id, model="big"):
    usage = {"input_tokens": 100, "output_tokens": 1}
    return {"type": "assistant", "message": {"id": message_id, "model": model, "usage": usage}}


def totals(**calls):
    return {model: {"inputTokens": 100 * n, "outputTokens": 10 * n, "costUSD": n} for model, n in calls.items()}


def questions(actions):
    sent = (action.line for action in actions if isinstance(action, Send))
    return [line for line in sent if line.get("request", {}).get("subtype") == "get_usage"]


def answer(actions, **calls):
    response = {"session": {"model_usage": totals(**calls)}}
    return {"type": "control_response", "response": questions(actions)[-1] | {"response": response}}


def claude(turn=TURN):
    replay(protocol := started(), [CONNECTED])
    return protocol, list(protocol.prompt(turn))


def test_claude_counts_a_message_once_and_soon_asks_what_it_cost():
    protocol, actions = claude()
    actions += replay(protocol, [said("a"), said("a")])
    assert (metered(actions), questions(actions), actions[-1]) == ({"big": (0, 100, 1, True)}, [], SetTimer(0.5))
    actions += protocol.timer_expired()
    actions += replay(protocol, [answer(actions, **{"big[1m]": 1, "small": 2})])
    assert metered(actions) == {"big": (1, 100, 10, False), "small": (2, 200, 20, False)}


def test_claude_asks_though_its_lines_never_pause():
    protocol, actions = claude()
    for at_ms in range(0, 1001, 100):
        actions += protocol.receive(said(str(at_ms)), at_ms)
    assert len(questions(actions)) == 2


def test_claude_with_a_subscription_is_asked_once_a_minute():
    protocol, actions = claude()
    actions += [*protocol.receive(said("first"), 0), *protocol.timer_expired()]
    (first := answer(actions, big=1))["response"]["response"]["rate_limits_available"] = True
    actions += protocol.receive(first, 600)
    for at_ms in range(1000, 100_000, 1000):
        actions += protocol.receive(said(str(at_ms)), at_ms)
    assert len(questions(actions)) == 2


def test_claudes_totals_may_be_ahead_of_its_lines_or_behind_them():
    protocol, actions = claude()
    actions += [*replay(protocol, [said("a")]), *protocol.timer_expired()]
    actions += replay(protocol, [answer(actions, big=2), said("b")])
    assert metered(actions) == {"big": (2, 200, 20, False)}
    actions += [*replay(protocol, [said("c")]), *protocol.timer_expired()]
    actions += replay(protocol, [answer(actions, big=2)])
    assert metered(actions) == {"big": (2, 300, 20, True)}


def test_claude_counts_nothing_of_earlier_turns_in_a_resumed_or_a_warm_process():
    protocol, actions = claude(turn := replace(TURN, native_id="planned"))
    actions += [*replay(protocol, [answer(actions, big=5), said("a")]), *protocol.timer_expired()]
    actions += replay(protocol, [answer(actions, big=6)])
    assert metered(actions) == {"big": (1, 100, 10, False)}
    result = {"type": "result", "modelUsage": totals(big=7), "model_usage_since_last_result": totals(big=2)}
    assert metered(actions + replay(protocol, [result, IDLE])) == {"big": (2, 200, 20, False)}

    actions = [*protocol.prompt(turn), *replay(protocol, [said("b")]), *protocol.timer_expired()]
    assert metered(actions + replay(protocol, [answer(actions, big=8)])) == {"big": (1, 100, 10, False)}


def test_codex_counts_its_subagents_by_their_models_and_no_count_that_it_repeats():
    def used(thread, calls):
        total, last = ({"inputTokens": 100 * n, "outputTokens": 10 * n} for n in (calls, 1))
        server.notify("thread/tokenUsage/updated", threadId=thread, tokenUsage={"total": total, "last": last})

    server = Server()
    server.respond("initialize")
    server.respond("thread/start", {"thread": {"id": "main"}, "model": "big"})
    used("main", 5)
    server.notify("turn/started", turn={"id": "turn"})
    for calls in (5, 6, 6):
        used("main", calls)
    server.notify("item/completed", item={"tool": "spawnAgent", "model": "small", "receiverThreadIds": ["fork"]})
    server.notify("turn/started", threadId="fork")
    for calls in (7, 8):
        used("fork", calls)
    assert metered(server.actions) == {"big": (0, 100, 10, True), "small": (0, 200, 20, True)}


def test_pi_counts_its_compactions():
    progress = PiProgress({}, 1)
    calls = [spent for line in recorded("pi-compacted") for spent in progress.note(line)]
    assert metered(calls) == {"claude-opus-5-5": (0.0012, 200, 20, False)}


def test_opencode_counts_its_subagents_and_takes_a_cost_of_zero_for_none():
    progress, calls = OpenCodeProgress("main", resolved()), []
    for session, model, cost in (("main", "big", 1), ("sub", "local", 0)):
        progress.note_message({"role": "assistant", "sessionID": session, "modelID": model})
        step = {"type": "step-finish", "sessionID": session, "cost": cost, "tokens": {"input": 100, "output": 10}}
        calls += progress.calls(step)
    assert metered(calls) == {"big": (1, 100, 10, False), "local": (0, 100, 10, True)}
