"""Engines that the stand-in bus cannot play: slow, forbidding, forgetful, or too old for a configuration worker."""

from types import SimpleNamespace
from unittest import mock

import pytest

from turnpike_core.contract.claude import ClaudeConfig
from turnpike_relay.engine import EngineError
from turnpike_relay.live_config import LiveConfig

SEED = ClaudeConfig(claude_executable="from the file")
GATED = {"value": {"approval_gate": True}}


async def load(last_good=None, **answers):
    """Load from an engine that gives these answers in turn, by verb, and has no other functions."""
    registered = []

    async def call(function_id, data, seconds):
        verb = function_id.removeprefix("configuration::")
        registered.extend([data] * (verb == "register"))
        answer = answers[verb].pop(0) if verb in answers else EngineError("function_not_found", "")
        if isinstance(answer, Exception):
            raise answer
        return answer

    store = mock.AsyncMock()
    store.fleet.saved_configs.return_value = {"claude": last_good}
    config = LiveConfig(store, "claude", "claude-code", "Claude Code", SEED)
    await config.load(SimpleNamespace(call=call))
    return SimpleNamespace(value=config.value, registered=registered)


async def test_a_slow_engine_is_waited_for_since_its_answer_may_switch_the_gate_on():
    assert (await load(ensure=[TimeoutError()], get=[TimeoutError(), TimeoutError(), GATED])).value.approval_gate


async def test_without_a_configuration_worker_the_file_decides():
    assert (await load({"claude_executable": "an earlier file"})).value == SEED


@pytest.mark.parametrize("last_good", [None, GATED["value"]])
async def test_a_refusal_leaves_the_last_good_value_or_else_the_file(last_good, caplog):
    forbidden = EngineError("FORBIDDEN", "not for this token")
    assert (await load(last_good, ensure=[forbidden], get=[forbidden])).value == SEED.model_copy(update=last_good)
    assert "cannot be read (FORBIDDEN: not for this token)" in caplog.text


async def test_a_schema_that_the_engine_lost_is_given_again_without_a_value():
    assert (await load(ensure=[{}], schema=[{"schema": {"type": "object"}}], get=[GATED])).registered == []
    (entry,) = (await load(ensure=[{}], schema=[{"schema": None}], register=[{}], get=[GATED])).registered
    assert ("approval_gate" in entry["schema"]["properties"], "initial_value" in entry) == (True, False)
