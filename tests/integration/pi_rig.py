"""The rig for pi."""

import pytest

from tests.harness.agents import AgentRig

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="


@pytest.fixture
async def rig(tmp_path, model):
    async with AgentRig.open("pi", tmp_path, model) as rig:
        yield rig


def codes(ending):
    return [warning.code for warning in ending.outcome.warnings]
