"""A retry joins its turn only if its relay gives the request the same fingerprint as the released one did."""

import pytest

from turnpike_core.agents import AGENTS
from turnpike_relay.admission import fingerprint


@pytest.mark.parametrize(
    ("agent", "fields", "released"),
    [
        ("claude", {"options": {"env": {"B": "1", "A": None}}, "workspace": {"setup": "make"}}, "b7d793bdcf19a24a"),
        ("claude", {"options": {}}, "1b023243200f4fd2"),
        ("codex", {"output_schema": {"b": [1.0], "a": {}}, "codex_config": {}}, "311aa782e93f230a"),
    ],
)
def test_a_request_has_its_released_fingerprint(agent, fields, released):
    assert fingerprint(AGENTS[agent].contract.request_model.parse(fields), "hi").startswith(released)
