"""Codex's entry in the list of agents."""

from pydantic import NonNegativeFloat

from turnpike_core.agents.entry import AgentEntry, ScriptedModel
from turnpike_core.contract.base import Section
from turnpike_core.values.jsonio import JsonObject


class Price(Section):
    """US dollars for a million tokens."""

    input: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    output: NonNegativeFloat


class CodexLiveKeys(Section):
    codex_config: JsonObject = {}
    """Default `codex_config`; a request's own keys win."""
    codex_prices: dict[str, Price] = {}
    """Prices by model, or `*` for any. Codex reports no cost, so `max_session_cost_usd` needs them."""


def _scripted_environment(model: ScriptedModel) -> dict[str, str]:
    import tomlkit

    provider = {
        "name": "scripted",
        "base_url": f"{model.url}/v1",
        "env_key": "OPENAI_API_KEY",
        "wire_api": "responses",
        "request_max_retries": model.retries,
        "stream_max_retries": model.retries,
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
    (model.home / "config.toml").write_text(tomlkit.dumps(config))
    return {"OPENAI_API_KEY": model.key}


ENTRY = AgentEntry(
    name="codex",
    served_by_default=True,
    executable_help="The Codex CLI that this handler runs, in place of the configured or the pinned one.",
    live_keys=CodexLiveKeys,
    home_variable="CODEX_HOME",
    default_home=".codex",
    scripted_environment=_scripted_environment,
    unscripted_keys=frozenset({"codex_executable", "base_url", "codex_config"}),
)
