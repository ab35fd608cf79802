"""What a worker meets on the wire. The stand-in bus must pass all that a real engine (`III_BIN`) passes."""

import asyncio
import contextlib
import json
import os
import uuid

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.harness import BusOptions, Fleet, eventually, scaled
from turnpike_dev.bus import StandInBus
from turnpike_dev.servers import BusServer


def unique(stem="test::f"):
    return f"{stem}-{uuid.uuid4().hex[:8]}"


class Wire:
    """A worker that writes its own frames."""

    def __init__(self, connection):
        self.connection = connection
        self.inbox = []
        self.greeting = self.take("workerregistered")
        self.id = self.greeting["worker_id"]

    def send(self, kind, **fields):
        self.connection.send(json.dumps({"type": kind, **fields}))

    def take(self, kind, **fields):
        while True:
            for frame in self.inbox:
                if ({"type": kind} | fields).items() <= frame.items():
                    self.inbox.remove(frame)
                    return frame
            self.inbox.append(json.loads(self.connection.recv(scaled(10))))

    def sync(self):
        self.send("ping")
        self.take("pong")

    def start(self, function_id, data, **fields):
        invocation_id = str(uuid.uuid4())
        self.send("invokefunction", invocation_id=invocation_id, function_id=function_id, data=data, **fields)
        return invocation_id

    def call(self, function_id, data, **fields):
        return self.take("invocationresult", invocation_id=self.start(function_id, data, **fields))

    def result(self, function_id, /, **data):
        reply = self.call(function_id, data)
        assert "error" not in reply
        return reply.get("result")

    def error(self, function_id, /, **data):
        return self.call(function_id, data)["error"]["code"]

    def announce(self, **data):
        return self.result("engine::workers::register", **data)

    def register(self, function_id=None, **fields):
        function_id = function_id or unique()
        self.send("registerfunction", id=function_id, **fields)
        self.sync()
        return function_id

    def provide(self, trigger_type, **fields):
        self.send("registertriggertype", id=trigger_type, description="d", **fields)
        self.sync()

    def bind(self, trigger_type, config, function_id="test::sink", **fields):
        binding = {"id": unique("b"), "trigger_type": trigger_type, "function_id": function_id, "config": config}
        self.send("registertrigger", **binding, **fields)
        self.sync()
        return binding

    def answer(self, call, **fields):
        self.send("invocationresult", invocation_id=call["invocation_id"], function_id=call["function_id"], **fields)


@contextlib.contextmanager
def workers(url):
    with contextlib.ExitStack() as stack:

        def join(announce=True, **announcement):
            worker = Wire(stack.enter_context(connect(url, proxy=None, max_size=None, close_timeout=1)))
            if announce:
                assert worker.announce(**{"name": unique("worker"), **announcement}) == {"success": True}
            return worker

        yield join


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("engine"))
    yield fleet.engine
    fleet.close(check=False)  # these tests send undecodable frames


@pytest.fixture
def join(engine):
    with workers(engine.url) as join:
        yield join


def test_a_call_arrives_with_its_id_metadata_and_caller(join):
    server, caller = join(), join()
    function_id = server.register()
    invocation_id = caller.start(function_id, {"a": 1}, metadata={"m": 1}, namespace="default")
    call = server.take("invokefunction", invocation_id=invocation_id)
    assert (call["data"], call["metadata"]) == ({"a": 1, "_caller_worker_id": caller.id}, {"m": 1})
    assert "namespace" not in call
    server.answer(call, result=[1])
    assert caller.take("invocationresult", invocation_id=invocation_id, function_id=function_id)["result"] == [1]


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        ({"result": None}, {}),
        ({"result": 1, "error": {"code": "c", "message": "m", "more": 1}}, {"error": {"code": "c", "message": "m"}}),
    ],
)
def test_null_results_vanish_and_errors_win_even_from_another_connection(join, sent, received):
    server, caller = join(), join()
    caller.start(server.register(), {})
    join().answer(server.take("invokefunction"), **sent)
    reply = caller.take("invocationresult")
    assert {key: reply[key] for key in ("result", "error") if key in reply} == received


def test_a_void_call_is_given_an_id(join):
    server, caller = join(), join()
    caller.send("invokefunction", function_id=server.register(), data=[1], action={"type": "void"})
    call = server.take("invokefunction")
    assert uuid.UUID(call["invocation_id"])
    assert call["data"] == [1]
    assert "action" not in call


def test_a_worker_that_leaves_fails_its_calls_and_loses_its_functions(join):
    server, caller = join(), join()
    function_id = server.register()
    caller.start(function_id, {})
    server.take("invokefunction")
    server.connection.close()
    assert caller.take("invocationresult")["error"]["code"] == "invocation_stopped"
    eventually(lambda: caller.error(function_id) == "function_not_found")


def test_registrations_wait_for_the_announce_and_land_in_its_namespace(join):
    server, caller = join(announce=False), join(namespace="blue")
    function_id = server.register()
    assert caller.error(function_id) == "function_not_found"
    server.announce(namespace="blue")
    assert caller.error(function_id) == "function_not_found"
    assert caller.call(function_id, {}, namespace=" ")["error"]["code"] == "INVALID_NAMESPACE"
    server.take("invokefunction", invocation_id=caller.start(function_id, {}, namespace="blue"))


def test_the_first_owner_keeps_a_function_until_it_lets_go(join):
    first, second, caller = join(), join(announce=False), join()
    function_id = second.register(first.register())
    second.announce()
    conflict = {"code": "FUNCTION_NAMESPACE_CONFLICT", "namespace": "default", "function_id": function_id}
    assert second.inbox == [{"type": "registrationrejected", "owner_worker_id": first.id, **conflict}]
    second.send("unregisterfunction", id=function_id)
    second.sync()
    first.take("invokefunction", invocation_id=caller.start(function_id, {}))
    first.send("unregisterfunction", id=function_id)
    first.sync()
    second.register(function_id)
    second.take("invokefunction", invocation_id=caller.start(function_id, {}))


def test_a_second_worker_of_one_name_is_turned_away(join):
    name = unique("worker")
    first, second = join(name=name), join(announce=False)
    join(name=name, namespace="elsewhere")
    second.start("engine::workers::register", {"name": name})
    second.take("registrationrejected", code="WORKER_NAMESPACE_CONFLICT", worker_name=name, owner_worker_id=first.id)
    with pytest.raises(ConnectionClosed):
        second.take("nothing")


def test_reattach_evicts_the_old_connection_only_with_its_token(join):
    old, new = join(), join(announce=False)
    function_id = old.register()
    new.send("reattach", previous_worker_id=old.id, reattach_token=str(uuid.uuid4()))
    new.sync()
    old.sync()
    new.send("reattach", previous_worker_id=old.id, reattach_token=old.greeting["reattach_token"])
    new.register(function_id)
    new.announce()
    assert new.inbox == []
    with pytest.raises(ConnectionClosed):
        old.take("nothing")


def test_bindings_are_parked_replayed_and_removed(join):
    binder, first, second, trigger_type = join(), join(), join(), unique("type")
    binding = binder.bind(trigger_type, {"session_id": "s"}, metadata={"m": 1})
    first.provide(trigger_type)
    assert first.take("registertrigger") == {"type": "registertrigger", "metadata": {"m": 1}, **binding}
    second.provide(trigger_type)
    second.take("registertrigger", **binding)
    assert first.result("engine::triggers::info", id=trigger_type)["instance_count"] == 1
    binder.connection.close()
    second.take("unregistertrigger", id=binding["id"], trigger_type=trigger_type)
    first.sync()
    assert first.inbox == []


def test_only_a_refusal_reaches_the_binder_and_the_binding_is_offered_again(join):
    binder, provider, trigger_type = join(), join(), unique("type")
    provider.provide(trigger_type)
    good, bad = binder.bind(trigger_type, {}), binder.bind(trigger_type, {})
    provider.take("registertrigger", **bad)
    provider.send("triggerregistrationresult", **good)
    provider.send("triggerregistrationresult", **bad, error={"code": "no", "message": "m"})
    refusal = binder.take("triggerregistrationresult")
    assert (refusal["id"], refusal["error"]["code"]) == (bad["id"], "no")
    assert binder.result("engine::triggers::info", id=trigger_type)["instance_count"] == 1
    provider.provide(trigger_type)
    provider.take("registertrigger", **bad)


@pytest.mark.parametrize(("sent", "forwarded"), [("blue", "blue"), (None, None), ("default", None)])
def test_a_binding_finds_its_provider_at_home_and_then_in_default(join, sent, forwarded):
    binder, fallback, home, trigger_type = join(namespace="blue"), join(), join(namespace="blue"), unique("type")
    fallback.provide(trigger_type)
    binding = binder.bind(trigger_type, {}, namespace=sent)
    assert fallback.take("registertrigger", **binding).get("namespace") == forwarded
    home.provide(trigger_type)
    home.take("registertrigger", **binding)
    fallback.take("unregistertrigger", id=binding["id"])
    home.connection.close()
    fallback.take("registertrigger", **binding)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    "fault",
    [
        {"data": float("nan")},
        {"data": "\ud800"},
        {"data": nested(127)},
        {"data": ...},
        {"invocation_id": "1"},
        {"action": {"type": "other"}},
        {"traceparent": 1},
    ],
)
def test_an_undecodable_frame_is_dropped_without_a_word(join, engine, fault):
    worker = join()
    function_id, dropped_before = worker.register(), len(engine.dropped)
    frame = {"invocation_id": str(uuid.uuid4()), "function_id": function_id, "data": 1} | fault
    worker.send("invokefunction", **{key: value for key, value in frame.items() if value is not ...})
    worker.take("invokefunction", invocation_id=worker.start(function_id, nested(126)))
    worker.sync()
    assert worker.inbox == []
    if isinstance(engine, BusServer):
        assert len(engine.dropped) == dropped_before + 1


def test_a_frame_over_16_mib_closes_the_connection(join):
    worker = join()
    assert worker.error("test::missing", text="x" * ((16 << 20) - 1000)) == "function_not_found"
    with pytest.raises(ConnectionClosed):
        worker.call("test::missing", "x" * (16 << 20))


def test_the_engine_says_what_is_registered(join):
    name = unique("worker")
    worker, without_pid = join(name=name, namespace="blue", runtime="python", pid=os.getpid()), join()
    function_id = worker.register(description="d", request_format={"type": "object"})
    hidden = worker.register(f"{function_id}-hidden", metadata={"internal": True})
    summary = {"function_id": function_id, "namespace": "blue", "worker_name": name, "description": "d"}
    assert worker.result("engine::functions::list", prefix=function_id) == {"functions": [summary]}
    assert worker.result("engine::functions::list", prefix=hidden, include_internal=True)["functions"]
    detail = summary | {"request_schema": {"type": "object"}, "registered_triggers": []}
    assert worker.result("engine::functions::info", function_id=function_id) == detail
    assert worker.error("engine::functions::info", function_id=function_id, namespace="default") == "NOT_FOUND"
    everyone = worker.result("engine::workers::list")["workers"]
    [listed] = [each for each in everyone if each["id"] in (worker.id, without_pid.id)]
    assert {"name": name, "namespace": "blue", "runtime": "python", "function_count": 2}.items() <= listed.items()
    worker.provide(name, trigger_request_format={"type": "object"})
    described = worker.result("engine::triggers::info", id=name, namespace="blue")
    assert (described["worker_name"], described["configuration_schema"]) == (name, {"type": "object"})
    assert worker.error("engine::triggers::info", id=name) == "NOT_FOUND"


def test_streams_keep_items_in_order_and_fire_their_trigger(join):
    worker, group = join(), {"stream_name": unique("stream"), "group_id": "g"}
    worker.bind("stream", group | {"item_id": "z"}, worker.register())
    for number, item_id in enumerate("zyxwvu"):
        assert worker.result("stream::set", **group, item_id=item_id, data=number)["old_value"] is None
    event = worker.take("invokefunction")["data"]
    assert event.pop("timestamp") > 0
    place = {"streamName": group["stream_name"], "groupId": "g", "id": "z"}
    assert event == {"type": "stream", **place, "event": {"type": "create", "data": 0}}
    assert worker.result("stream::set", **group, item_id="z", data=9) == {"old_value": 0, "new_value": 9}
    assert worker.take("invokefunction")["data"]["event"] == {"type": "update", "data": 9}
    assert worker.result("stream::list", **group) == [9, 1, 2, 3, 4, 5]
    assert worker.error("stream::set", **group) == "deserialization_error"


def test_state_is_set_read_and_deleted(join):
    worker, entry = join(), {"scope": unique("scope"), "key": "k"}
    assert worker.result("state::set", **entry, value={"a": 1}) == {"old_value": None, "new_value": {"a": 1}}
    assert worker.result("state::get", **entry) == {"a": 1}
    assert worker.result("state::list", scope=entry["scope"]) == [{"a": 1}]
    assert worker.result("state::delete", **entry) == {"a": 1}
    assert worker.result("state::get", **entry) is None


def test_configuration_is_validated_expanded_and_announced(join):
    worker, config_id = join(), unique("config")
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    entry = {"id": config_id, "name": "n", "description": "d", "schema": schema}
    worker.bind("configuration", {"configuration_id": config_id}, worker.register())
    assert worker.error("configuration::get", id=config_id) == "NOT_FOUND"
    assert worker.error("configuration::set", id=config_id, value={}) == "NOT_REGISTERED"
    assert worker.error("configuration::register", **entry | {"id": "No"}) == "INVALID_ID"
    assert worker.result("configuration::register", **entry, initial_value={"n": 1}) == entry | {"value": {"n": 1}}
    assert worker.take("invokefunction")["data"]["event_type"] == "configuration:registered"
    assert worker.error("configuration::set", id=config_id, value={"n": "one"}) == "SCHEMA_INVALID"

    template = {"n": "${NOT_SET_ANYWHERE:2}"}
    worker.result("configuration::set", id=config_id, value=template)
    change = {"event_type": "configuration:updated", "old_value": {"n": 1}, "new_value": {"n": 2}}
    assert worker.take("invokefunction")["data"] == {"type": "configuration", **entry, **change}
    assert worker.result("configuration::get", id=config_id) == {"id": config_id, "value": {"n": 2}}
    assert worker.result("configuration::get", id=config_id, raw=True)["value"] == template
    assert worker.result("configuration::register", **entry)["value"] == template
    assert worker.result("configuration::register", **entry, initial_value={"n": 3})["value"] == {"n": 3}


def test_ensure_came_after_this_version(join):
    assert join().error("configuration::ensure") == "function_not_found"


async def on_stand_in(options, story):
    """Other engines than the one at hand, which only the stand-in can play."""

    def run(url):
        with workers(url) as join:
            story(join)

    async with StandInBus(options) as bus:
        await asyncio.to_thread(run, bus.url)


async def test_on_old_engines_the_last_worker_takes_a_function_for_good():
    def story(join):
        first, second = join(name="same"), join(name="same")
        function_id = second.register(first.register())
        second.take("invokefunction", invocation_id=first.start(function_id, {}))
        second.connection.close()
        first.take("invocationresult")
        assert first.error(function_id) == "function_not_found"

    await on_stand_in(BusOptions(last_wins=True), story)


async def test_switches_take_functions_away_and_add_them():
    def story(join):
        worker = join()
        assert worker.greeting["features"] == ["observe.v1"]
        assert worker.error("stream::set") == worker.error("state::get") == "function_not_found"
        entry = {"id": "c", "name": "n", "description": "d", "schema": {}}
        assert [worker.result("configuration::ensure", **entry, initial_value=n)["value"] for n in (1, 2)] == [1, 1]

    await on_stand_in(BusOptions(streams=False, state=False, ensure=True, features=("observe.v1",)), story)


async def test_calls_overtake_each_other_when_asked_to():
    def story(join):
        worker = join()
        function_id = worker.register()
        for number in range(200):
            worker.start(function_id, number)
        arrived = [worker.take("invokefunction")["data"] for _ in range(200)]
        assert arrived != sorted(arrived) == list(range(200))

    await on_stand_in(BusOptions(reorder=True), story)
