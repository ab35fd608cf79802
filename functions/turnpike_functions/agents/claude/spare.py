"""Which first turns a process can be started ahead for, and what it is told when its session comes."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from turnpike_core.agents.claude.options import Options, PresetPrompt
from turnpike_core.runtime.files import stamp
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object
from turnpike_functions.agents.claude import command
from turnpike_functions.agents.claude.login import MANAGED_SETTINGS, state_file
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.settings_files import read_settings
from turnpike_functions.turn.resolve import ResolvedTurn

FLAG = "--await-claim"

# With these options the CLI takes nothing from the directory that it starts in. Any other rules a spare out.
_PORTABLE = {
    *("agent_progress_summaries", "agents", "allow_dangerously_skip_permissions", "allowed_tools", "betas", "cwd"),
    *("disallowed_tools", "effort", "enable_file_checkpointing", "env", "fallback_model", "forward_subagent_text"),
    *("include_hook_events", "include_partial_messages", "max_budget_usd", "max_thinking_tokens", "max_turns", "model"),
    *("output_format", "permission_mode", "permission_prompts", "plan_mode_instructions", "prompt_suggestions"),
    *("setting_sources", "skills", "strict_mcp_config", "system_prompt", "task_budget", "thinking", "tool_aliases"),
    *("tools", "verbatim_prompts"),
}
_NO_OPTIONS = Options()
_LOGIN_STATE = ("env", "primaryApiKey", "oauthAccount")  # Any process may rewrite the rest of that file.


@dataclass(frozen=True)
class Kind:
    """All that is fixed as the CLI starts. A spare serves only a turn of an equal kind."""

    setup: Setup
    """It lacks what `claim` carries."""
    files: tuple[object, ...]
    """What identifies the present contents of the files that the CLI reads as it starts."""
    login: tuple[object, ...] = field(repr=False)

    @classmethod
    def of(cls, setup: Setup, executable: Path, home: Path, inherited: Mapping[str, str]) -> Self:
        """This blocks."""
        prompt = setup.options.system_prompt
        prompt = prompt.model_copy(update={"append": ""}) if isinstance(prompt, PresetPrompt) else prompt
        options = setup.options.model_copy(update={"cwd": None, "system_prompt": prompt})
        managed = [MANAGED_SETTINGS, *sorted(MANAGED_SETTINGS.with_suffix(".d").glob("*.json"))]
        return cls(
            setup=replace(setup, options=options, cwd=Path()),
            files=tuple(map(_version, (executable, home / ".credentials.json", *managed))),
            login=tuple(map(read_settings(state_file(home, inherited)).get, _LOGIN_STATE)),
        )


def is_possible(setup: Setup, turn: ResolvedTurn) -> bool:
    """This blocks."""
    options, own = setup.options, as_object(turn.spec.request.get("options"))
    return not (
        any(getattr(options, name) != getattr(_NO_OPTIONS, name) for name in Options.model_fields.keys() - _PORTABLE)
        or own.get("env")  # This may hold the caller's secrets, which no process is to keep after the session.
        or any(agent.model_extra for agent in (options.agents or {}).values())  # So may their MCP servers and hooks.
        or "user" in options.setting_sources  # Unlike a project's, these files would be read before the claim.
        or command.late_settings(setup)
        or os.path.realpath(setup.cwd) != str(setup.cwd)  # A claim resolves links, so commands would get another PWD.
    )


def claim(setup: Setup) -> JsonObject:
    prompt = setup.options.system_prompt
    appended = {"append_system_prompt": prompt.append} if isinstance(prompt, PresetPrompt) and prompt.append else {}
    return {"subtype": "claim_session", "cwd": str(setup.cwd), **appended}


def _version(file: Path) -> object:
    with suppress(OSError):
        return file, stamp(file.stat())
    return None
