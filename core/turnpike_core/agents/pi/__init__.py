"""pi's entry in the list of agents."""

import json

from turnpike_core.agents.entry import AgentEntry, ScriptedRun


def _scripted_environment(run: ScriptedRun) -> dict[str, str]:
    # pi offers every provider whose key is in its environment, and the other agents' keys are there too.
    providers = {"anthropic": {"baseUrl": run.model_url}, "openai": {"baseUrl": f"{run.model_url}/v1"}}
    settings = {
        "defaultProvider": "anthropic",
        "cacheWarming": "off",
        "retry": {"maxRetries": run.retries, "baseDelayMs": 10},
    }
    (run.home / "models.json").write_text(json.dumps({"providers": providers}))
    (run.home / "settings.json").write_text(json.dumps(settings))
    return {"ANTHROPIC_API_KEY": run.api_key, "PI_OFFLINE": "1"}


ENTRY = AgentEntry(
    name="pi",
    is_packaged=False,
    can_be_gated=True,
    executable_help="The pi CLI that this handler runs, in place of `pi` on `PATH`.",
    home_variable="PI_CODING_AGENT_DIR",
    default_home=".pi/agent",
    project_configuration=(".pi", ".agents", "AGENTS.md", "AGENTS.override.md"),
    scripted_environment=_scripted_environment,
    scripted_keys=("defaults.model", "defaults.thinking_level", "defaults.cwd", "defaults.tools"),
)
