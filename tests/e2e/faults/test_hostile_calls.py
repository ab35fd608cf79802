"""No call, and no flood of calls, ends the relay or fills its memory."""

import time
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.chaos.deployment import gauge
from tests.floods import kinds
from tests.floods.rig import MAX_RSS_MB, measure
from tests.harness import InvocationError, scaled
from tests.harness.engine import III_BIN
from tests.harness.examples import examples
from tests.harness.faults import site_fixtures
from tests.harness.sessions import refused
from turnpike_core import errors
from turnpike_core.agents.claude.options import HONOURED
from turnpike_core.values.units import MiB

pytestmark = pytest.mark.xdist_group("hostile-calls")

# With no handler, so that whatever is admitted runs nowhere, and soon ends as `no_handler`.
module_fleet, site = site_fixtures(lambda fleet: fleet.add_relay(queue_seconds=0.01), redis_config="appendonly no")

REFUSALS = {kind.code for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.Refused)}

texts = st.text(max_size=20) | st.sampled_from(["", "\0", "{", "data:", "a://[", "/" * 5000, "9" * 5000, "é" * 200_000])
numbers = st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False)
oversized = st.sampled_from([[{}] * 20_000, dict.fromkeys(map(str, range(2000))), [[[[[[[[0]]]]]]]]])
keys = st.text(max_size=5) | st.sampled_from(["type", "role", "content", "text", "command", *HONOURED])
anything = st.recursive(
    st.none() | st.booleans() | numbers | texts | oversized,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)


def shaped_like(schema):
    """Mostly of the published type, so that a request gets past its first check."""
    if "properties" in schema:
        fields = {name: shaped_like(field) for name, field in schema["properties"].items()}
        needed = {name: fields[name] for name in (*schema.get("required", ()), *({"prompt"} & fields.keys()))}
        others = st.lists(st.sampled_from(sorted(fields)), max_size=2)
        return others.flatmap(lambda names: st.fixed_dictionaries(needed | {name: fields[name] for name in names}))
    by_type = {
        "string": texts,
        "integer": numbers,
        "number": numbers,
        "object": st.dictionaries(keys, anything, max_size=2),
    }
    kind = next(iter(schema["type"])) if isinstance(schema.get("type"), list) else schema.get("type")
    fitting = st.lists(shaped_like(schema["items"]), max_size=2) if kind == "array" else by_type.get(kind, anything)
    fitting = st.sampled_from(schema["enum"]) if "enum" in schema else fitting
    return st.integers(0, 3).flatmap(lambda number: anything if number == 3 else fitting)


def drawn(strategy, count):
    found = []

    @settings(derandomize=True, deadline=None, max_examples=count, suppress_health_check=list(HealthCheck))
    @given(strategy)
    def draw(example):
        found.append(example)

    draw()
    return found


def registered(caller):
    """The request schema of every function that the relay has registered."""
    listed = caller.call("engine::functions::list", {"include_internal": True})["functions"]
    ours = sorted(found["function_id"] for found in listed if "turnpike" in (found.get("metadata") or {}))
    assert {"claude::run", "codex::on-config-change", "turnpike::fleet"} <= set(ours)
    return {name: caller.call("engine::functions::info", {"function_id": name}).get("request_schema") for name in ours}


def outcome(call):
    try:
        call.result()
    except InvocationError as error:
        return error.code
    return "reply"


def test_every_function_answers_any_request_with_a_reply_or_a_named_refusal(site):
    (relay,), outcomes = site.fleet.relays, set()
    for function_id, schema in registered(site.caller).items():
        requests = drawn(shaped_like(schema or {}), examples(25, least=8)) + drawn(anything, 5)
        for request, call in [(request, site.caller.call_later(function_id, request)) for request in requests]:
            outcomes.add(found := outcome(call))
            assert found in {"reply", *REFUSALS}, f"{function_id} {request!r:.500}"
    assert {"reply", "invocation_failed", "unknown_session"} <= outcomes
    assert (relay.running, "Traceback" in relay.log) == (True, False)


def test_every_text_field_but_those_for_the_model_has_a_limit_of_its_own(site):
    for_the_model, text = {"prompt", "task", "system_prompt", "append_system_prompt"}, "x" * 4 * MiB
    tried = set()
    for function_id, schema in registered(site.caller).items():
        for name, field in (schema or {}).get("properties", {}).items():
            # `run` and `start` share their fields, and so do the agents' other functions.
            kind = name, function_id.partition("::")[2] if name == "session_id" else None
            if "string" in field.get("type", ()) and name not in for_the_model and kind not in tried:
                tried.add(kind)
                request = {"prompt": "hi", "task": "hi", "session_id": "s", "turn_id": "t", name: text}
                with pytest.raises(InvocationError, match=name) as raised:
                    site.caller.call(function_id, request)
                assert raised.value.code in ("invocation_failed", "request_too_large")
    assert {("parent_session_id", None), ("session_id", "status"), ("session_id", "stop")} <= tried


def test_millions_of_empty_messages_are_refused_at_once(site):
    request, began = {"messages": [{}] * 1_500_000}, time.monotonic()
    with refused("request_too_large", "max_request_values"):
        site.caller.call("claude::run", request)
    with refused("invocation_failed", "messages.0.role"):
        site.caller.call("claude::run", {"messages": [{}] * 400_000})
    assert time.monotonic() - began < scaled(15)  # nearly all of it is the caller's and the bus's


@pytest.mark.parametrize(
    ("flood", "calls"),
    [
        pytest.param(kinds.large_prompts, 40, id="prompts"),
        pytest.param(partial(kinds.lists, calls=40, sessions=2000), 40, id="lists"),
        pytest.param(partial(kinds.held_calls_with_a_large_outcome, count=15), 15, id="outcomes"),
    ],
)
async def test_a_flood_waits_or_is_refused_while_status_and_stop_go_on(module_fleet, flood, calls):
    before = gauge(relay := module_fleet.relays[0], "turnpike_relay_overloaded_total")
    cost = await measure(module_fleet, flood)
    assert cost.peak_mb < MAX_RSS_MB
    assert (cost.answers["ok"] > 0, cost.answers["ok"] + cost.answers["overloaded"]) == (True, calls)
    assert gauge(relay, "turnpike_relay_overloaded_total") - before == cost.answers["overloaded"]
    if not III_BIN:  # an engine's debug build takes longer to pass a flood on than the relay does to answer it
        assert cost.slowest_urgent_seconds < scaled(5)
