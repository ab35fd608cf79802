"""The table of `options`: each key of the TypeScript Agent SDK, its type, and how it reaches the CLI or why not."""

import difflib
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)
from pydantic.alias_generators import to_camel

from turnpike_core.contract.base import Payload, Section, problems
from turnpike_core.contract.requests import Argument
from turnpike_core.errors import InvalidRequest
from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject


@dataclass(frozen=True)
class Flag:
    """The option becomes this flag: bare for `true`, and otherwise with its value. A list is joined by commas."""

    name: str


@dataclass(frozen=True)
class Initialize:
    """The option is sent in the `initialize` request, which has no size limit and which `ps` does not show."""


def _inline_json(value: object) -> object:
    return jsonio.loads(value) if isinstance(value, str) and value.lstrip().startswith("{") else value


def _check_mcp_server(server: JsonObject) -> JsonObject:
    if server.get("type") == "sdk":
        raise ValueError("a server of type sdk lives in the caller's process; use stdio, http or sse")
    if not isinstance(server.get("command", server.get("url")), str):
        raise ValueError("a server needs a `command` or a `url`")
    return server


def _fit_one_argument(names: list[str]) -> list[str]:
    if len(",".join(names).encode(errors="replace")) > 32_000:
        raise ValueError("must be at most 32,000 bytes long in all")
    return names


Names = Annotated[list[Argument], AfterValidator(_fit_one_argument)]
Variable = Annotated[str, Field(pattern=r"^[^=\x00]+$", max_length=1000)]
FlagName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9-]+$", max_length=100)]


class _CamelCase(Section):
    model_config = ConfigDict(alias_generator=to_camel)


class PresetPrompt(_CamelCase):
    type: Literal["preset"] = "preset"
    preset: Literal["claude_code"] = "claude_code"
    append: str = ""
    exclude_dynamic_sections: bool | None = None
    snapshot: bool = False


class CustomPrompt(_CamelCase):
    type: Literal["custom"] = "custom"
    prompt: str | list[str]
    snapshot: bool = False


def _as_prompt_object(value: object) -> object:
    return {"type": "custom", "prompt": value} if isinstance(value, str | list) else value


SystemPrompt = Annotated[PresetPrompt | CustomPrompt, Field(discriminator="type"), BeforeValidator(_as_prompt_object)]


class PresetTools(_CamelCase):
    type: Literal["preset"]
    preset: Literal["claude_code"]


class Subagent(Payload):
    """The CLI knows more keys than are checked here, and gets them all."""

    model_config = ConfigDict(extra="allow", alias_generator=to_camel)

    description: str
    prompt: str
    tools: list[str] | None = None
    disallowed_tools: list[str] | None = None
    model: str | None = None
    max_turns: PositiveInt | None = None


class OutputFormat(_CamelCase):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class Plugin(_CamelCase):
    type: Literal["local"]
    path: Argument


class Thinking(_CamelCase):
    type: Literal["adaptive", "enabled", "disabled"]
    budget_tokens: PositiveInt | None = None
    display: Literal["summarized", "omitted"] | None = None


class TaskBudget(_CamelCase):
    total: PositiveInt


class Options(_CamelCase):
    """The keys that are honoured. The driver has code of its own for each key without a `Flag` or `Initialize`."""

    additional_directories: Names = Field(default=[])
    agent: Annotated[Argument | None, Flag("--agent")] = None
    agent_progress_summaries: Annotated[bool | None, Initialize()] = None
    agents: Annotated[dict[str, Subagent] | None, Initialize()] = None
    allow_dangerously_skip_permissions: Annotated[bool, Flag("--allow-dangerously-skip-permissions")] = False
    allowed_tools: list[str] = Field(default=[])
    betas: Annotated[Names | None, Flag("--betas")] = None
    cwd: Argument | None = None
    debug: Annotated[bool, Flag("--debug")] = False
    debug_file: Annotated[Argument | None, Flag("--debug-file")] = None
    disallowed_tools: list[str] = Field(default=[])
    effort: Annotated[Literal["low", "medium", "high", "xhigh", "max"] | PositiveInt | None, Flag("--effort")] = None
    enable_file_checkpointing: bool = False
    env: dict[Variable, Argument | None] = Field(default={})
    extra_args: dict[FlagName, Argument | None] = Field(default={})
    fallback_model: Annotated[Argument | None, Flag("--fallback-model")] = None
    fork_session: bool = False
    forward_subagent_text: Annotated[bool | None, Initialize()] = None
    include_hook_events: Annotated[bool, Flag("--include-hook-events")] = False
    include_partial_messages: Annotated[bool, Flag("--include-partial-messages")] = False
    max_budget_usd: PositiveFloat | None = None
    max_thinking_tokens: NonNegativeInt | None = None
    max_turns: PositiveInt | None = None
    mcp_servers: dict[str, Annotated[JsonObject, AfterValidator(_check_mcp_server)]] = Field(default={})
    model: Argument | None = None
    output_format: OutputFormat | None = None
    path_to_claude_code_executable: Argument | None = None
    permission_mode: Annotated[
        Literal["default", "acceptEdits", "plan", "bypassPermissions", "dontAsk", "auto"], Flag("--permission-mode")
    ] = "default"
    permission_prompt_tool_name: Annotated[Argument | None, Flag("--permission-prompt-tool")] = None
    permission_prompts: Annotated[Literal["host", "none"] | None, Flag("--permission-prompts")] = None
    persist_session: bool = True
    plan_mode_instructions: Annotated[str | None, Initialize()] = None
    plugins: list[Plugin] = Field(default=[])
    prompt_suggestions: bool = False
    resume_drops_turn: Argument | None = None
    resume_session_at: Argument | None = None
    sandbox: JsonObject | None = None
    setting_sources: Annotated[list[Literal["user", "project", "local"]], Flag("--setting-sources")] = Field(default=[])
    settings: Annotated[JsonObject | Argument | None, BeforeValidator(_inline_json)] = None
    skills: list[str] | Literal["all"] | None = None
    strict_mcp_config: Annotated[bool, Flag("--strict-mcp-config")] = False
    system_prompt: SystemPrompt = PresetPrompt()
    task_budget: TaskBudget | None = None
    thinking: Thinking | None = None
    title: Annotated[str | None, Initialize()] = None
    tool_aliases: Annotated[dict[str, str] | None, Initialize()] = None
    tools: Names | PresetTools | None = None
    verbatim_prompts: bool = False


LOCK = "the session decides which conversation is resumed; use session_id, new_conversation or options.forkSession"
MIRROR = "the transcript must be written where Turnpike mirrors it"
_CALLBACK = "it is a function or a live object, which JSON cannot carry"
_NO_PERSON = 'it needs a host that shows dialogs; on_input: "wait" puts approvals, questions and plans to a person'
_RUNTIME = "the CLI is a native program; use pathToClaudeCodeExecutable"
_DELIVERY = "Turnpike chooses how values reach the CLI"

REFUSED = {
    "abortController": f"{_CALLBACK}; use claude::stop",
    "askWhenAutoModeCannotCheck": _NO_PERSON,
    "canUseTool": f"{_CALLBACK}; use the approval gate",
    "continue": LOCK,
    "executable": _RUNTIME,
    "executableArgs": _RUNTIME,
    "hooks": f"{_CALLBACK}; use settings.hooks",
    "loadTimeoutMs": f"it belongs to sessionStore, and {MIRROR}",
    "managedSettings": "policy belongs to the handler's machine; use settings",
    "mcpServersDelivery": _DELIVERY,
    "onElicitation": _CALLBACK,
    "onUserDialog": _CALLBACK,
    "perTaskStopAffordance": _NO_PERSON,
    "pluginDelivery": _DELIVERY,
    "projectConfigRoot": "the project's configuration is read from cwd",
    "resume": LOCK,
    "sessionId": LOCK,
    "sessionStore": MIRROR,
    "sessionStoreFlush": MIRROR,
    "settingsDelivery": _DELIVERY,
    "spawnClaudeCodeProcess": _CALLBACK,
    "stderr": _CALLBACK,
    "supportedDialogKinds": _NO_PERSON,
    "toolConfig": _NO_PERSON,
}
HONOURED = tuple(to_camel(name) for name in Options.model_fields)
_PYTHON_NAMES = {"add_dirs": "additionalDirectories", "cli_path": "pathToClaudeCodeExecutable"}


def refusal(path: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"invalid request: {path} is refused: {reason}")


def present(given: JsonObject | None) -> dict[str, Any]:
    """The given options without those that ask for nothing: null values, and `continue: false`."""
    return {
        key: value
        for key, value in (given or {}).items()
        if value is not None and not (key == "continue" and value is False)
    }


def parse_options(given: JsonObject, within: str = "options") -> Options:
    for key in given:
        if key in REFUSED:
            raise refusal(f"{within}.{key}", REFUSED[key])
        if key not in HONOURED:
            nearest = difflib.get_close_matches(_PYTHON_NAMES.get(key) or to_camel(key[:100]), HONOURED, n=1)
            hint = f"; did you mean {nearest[0]}?" if nearest else ""
            raise InvalidRequest(f"invalid request: {within}.{key[:100]} is not an option{hint}")
    try:
        return Options.model_validate(given)
    except ValidationError as error:
        raise InvalidRequest("invalid request: " + "; ".join(problems(error, within))) from None
