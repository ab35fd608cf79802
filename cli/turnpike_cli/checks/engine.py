"""The engine, and who serves the agents on it."""

from collections.abc import Collection, Iterator

from turnpike_cli.caller import CallFailed, open_bus
from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.events import feed_function
from turnpike_core.engine import Disconnected, EngineError
from turnpike_core.engine.observers import observes
from turnpike_core.net.urls import without_credentials
from turnpike_core.queries.findings import ANSWER_SECONDS, Finding, fault, ok, warning
from turnpike_core.values.jsonio import JsonObject


async def check(settings: Settings) -> tuple[list[Finding], Collection[str]]:
    """The findings, and the ids of the functions in our namespace."""
    address = without_credentials(settings.engine_url)
    try:
        async with open_bus(settings, "start the engine or `turnpike dev`, or correct III_URL") as link:
            listing = await link.call("engine::functions::list", {"include_internal": True}, seconds=ANSWER_SECONDS)
            features = link.features
    except (Disconnected, CallFailed) as error:
        return [fault("engine", str(error))], ()
    except (EngineError, TimeoutError) as error:
        cause = str(error) or "no answer"
        return [fault("engine", f"{address} does not list its functions: {cause}", "check what III_TOKEN may do")], ()
    return list(judge(settings, features, listing["functions"])), _served(settings, listing["functions"])


def _served(settings: Settings, functions: list[JsonObject]) -> dict[str, JsonObject]:
    namespace = settings.namespace or "default"
    return {found["function_id"]: found for found in functions if found.get("namespace", "default") == namespace}


def judge(settings: Settings, features: list[str], functions: list[JsonObject]) -> Iterator[Finding]:
    namespace = settings.namespace or "default"
    events = "observers (0.26 or later)" if observes(features) else "trigger types (before 0.26)"
    yield ok("engine", f"{without_credentials(settings.engine_url)}, namespace {namespace}, events by {events}")
    served = _served(settings, functions)
    runs = {agent: served.get(f"{agent}::run", {}) for agent in settings.agents}
    ours = {agent for agent, run in runs.items() if (run.get("metadata") or {}).get("turnpike") == settings.prefix}
    # The operator may mean to serve only some agents, so a missing agent is a fault only if the settings name it.
    level = warning if ours and "agents" not in settings.model_fields_set else fault
    for agent, function in runs.items():
        if not function:
            start = "start `turnpike relay` with this III_URL and III_NAMESPACE"
            yield level("engine", f"nobody serves {agent}::run", "add it to the relay's `agents`" if ours else start)
        elif agent not in ours:
            problem = f"{agent}::run belongs to {function.get('worker_name') or 'another worker'}"
            remedy = (
                f"stop that {AGENTS[agent].contract.worker} worker, or check TURNPIKE_PREFIX if it is a Turnpike relay"
            )
            yield level("engine", problem, remedy)
        elif observes(features) and (feed := feed_function(agent, "agent")) not in served:
            problem = f"nobody hosts {feed}, so observers get no events and acp does not prompt"
            yield warning(
                "engine", problem, "upgrade the relay, let III_TOKEN call the feed, or see the relay's /readyz"
            )
