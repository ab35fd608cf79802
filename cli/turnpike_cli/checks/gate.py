"""Whether the approval gate has a policy to ask, and which served agents it does not cover."""

from collections.abc import Collection, Iterator, Mapping

from turnpike_cli.checks.finding import Finding, ok, warning
from turnpike_core.agents import AGENTS
from turnpike_core.values.jsonio import JsonObject

_POLICY = "policy::check_permissions"


def judge(configs: Mapping[str, JsonObject], functions: Collection[str]) -> Iterator[Finding]:
    """`configs` are the live configurations in force, and `functions` the ids in the relay's namespace."""
    served = [agent for agent in AGENTS if f"{agent}::run" in functions]
    gated = [agent for agent in served if configs.get(agent, {}).get("approval_gate")]
    if not gated:
        return
    if _POLICY in functions:
        yield ok("gate", f"{_POLICY} is asked about each {' and '.join(gated)} tool call")
    else:
        problem = f"it is on, and nobody serves {_POLICY}, so every tool call is denied"
        yield warning("gate", problem, "start the policy worker in the relay's namespace")
    for agent in (agent for agent in served if agent not in gated):
        problem = f"{agent} is not gated: whoever can call {agent}::run can run commands that the policy never sees"
        yield warning("gate", problem, f"leave {agent} out of the relay's `agents`, or deny callers {agent}::*")
