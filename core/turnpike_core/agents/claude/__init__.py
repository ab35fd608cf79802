"""Claude Code's entry in the list of agents."""

import os

from turnpike_core.agents.entry import AgentEntry, ScriptedModel
from turnpike_core.contract.base import Section
from turnpike_core.values.jsonio import JsonObject


class ClaudeLiveKeys(Section):
    options: JsonObject = {}
    """Default `options` for Claude; a request's own keys win."""


def _scripted_environment(model: ScriptedModel) -> dict[str, str]:
    variables = {
        "ANTHROPIC_BASE_URL": model.url,
        "ANTHROPIC_API_KEY": model.key,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": str(model.retries),
    }
    # Without IS_SANDBOX, Claude Code refuses `bypassPermissions` to root.
    return variables | {"IS_SANDBOX": "1"} if os.geteuid() == 0 else variables


ENTRY = AgentEntry(
    name="claude",
    served_by_default=True,
    executable_help="The Claude Code CLI that this handler runs, in place of the configured or the pinned one.",
    live_keys=ClaudeLiveKeys,
    home_variable="CLAUDE_CONFIG_DIR",
    default_home=".claude",
    scripted_environment=_scripted_environment,
    unscripted_keys=frozenset({"claude_executable", "options"}),
)
