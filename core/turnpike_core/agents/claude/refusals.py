"""Values of honoured options that would get round the lock, the mirror, the guard, the gate or waiting for a person."""

import re
from collections.abc import Iterator

from turnpike_core.agents.claude.options import LOCK, MIRROR, Options, refusal
from turnpike_core.values.jsonio import JsonObject

# Each fault is a path in the options, and the reason for refusing it.
Faults = Iterator[tuple[str, str]]

_WIRE = "Turnpike speaks to the CLI through it"
_ELSEWHERE = "the turn would run outside the handler's supervision"
_GATE = "it could get round the approval gate"
_WAITING = 'with it, no call could wait for a person; leave it out, or send on_input: "deny"'
_OPERATOR = f"{_GATE}; an operator can set it in the default options"

_FLAGS = {
    **dict.fromkeys(("resume", "continue", "session-id", "from-pr", "teleport"), LOCK),
    **dict.fromkeys(("no-session-persistence", "session-mirror"), MIRROR),
    **dict.fromkeys(("input-format", "output-format", "sdk-url", "await-initialize", "help", "version"), _WIRE),
    **dict.fromkeys(
        ("bg", "background", "cloud", "remote", "remote-control", "rc", "desktop", "environment", "tmux"), _ELSEWHERE
    ),
    "fork-session": "use options.forkSession",
    "resume-session-at": "use options.resumeSessionAt",
    "max-budget-usd": "use options.maxBudgetUsd",
    "max-turns": "use options.maxTurns",
    "settings": "use options.settings",
    "managed-settings": "use options.settings",
}
_VARIABLES = {
    **dict.fromkeys(
        (
            "CLAUDE_CONFIG_DIR",
            "CLAUDE_CODE_PROJECT_DIR_NAME",
            "CLAUDE_CODE_SKIP_PROMPT_HISTORY",
            "CLAUDE_CODE_TRANSCRIPT_LOCAL_GC",
        ),
        MIRROR,
    ),
    "HOME": f"it moves the agent's home, and {MIRROR}",
    "CLAUDE_CODE_SDK_READS_SESSION_STATE": _WIRE,
    "III_AGENT_TAG": "the guard finds the agent's processes by it",
}

# These names switch hooks off, so not even an operator's defaults may hold them while calls are asked about.
HOOKLESS_VARIABLES = ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE")
_HOOKLESS_FLAGS = ("bare", "safe-mode", "permission-mode", "permission-prompt-tool", "dangerously-skip-permissions")
_HOOKLESS_SETTINGS = ("disableAllHooks", "allowManagedHooksOnly")

# A request may hold only these options while the gate is on, so a later CLI's new options are refused until listed.
_GATED_OPTIONS = frozenset(
    """additionalDirectories agent agentProgressSummaries agents allowedTools betas cwd disallowedTools effort
    enableFileCheckpointing env extraArgs fallbackModel forkSession forwardSubagentText includeHookEvents
    includePartialMessages maxBudgetUsd maxThinkingTokens maxTurns mcpServers model outputFormat permissionPrompts
    persistSession planModeInstructions promptSuggestions resumeDropsTurn resumeSessionAt settingSources settings skills
    strictMcpConfig systemPrompt taskBudget thinking title tools verbatimPrompts""".split()  # noqa: SIM905
)
_GATED_FLAGS = ("autocompact", "disable-slash-commands", "effort", "name", "replay-user-messages", "restricted")
_GATED_SETTINGS = ("alwaysThinkingEnabled", "attribution", "effortLevel", "env", "language", "model", "permissions")
_GATED_SUBAGENT_KEYS = ("background", "effort")
_GATED_VARIABLE = re.compile(
    r"ANTHROPIC_(API_KEY|AUTH_TOKEN|MODEL|DEFAULT_[A-Z]+_MODEL)|MAX_THINKING_TOKENS|API_TIMEOUT_MS|TZ"
    r"|BASH_(DEFAULT_TIMEOUT_MS|MAX_TIMEOUT_MS|MAX_OUTPUT_LENGTH)"
    r"|CLAUDE_CODE_(OAUTH_TOKEN|MAX_RETRIES|MAX_OUTPUT_TOKENS|SUBAGENT_MODEL|DISABLE_BACKGROUND_TASKS)"
)


def check_values(options: Options, within: str, *, gate: bool, waits: bool) -> None:
    """Refuse what neither a request nor an operator's defaults may hold."""
    _refuse_first(_bypassing_turnpike(options), within)
    if gate:
        _refuse_first(((path, _GATE) for path in _disabling_hooks(options)), within)
    if waits:
        _refuse_first(((path, _WAITING) for path in (*_disabling_hooks(options), *_disabling_prompts(options))), within)


def check_gated_request(options: Options) -> None:
    """Refuse what would let a caller run a command or read a file without a tool call."""
    _refuse_first(_bypassing_gate(options), "options")


def _refuse_first(faults: Faults, within: str) -> None:
    for path, reason in faults:
        raise refusal(f"{within}.{path}", reason)


def _bypassing_turnpike(options: Options) -> Faults:
    if not options.persist_session:
        yield "persistSession", MIRROR
    if options.permission_prompt_tool_name == "stdio":
        yield "permissionPromptToolName", _WIRE
    if "cleanupPeriodDays" in _settings(options):
        yield "settings.cleanupPeriodDays", "it deletes other sessions' transcripts"
    for flag in options.extra_args:
        if flag in _FLAGS:
            yield f"extraArgs.{flag}", _FLAGS[flag]
    for path, name in _variables(options):
        if name in _VARIABLES:
            yield path, _VARIABLES[name]
        elif name.startswith("CLAUDE_CODE_RESUME_"):
            yield path, LOCK


def _disabling_hooks(options: Options) -> Iterator[str]:
    yield from (f"extraArgs.{flag}" for flag in options.extra_args if flag in _HOOKLESS_FLAGS)
    yield from (path for path, name in _variables(options) if name in HOOKLESS_VARIABLES)
    yield from (f"settings.{key}" for key in _HOOKLESS_SETTINGS if _settings(options).get(key))
    if options.permission_prompt_tool_name:
        yield "permissionPromptToolName"


def _disabling_prompts(options: Options) -> Iterator[str]:
    if options.permission_prompts == "none":
        yield "permissionPrompts"
    if "permission-prompts" in options.extra_args:
        yield "extraArgs.permission-prompts"


def _bypassing_gate(options: Options) -> Faults:
    for key in options.model_dump(by_alias=True, exclude_defaults=True):
        if key not in _GATED_OPTIONS:
            yield key, _OPERATOR
    if set(options.setting_sources) - {"user"}:
        yield "settingSources", f"a project's settings can run commands, so {_OPERATOR}"
    if isinstance(options.settings, str):
        yield "settings", f"a file cannot be checked, so {_OPERATOR}"
    yield from ((f"settings.{key}", _OPERATOR) for key in _settings(options) if key not in _GATED_SETTINGS)
    yield from ((f"extraArgs.{flag}", _OPERATOR) for flag in options.extra_args if flag not in _GATED_FLAGS)
    yield from ((path, _OPERATOR) for path, name in _variables(options) if not _GATED_VARIABLE.fullmatch(name))
    # Even a remote server can name a command (`headersHelper`), or be sent the handler's variables.
    yield from ((f"mcpServers.{name}", _OPERATOR) for name in options.mcp_servers)
    for name, agent in (options.agents or {}).items():
        yield from (
            (f"agents.{name}.{key}", _OPERATOR) for key in agent.model_extra or {} if key not in _GATED_SUBAGENT_KEYS
        )


def _settings(options: Options) -> JsonObject:
    return options.settings if isinstance(options.settings, dict) else {}


def _variables(options: Options) -> Iterator[tuple[str, str]]:
    """The path in the options and the name of each environment variable that they set."""
    yield from ((f"env.{name}", name) for name in options.env)
    if isinstance(variables := _settings(options).get("env"), dict):
        yield from ((f"settings.env.{name}", name) for name in variables)
