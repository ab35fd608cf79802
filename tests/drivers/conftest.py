"""Each test here runs once for every listed agent, on that agent's real CLI, against the scripted model."""

import pytest

from tests.harness.agents import AgentRig
from tests.harness.sessions import MAY_RUN_COMMANDS
from turnpike_core.agents import AGENTS


class Rig(AgentRig):
    @property
    def contract(self):
        return AGENTS[self.name].contract

    def resolve(self, prompt="hi", *, request=None, **fields):
        return super().resolve(prompt, request=MAY_RUN_COMMANDS | (request or {}), **fields)


@pytest.fixture(
    params=[pytest.param(name, marks=[] if e.is_packaged else pytest.mark.tools) for name, e in AGENTS.items()]
)
async def rig(request, tmp_path, model):
    async with Rig.open(request.param, tmp_path, model) as rig:
        yield rig
