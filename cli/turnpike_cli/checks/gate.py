"""Whether the approval gate has a policy to ask, and which served agents it does not cover."""

from collections.abc import Collection, Iterator, Mapping

from turnpike_cli.caller import NOT_FOUND, open_bus
from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.gate import CHECK_PERMISSIONS, EVALUATE, has_had_policy
from turnpike_core.engine import Disconnected, EngineError
from turnpike_core.queries.findings import ANSWER_SECONDS, Finding, ok, warning
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list
from turnpike_core.values.text import joined


async def check(settings: Settings, configs: Mapping[str, JsonObject], functions: Collection[str]) -> list[Finding]:
    """`configs` are the saved configurations, and `functions` the ids in our namespace."""
    chosen = settings.gate_function
    falls_back = chosen == "auto" and _gated(configs, functions) and _asked(configs, functions, chosen) == EVALUATE
    return list(judge(configs, functions, chosen, await _missing_policys_answer(settings) if falls_back else NOT_FOUND))


async def _missing_policys_answer(settings: Settings) -> str:
    """Behind RBAC or middleware, the engine does not say that the function is missing, and no relay falls back."""
    try:
        async with open_bus(settings) as link:
            await link.call(CHECK_PERMISSIONS, {}, seconds=ANSWER_SECONDS, namespace=link.namespace)
    except (EngineError, Disconnected, TimeoutError) as error:
        return getattr(error, "code", "no answer")
    return "a reply"


def _gated(configs: Mapping[str, JsonObject], functions: Collection[str]) -> list[str]:
    listed = as_list(configs.get("live", {}).get("gate"))
    served = [agent for agent in AGENTS if f"{agent}::run" in functions]
    return [agent for agent in served if agent in listed or configs.get(agent, {}).get("approval_gate")]


def _candidates(configs: Mapping[str, JsonObject], chosen: str) -> list[str]:
    found_out = [CHECK_PERMISSIONS] if has_had_policy(configs) else [CHECK_PERMISSIONS, EVALUATE]
    return found_out if chosen == "auto" else [chosen]


def _asked(configs: Mapping[str, JsonObject], functions: Collection[str], chosen: str) -> str | None:
    return next((function for function in _candidates(configs, chosen) if function in functions), None)


def judge(
    configs: Mapping[str, JsonObject], functions: Collection[str], chosen: str = "auto", answer: str = NOT_FOUND
) -> Iterator[Finding]:
    """`chosen` is `gate_function`, and `answer` is what a call of the unlisted policy got."""
    served, gated = [agent for agent in AGENTS if f"{agent}::run" in functions], _gated(configs, functions)
    if not gated:
        return
    if answer != NOT_FOUND:
        problem = f"{CHECK_PERMISSIONS} is not listed, yet a call of it gets {answer}, so {EVALUATE} is never asked"
        yield warning("gate", problem, f"set gate_function to {EVALUATE}, or let III_TOKEN call the policy")
    elif asked := _asked(configs, functions, chosen):
        yield ok("gate", f"{asked} is asked about each {joined(gated)} tool call")
    else:
        problem = (
            f"it is on, and nobody serves {' or '.join(_candidates(configs, chosen))}, so every tool call is denied"
        )
        other = f", or set gate_function to {EVALUATE}" if EVALUATE in functions else ""
        yield warning("gate", problem, f"start its worker in the relay's namespace{other}")
    for agent in (agent for agent in served if agent not in gated):
        problem = f"{agent} is not gated: whoever can call {agent}::run can run commands that the policy never sees"
        remedy = f"leave {agent} out of the relay's `agents`, or deny callers {agent}::*"
        gate_it = f"add {agent} to the live setting `gate`, " if AGENTS[agent].can_be_gated else ""
        yield warning("gate", problem, gate_it + remedy)
