"""The schemas that the relay publishes for its replies, which are made from the replies' types."""

from unittest import mock

import jsonschema
import pytest

from turnpike_core.agents import AGENTS
from turnpike_core.contract.turns import Outcome, Record, TurnWarning
from turnpike_relay.api.functions import agent_functions


@pytest.fixture(params=AGENTS)
def contract(request):
    return AGENTS[request.param].contract


@pytest.fixture
def published(contract):
    functions = agent_functions(contract, *[mock.Mock()] * 5, int)
    return {function.id.partition("::")[2]: function.response_format for function in functions}


def test_every_field_of_every_reply_has_a_type_and_a_description(published):
    fields = {(verb, name): field for verb, reply in published.items() for name, field in reply["properties"].items()}
    assert fields["stop", "reason"] == {"type": ["string", "null"], "description": "Why not."}
    assert [name for name, field in fields.items() if field.keys() != {"type", "description"}] == []


def test_the_schema_of_run_has_every_field_of_the_fullest_reply(contract, published):
    outcome = Outcome(error_code="code", ended_commands=["sleep"], warnings=[TurnWarning(code="code", message="text")])
    outcome = outcome.replace(extra={"check": {"exit_code": 0, "output": ""}})
    reply = contract.reply("turn", outcome, Record(session_id="session", native_id="own", cost_usd=0.5))
    jsonschema.validate(reply, published["run"])
    assert reply.keys() == published["run"]["properties"].keys() - {"handler", "busy", "reason"}
