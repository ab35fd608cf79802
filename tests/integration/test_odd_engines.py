"""An engine, or a worker behind it, that says nothing, stops reading, or says what makes no sense."""

import asyncio
import json
from contextlib import suppress
from unittest import mock

import pytest
from websockets.exceptions import ConnectionClosed

from tests.harness.scripted_engine import MAX_VALUES, joined
from tests.harness.waiting import until
from turnpike_core.agents.claude.contract import CONTRACT as CLAUDE
from turnpike_core.config.settings import Settings
from turnpike_core.contract.gate import UNREACHABLE
from turnpike_core.contract.requests import RunRequest
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.engine import Disconnected, EngineError, Function, Neighbour, wire
from turnpike_core.store.turns import NewTurn
from turnpike_core.values.units import MiB
from turnpike_relay import gate, iii_context
from turnpike_relay.ownership import Ownership
from turnpike_relay.sinks.bindings import FeedTrigger
from turnpike_relay.sinks.console import ConsoleSink

JUNK = [
    "not json",
    b"\xff\xfe",
    "[]",
    "null",
    "{}",
    "[" * 900,
    json.dumps([[]] * 5000),
    '{"type": ["pong"]}',
    '{"type": "pong"}',
    '{"type": "invokefunction"}',
    '{"type": "invokefunction", "function_id": [], "invocation_id": {"a": 1}}',
    '{"type": "invokefunction", "function_id": "echo", "invocation_id": "cut", "data": {"a"',
    '{"type": "invokefunction", "function_id": "unknown", "invocation_id": "unknown", "data": {}}',
    '{"type": "invocationresult", "invocation_id": []}',
    '{"type": "registertrigger", "trigger_type": "claude::raw-event", "id": [], "function_id": "f"}',
    '{"type": "unregistertrigger", "id": {}}',
    '{"type": "workerregistered", "features": 7}',
    '{"type": "registrationrejected"}',
    '{"type": "registrationrejected", "owner_worker_id": ""}',
    '{"type": "functionregistered", "id": "echo", "revision": 1, "observers": [7, {}, {"id": []}]}',
    '{"type": "functionregistered", "id": {}, "observers": 7}',
    '{"type": "observeradded", "function_id": "echo", "revision": "x", "observer": {"id": "o"}}',
    '{"type": "observerremoved"}',
    '{"type": "observerstatechanged", "id": 7}',
    '{"type": "error", "error": 7}',
]


async def test_a_junk_frame_costs_that_frame():
    async def echo(call):
        return call.data

    async with joined() as bus:
        await bus.link.register([Function("echo", "", echo)])
        await bus.link.provide([FeedTrigger("claude", "raw", 1)])
        for frame in (*JUNK, '{"data": 7, "invocation_id": "last", "function_id": "echo", "type": "invokefunction"}'):
            await bus.engine.socket.send(frame)
        await until(lambda: bus.engine.received[-1].get("invocation_id") == "last")
        answers = [frame for frame in bus.engine.received if frame["type"] == "invocationresult"]
        said = [answer.get("result") or answer["error"]["code"] for answer in answers]
        assert said == ["invocation_failed", "function_not_found", 7]


@pytest.mark.parametrize(
    ("answer", "code"),
    [({"error": "text"}, ""), ({"error": {"code": 7}}, "7"), ({"result": [{}] * MAX_VALUES}, "payload_too_large")],
)
async def test_an_odd_or_huge_answer_fails_its_call_alone(answer, code):
    async with joined({"odd": [answer, {"result": "," * 10 * MAX_VALUES}]}) as bus:
        with pytest.raises(EngineError) as raised:
            await bus.link.call("odd", {}, seconds=30)
        assert raised.value.code == code
        assert await bus.link.call("odd", {}, seconds=30) == "," * 10 * MAX_VALUES


@pytest.mark.parametrize("talks", [False, True])
async def test_an_engine_that_answers_no_ping_is_left(talks, monkeypatch):
    async def talk():
        with suppress(ConnectionClosed):
            while talks:
                await bus.engine.socket.send('{"type": "news"}')
                await asyncio.sleep(0.005)

    monkeypatch.setattr(wire, "PING_SECONDS", 0.01)
    async with joined() as bus:
        monkeypatch.setattr(wire, "SILENCE_SECONDS", 0.05)
        bus.engine.pongs = False
        bus.start("talking", talk())
        for work in (bus.link.barrier(), bus.link.failure()):
            with pytest.raises(Disconnected, match="did not answer a ping"):
                await work


async def test_an_engine_that_stops_reading_is_written_one_frame_and_then_left(monkeypatch):
    async with joined() as bus:
        bus.engine.socket.transport.pause_reading()
        for _ in range(8):
            with pytest.raises(TimeoutError):
                await bus.link.call("stream::set", {"data": "x" * 8 * MiB}, seconds=0.01)
        assert bus.link._wire._socket.transport.get_write_buffer_size() < 9 * MiB
        monkeypatch.setattr(wire, "PING_SECONDS", 0.01)
        monkeypatch.setattr(wire, "SILENCE_SECONDS", 0.05)
        bus.start("watching sooner", bus.link._wire.watch())
        with pytest.raises(Disconnected, match="did not answer a ping"):
            await bus.link.call("stream::set", {}, seconds=None)
        bus.engine.socket.transport.abort()


async def test_an_engine_that_does_not_answer_the_announce_is_joined(monkeypatch):
    monkeypatch.setattr("turnpike_core.engine.link._ANNOUNCE_SECONDS", 0.01)
    async with joined({"engine::workers::register": [], "echo": [{"result": 7}]}) as bus:
        assert await bus.link.call("echo", {}, seconds=30) == 7


async def test_a_mute_neighbour_is_left_alone_for_a_while_and_one_lost_answer_skips_nothing_else():
    async with joined() as bus:
        streams = Neighbour(bus.link, "stream", seconds=0.2)
        await asyncio.gather(*(streams.tell("set", {}) for _ in range(10)))
        assert streams.expected
        for _ in range(50):
            await streams.tell("set", {})
        assert (streams.expected, bus.engine.calls("stream::set")) == (False, 12)
        await until(lambda: streams.expected)


async def test_turns_that_wait_to_be_shown_to_a_mute_console_are_bounded(caplog):
    async with joined() as bus:
        console, before = ConsoleSink(bus.link, None, CLAUDE, mirror=False), len(asyncio.all_tasks())
        request, spec = RunRequest(parent_session_id="parent"), TurnSpec(prompt="x" * MiB, request={})
        for number in range(1000):
            console.admitted(NewTurn("claude", str(number), "turn", "", request, spec))
        assert 0 < len(asyncio.all_tasks()) - before <= 32
        assert caplog.text.count("too far behind") == 1
        await console.close()


@pytest.mark.parametrize("listed", [7, {"functions": 7}, {"functions": [7, {}, {"function_id": []}]}, [{}] * 5000])
async def test_an_odd_list_of_functions_keeps_no_id_from_being_taken(listed):
    async with joined({"engine::functions::list": [{"result": listed}]}) as bus:
        await Ownership(bus.link, bus.settings).take("ours", [Function("ours", "", None)])
        assert "registerfunction" in [frame["type"] for frame in bus.engine.received]


async def test_a_list_of_functions_that_never_comes_keeps_no_id_from_being_taken(monkeypatch):
    monkeypatch.setattr("turnpike_relay.ownership._LIST_SECONDS", 0.01)
    async with joined() as bus:
        await Ownership(bus.link, bus.settings).take("ours", [Function("ours", "", None)])
        assert "registerfunction" in [frame["type"] for frame in bus.engine.received]


@pytest.mark.parametrize("later", [{"error": {"code": "broken"}}, {"result": {"body": "x" * 2 * MiB}}])
async def test_the_directorys_last_text_stays_when_it_gives_no_usable_one(later, monkeypatch):
    monkeypatch.setattr(iii_context, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(iii_context, "_WAIT_SECONDS", 60)
    answers = {"directory::skills::index": [{"result": {"body": "SKILLS"}}, later]}
    async with joined(answers | {"directory::system-prompts::get": [{"result": [7]}, {"result": {"body": 7}}]}) as bus:
        context = iii_context.IiiContext(bus.link, bus.settings)
        bus.start("fetching", context.run())
        first = await context.text()
        assert ("SKILLS" in first, "# iii runtime" in first, await context.text()) == (True, True, first)
        assert bus.engine.calls("directory::skills::index") == 2


@pytest.mark.parametrize(
    ("question", "answers", "denial"),
    [
        (b"not json", [], UNREACHABLE),
        (b'{"args": 7}', [], UNREACHABLE),
        (b"{}", [], UNREACHABLE),
        (b"{}", [{"result": {"decision": ["allow"]}}], "denied by approval gate (['allow'])"),
        (b"{}", [{"result": {"decision": "allow", "more": [0] * 5000}}], UNREACHABLE),
    ],
)
async def test_the_gate_denies_when_question_or_answer_is_junk_or_missing(question, answers, denial, monkeypatch):
    if not answers:
        monkeypatch.setattr(gate, "POLICY_SECONDS", 0.01)
    async with joined({"policy::check_permissions": answers}) as bus:
        policy = gate.Policy(None, Settings(gate_function="policy::check_permissions"))
        bus.start("gate", gate.serve_gate(bus.link, None, broker := mock.AsyncMock(), policy))
        (answer,) = (await until(lambda: broker.answer_gate.call_args)).args
        assert json.loads(await answer(question)) == {"denial": denial, "needs_approval": False}


async def test_every_call_of_a_burst_is_answered_after_a_large_reply_has_filled_the_socket(monkeypatch):
    async def large(call):
        return "x" * 8 * MiB

    def send_calls(function_id, count):
        frame = json.dumps({"type": "invokefunction", "invocation_id": "i" * 50, "function_id": function_id}).encode()
        for _ in range(count):
            bus.engine.socket.protocol.send_text(frame)
        bus.engine.socket.transport.write(b"".join(bus.engine.socket.protocol.data_to_send()))

    monkeypatch.setattr("turnpike_core.engine.calls._MAX_UNSENT", 5000)
    async with joined() as bus:
        await bus.link.register([Function("large", "", large)])
        bus.engine.socket.transport.pause_reading()
        send_calls("large", 1)
        send_calls("small", 100)
        await until(lambda: len(bus.link._answering.tasks) == 101)
        bus.engine.socket.transport.resume_reading()
        await until(lambda: bus.engine.calls("large"))
        send_calls("small", 8000)
        await until(lambda: bus.engine.calls("small") == 8100)
