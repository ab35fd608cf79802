"""However much is wrong with a request, finding it out is cheap, and what is said of it quotes no value."""

import json
import logging

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.harness.examples import examples
from turnpike_core.agents.claude.models import ClaudeRequest
from turnpike_core.agents.claude.options import Options, parse_options
from turnpike_core.agents.codex.contract import CodexRequest
from turnpike_core.config.settings import Settings
from turnpike_core.contract.base import MAX_ITEMS, Section
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.errors import InvalidRequest
from turnpike_core.runtime.boundaries import boundary
from turnpike_core.telemetry import logs
from turnpike_core.values import jsonio

MANY = 50_000
SECRET = "hunter2"


class Later(Section):
    """A model that asks for no limit."""

    default: dict[str, list[int]] | None = None


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (ClaudeRequest, {"messages": [{}] * MANY}),
        (ClaudeRequest, {"allowed_tools": [1] * MANY}),
        (ClaudeRequest, {"workspace": dict.fromkeys(map(str, range(MANY)), 1)}),
        (CodexRequest, {"images": [1] * MANY}),
        (Options, {"env": dict.fromkeys(map(str, range(MANY)), 1)}),
        (Options, {"systemPrompt": [1] * MANY}),
        (Options, {"agents": {"one": {"description": "", "prompt": "", "tools": [1] * MANY}}}),
        (Later, {"default": {str(n): ["x"] * 200 for n in range(200)}}),
    ],
)
def test_validation_stops_at_the_first_bad_item_of_any_collection(model, data):
    with pytest.raises(ValidationError) as raised:
        model.model_validate(data)
    assert raised.value.error_count() <= 2


def test_every_list_has_a_greatest_length():
    assert len(ClaudeRequest.parse({"allowed_tools": ["Bash"] * MAX_ITEMS}).allowed_tools) == MAX_ITEMS
    with pytest.raises(InvalidRequest, match=f"allowed_tools: .*at most {MAX_ITEMS} items"):
        ClaudeRequest.parse({"allowed_tools": ["Bash"] * (MAX_ITEMS + 1)})


@pytest.mark.parametrize(
    "options",
    [
        {"systemPrompt": {"type": SECRET}},
        {"env": {"k" * 5000 + SECRET: ""}},
        {"maxTurns": SECRET},
        {"settings": f'{{"{SECRET}":' + "[" * 100_000},
    ],
)
def test_a_refusal_names_the_field_and_quotes_no_value(options):
    with pytest.raises(InvalidRequest, match=f"options.{next(iter(options))}") as raised:
        parse_options(options)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_logged_validation_error_quotes_no_value(log_format, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    logs.configure(Settings(log_format=log_format))
    with boundary(f"reading a turn, as {log_format}"):
        try:
            TurnSpec.model_validate({"prompt": SECRET})
        except ValidationError as error:
            raise RuntimeError("wrapped") from error
    logged = capsys.readouterr().err
    assert ("TurnSpec: request: Field required" in logged, SECRET in logged) == (True, False)


def values_in(value):
    if not isinstance(value, dict | list):
        return 1
    children = [*value, *value.values()] if isinstance(value, dict) else value
    return 1 + (sum(map(values_in, children)) or 1)


tricky = st.text('\\",:[{}]aé')


@settings(derandomize=True, deadline=None, max_examples=examples())
@given(st.recursive(tricky | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(tricky, inner)))
@example(['{"a,\\' * 50_000, [{"b": ","}] * 20_000])
def test_values_are_counted_without_parsing_and_text_that_looks_like_json_is_one(value):
    assert jsonio.count_values(json.dumps(value).encode()) == values_in(value)
