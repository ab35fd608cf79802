"""Codex's entry in the list of agents."""

from turnpike_core.agents.entry import AgentEntry, ScriptedRun
from turnpike_core.contract.base import Section
from turnpike_core.contract.spending import Price
from turnpike_core.values.jsonio import JsonObject


class CodexLiveKeys(Section):
    codex_config: JsonObject = {}
    """Default `codex_config`; a request's own keys win."""
    codex_prices: dict[str, Price] = {}
    """Codex's own `prices`. It reports no cost, so `max_session_cost_usd` needs one or the other."""


def _scripted_environment(run: ScriptedRun) -> dict[str, str]:
    import tomlkit  # Every process imports this module, and few of them need TOML.

    provider = {
        "name": "scripted",
        "base_url": f"{run.model_url}/v1",
        "env_key": "OPENAI_API_KEY",
        "wire_api": "responses",
        "request_max_retries": run.retries,
        "stream_max_retries": run.retries,
    }
    config = {
        # The pinned Codex knows this model, so it offers `exec_command` and prints no warning.
        "model": "gpt-5.5",
        "model_provider": "scripted",
        "check_for_update_on_startup": False,
        "analytics": {"enabled": False},
        "features": {"plugins": False},
        "model_providers": {"scripted": provider},
    }
    (run.home / "config.toml").write_text(tomlkit.dumps(config))
    return {"OPENAI_API_KEY": run.api_key}


ENTRY = AgentEntry(
    name="codex",
    served_by_default=True,
    can_be_gated=True,
    executable_help="The Codex CLI that this handler runs, in place of the configured or the pinned one.",
    live_keys=CodexLiveKeys,
    home_variable="CODEX_HOME",
    default_home=".codex",
    ca_variables=("CODEX_CA_CERTIFICATE",),
    project_configuration=(".codex", ".codex-plugin", ".agents", "AGENTS.md", "AGENTS.override.md"),
    scripted_environment=_scripted_environment,
    scripted_keys=(
        "codex_prices",
        "defaults.model",
        "defaults.sandbox_mode",
        "defaults.approval_policy",
        "defaults.reasoning_effort",
        "defaults.cwd",
        "defaults.skip_git_repo_check",
    ),
)
