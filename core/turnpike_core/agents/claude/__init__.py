"""Claude Code's entry in the list of agents."""

import os

from turnpike_core.agents.entry import AgentEntry, ScriptedRun
from turnpike_core.contract.base import Section
from turnpike_core.values.jsonio import JsonObject


class ClaudeLiveKeys(Section):
    options: JsonObject = {}
    """Default `options` for Claude; a request's own keys win."""


def _scripted_environment(run: ScriptedRun) -> dict[str, str]:
    variables = {
        "ANTHROPIC_BASE_URL": run.model_url,
        "ANTHROPIC_API_KEY": run.api_key,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "CLAUDE_CODE_MAX_RETRIES": str(run.retries),
    }
    # Without IS_SANDBOX, Claude Code refuses `bypassPermissions` to root.
    return variables | {"IS_SANDBOX": "1"} if os.geteuid() == 0 else variables


ENTRY = AgentEntry(
    name="claude",
    served_by_default=True,
    can_be_gated=True,
    executable_help="The Claude Code CLI that this handler runs, in place of the configured or the pinned one.",
    live_keys=ClaudeLiveKeys,
    home_variable="CLAUDE_CONFIG_DIR",
    default_home=".claude",
    project_configuration=(".claude", ".claude.json", ".claude-plugin", ".mcp.json", "CLAUDE.md", "CLAUDE.local.md"),
    scripted_environment=_scripted_environment,
    scripted_keys=(
        "approval_gate",
        "defaults.model",
        "defaults.permission_mode",
        "defaults.max_turns",
        "defaults.cwd",
        "defaults.append_system_prompt",
        "defaults.allowed_tools",
        "defaults.disallowed_tools",
    ),
)
