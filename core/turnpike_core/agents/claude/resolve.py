"""From a request and the configuration to the one set of options that a turn runs with."""

from turnpike_core.agents import AGENTS
from turnpike_core.agents.claude import ClaudeLiveKeys
from turnpike_core.agents.claude.models import ClaudeConfig, ClaudeRequest
from turnpike_core.agents.claude.options import Options, PresetPrompt, parse_options, present, refusal
from turnpike_core.agents.claude.refusals import check_gated_request, check_values
from turnpike_core.contract.live import LiveSettings
from turnpike_core.values.jsonio import JsonObject

_IGNORED_BY_THE_GATE = ("permissionMode", "canUseTool", "allowDangerouslySkipPermissions")
_ON_THE_BUS = "Bash(iii *)"
# Only people answer inputs. The CLI removes a command's quotes and escapes before it tries a rule that denies.
_ANSWERING = tuple(f"Bash(iii *{agent}::respond*)" for agent in AGENTS)


def default_options(live: LiveSettings, *, gate: bool, waits: bool) -> Options:
    """The operator's default options. Raises `InvalidRequest` if no turn could run with them."""
    options = _checked(live.of(ClaudeLiveKeys).options, "default options", gate=gate, waits=waits)
    if options.cwd is not None:
        raise refusal("default options.cwd", "use the agent's defaults.cwd, or a route")
    return options


def request_options(request: ClaudeRequest, *, gate: bool, waits: bool) -> Options:
    options = _checked(request.options, "options", gate=gate, waits=waits)
    if gate:
        check_gated_request(options)
    return options


def resolve(
    request: ClaudeRequest,
    config: ClaudeConfig,
    live: LiveSettings,
    iii_context: str | None,
    *,
    gate: bool,
    waits: bool,
) -> Options:
    """Merge, lowest first, the configuration, the default options, the request's fields and its options."""
    defaults = config.defaults
    configured = Options.model_validate(
        {
            "permissionMode": "default" if gate else defaults.permission_mode,
            "maxTurns": defaults.max_turns,
            "allowedTools": defaults.allowed_tools,
            "disallowedTools": defaults.disallowed_tools,
            "systemPrompt": {"type": "preset", "append": defaults.append_system_prompt},
        }
    )
    fields = Options.model_validate(
        {
            "permissionMode": None if gate else request.permission_mode,
            "maxTurns": request.max_turns,
            "allowedTools": request.allowed_tools,
            "disallowedTools": request.disallowed_tools,
            "systemPrompt": request.system_prompt or None,
        }
    )
    options = _overlay(_overlay(configured, default_options(live, gate=gate, waits=waits)), fields)
    prompt = options.system_prompt
    if request.append_system_prompt is not None and not request.system_prompt:
        preset = prompt if isinstance(prompt, PresetPrompt) else PresetPrompt()
        prompt = preset.model_copy(update={"append": request.append_system_prompt})
    if isinstance(prompt, PresetPrompt):
        prompt = prompt.model_copy(update={"append": "\n\n".join(filter(None, (iii_context, prompt.append)))})
    allowed = options.allowed_tools if iii_context is None else [*options.allowed_tools, _ON_THE_BUS]
    options = options.model_copy(update={"system_prompt": prompt, "allowed_tools": allowed})
    options = _overlay(options, request_options(request, gate=gate, waits=waits))
    if iii_context is not None:
        options = options.model_copy(update={"disallowed_tools": [*options.disallowed_tools, *_ANSWERING]})
    # `@file` and slash commands read files and run commands without a tool call.
    return options.model_copy(update={"verbatim_prompts": True}) if gate else options


def _checked(given: JsonObject | None, within: str, *, gate: bool, waits: bool) -> Options:
    kept = {key: value for key, value in present(given).items() if not (gate and key in _IGNORED_BY_THE_GATE)}
    options = parse_options(kept, within)
    check_values(options, within, gate=gate, waits=waits)
    return options


def _overlay(lower: Options, upper: Options) -> Options:
    return lower.model_copy(update={name: getattr(upper, name) for name in upper.model_fields_set})
