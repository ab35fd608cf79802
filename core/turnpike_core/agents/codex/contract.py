"""Codex's requests, configuration and closing frames."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import Field, NonNegativeInt

from turnpike_core.agents.codex import CodexLiveKeys
from turnpike_core.contract.agent import AgentConfig, Contract
from turnpike_core.contract.attachments import IMAGE_TYPES
from turnpike_core.contract.base import Section
from turnpike_core.contract.frames import AgentEnd, AssistantMessage, Frame, Text, TurnEnd, as_last
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.replies import PromptlessReply
from turnpike_core.contract.requests import Argument, RunRequest
from turnpike_core.contract.spending import Counting, Price
from turnpike_core.contract.turns import Closing, Record, Usage
from turnpike_core.errors import InvalidRequest
from turnpike_core.values.encoded import from_data_url
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_text
from turnpike_core.values.text import quoted

# A command line could not hold longer lists, and Codex's TOML parser would refuse deeper keys.
_MAX_ITEMS = 100_000
_MAX_KEY_PARTS = 128

_MIRROR = "Turnpike decides where Codex keeps a thread, so that it can carry it between handlers"
_TAG = "commands must keep the variable III_AGENT_TAG, by which they are ended with their turn"
# These paths into `codex_config` cannot be honoured. A `*` stands for any key.
_REFUSED = {
    "ephemeral": _MIRROR,
    "sqlite_home": _MIRROR,
    "log_dir": _MIRROR,
    "experimental_thread_store": _MIRROR,
    "experimental_thread_store_endpoint": _MIRROR,
    "features.local_thread_store_compression": _MIRROR,
    "features.background_paginated_rollout_migration": _MIRROR,
    "profile": "a turn's settings take the place of a profile; give the profile's keys directly",
    "shell_environment_policy.set.III_AGENT_TAG": _TAG,
    "shell_environment_policy.include_only": _TAG + "; use `inherit`, `exclude` and `set`",
    "mcp_servers.*.env.III_AGENT_TAG": _TAG,
}
_REFUSED_UNDER_THE_GATE = dict.fromkeys(
    (
        *("hooks", "bypass_hook_trust", "features.hooks", "features.codex_hooks", "features.unified_exec_tty"),
        *("features.skill_mcp_dependency_install", "agents.*.config_file", "profiles", "project_root_markers"),
    ),
    "it could take calls past the approval gate",
)
# Under the gate a request may set only these. Many other keys run a program or read a file, with no tool call.
_HARMLESS = (
    *("model", "model_reasoning_effort", "model_reasoning_summary", "model_verbosity", "model_context_window"),
    *("model_auto_compact_token_limit", "service_tier", "personality", "developer_instructions", "compact_prompt"),
    *("tool_output_token_limit", "approval_policy", "sandbox_workspace_write", "agents.enabled", "web_search"),
)


class CodexRequest(RunRequest):
    sandbox_mode: Argument | None = None
    """`read-only`, `workspace-write` or `danger-full-access`. By default as configured."""
    approval_policy: Argument | None = None
    """When Codex asks before acting: `never`, `on-request` or `untrusted`. It asks only if `on_input` is `wait`."""
    reasoning_effort: Argument | None = None
    """`minimal`, `low`, `medium`, `high` or `xhigh`. By default as configured."""
    skip_git_repo_check: bool | None = None
    """Allow a directory that is not in a git repository. By default as configured."""
    additional_directories: list[Argument] | None = Field(None, max_length=_MAX_ITEMS)
    """Further directories on the handler that the sandbox lets Codex write to."""
    images: list[str] | None = Field(None, max_length=_MAX_ITEMS)
    """Images to attach to the prompt: data URLs, or paths on the handler."""
    output_schema: Any = None
    """A JSON Schema for the final message. `result` stays a string, which holds the JSON."""
    codex_config: Any = None
    """Keys of Codex's `config.toml` for this turn, as an object. Anything else is ignored."""
    timeout_ms: NonNegativeInt | None = None
    """Accepted and ignored, as by the stock worker; `max_duration_ms` limits a turn."""


class CodexDefaults(Section):
    model: Argument = ""
    """The model of a session that names none; empty for Codex's own default."""
    sandbox_mode: Argument = "workspace-write"
    """`read-only`, `workspace-write` or `danger-full-access`."""
    approval_policy: Argument = "never"
    """When Codex would ask before acting."""
    reasoning_effort: Argument = ""
    """`minimal`, `low`, `medium`, `high` or `xhigh`; empty for the model's default."""
    cwd: Argument = ""
    """The directory of a session that names none; empty for a workspace of its own."""
    skip_git_repo_check: bool = True
    """Allow directories that are not in a git repository."""


class CodexConfig(AgentConfig):
    defaults: CodexDefaults = CodexDefaults()
    """What applies when a request leaves a field out."""
    codex_executable: Argument = ""
    """The Codex CLI to run; empty for the pinned one."""
    base_url: Argument = ""
    """The address of the OpenAI API, if not the usual one."""
    raw_events_stream: str = "codex::events"
    """The stream for Codex's own lines."""

    @property
    def executable(self) -> str:
        return self.codex_executable


class CodexContract(Contract[CodexRequest, CodexConfig]):
    name = "codex"
    counting = Counting(input_has_cached=True)
    title = "Codex"
    worker = "codex"
    native_id_field = "codex_thread_id"
    permission_field = "sandbox_mode"
    history_message_types = ("response_item",)
    can_steer = True
    stopped_reply: ClassVar[JsonObject] = {"reason": None}
    config_change_reply: ClassVar[JsonObject | None] = {"ok": True}
    request_model = CodexRequest
    config_model = CodexConfig

    def prompt(self, request: CodexRequest) -> str:
        if request.prompt is not None:
            return request.prompt
        if (message := request.last_user_message) is None:
            raise InvalidRequest("codex::run requires `prompt` or a user message in `messages`")
        if isinstance(message.content, str):
            return message.content
        if not isinstance(message.content, list):
            raise InvalidRequest("unsupported message content: expected a string or a list of blocks")
        texts = (block.get("text") for block in message.content if isinstance(block, dict))
        return "\n".join(text for text in texts if isinstance(text, str))

    def promptless_reply(self, session_id: str, error: InvalidRequest) -> PromptlessReply:
        return {"session_id": session_id, "is_error": True, "result": str(error)}

    def check(self, request: CodexRequest, config: CodexConfig, live: LiveSettings) -> None:
        super().check(request, config, live)
        if request.max_session_cost_usd is not None and not prices(live):
            raise InvalidRequest(
                "max_session_cost_usd cannot be kept: Codex reports no cost, and no codex_prices are configured"
            )
        for index, image in enumerate(request.images or []):
            try:
                if decode_image(image) is None:
                    _check_image_path(image)
            except ValueError as error:
                raise InvalidRequest(f"images.{index}: {error}") from None
        _check_settings(merged_config(request, live), _REFUSED)
        if self.is_gated(config, live):
            _check_gated(request, live)
        # A model that the request does not name is known only to the handler, which checks it in the same way.
        if request.model and needs_named_price(request, live) and request.model not in prices(live):
            raise InvalidRequest(unpriced(request.model))

    def prices(self, live: LiveSettings) -> dict[str, Price]:
        return prices(live)

    def live_caveat(self, live: LiveSettings) -> str:
        if live.max_session_cost_usd is not None and not prices(live):
            return "max_session_cost_usd does not limit Codex, which reports no cost, until codex_prices is set"
        return ""

    def sticky(self, request: CodexRequest, record: Record, config: CodexConfig) -> tuple[str, str]:
        model = request.model or record.model or config.defaults.model
        if request.workspace or (not request.cwd and record.cwd == ""):
            return model, ""  # A default that is configured later must not move a session out of its workspace.
        return model, request.cwd or record.cwd or config.defaults.cwd

    def may_bring_login(self, request: CodexRequest) -> bool:
        return bool(request.codex_config)

    def closing_frames(self, closing: Closing, frames: Sequence[Frame]) -> tuple[TurnEnd, AgentEnd]:
        result, record = Text(type="text", text=closing.outcome.result), closing.record
        message = as_last(assistant_message(result, record.model or "", closing.at_ms, record.usage), closing)
        return TurnEnd(type="turn_end", message=message, function_results=[]), AgentEnd(type="agent_end", messages=[])

    def history_cwd(self, line: JsonObject) -> str:
        return as_text(as_object(line.get("payload")).get("cwd"))


CONTRACT = CodexContract()


def assistant_message(block: Text, model: str, at_ms: int, usage: Usage | None = None) -> AssistantMessage:
    return AssistantMessage(
        role="assistant",
        content=[block],
        stop_reason="end",
        model=model,
        provider="codex",
        usage=usage,
        timestamp=at_ms,
    )


def merged_config(request: CodexRequest, live: LiveSettings) -> JsonObject:
    """The operator's default `codex_config`, with the request's own keys overriding it."""
    own = request.codex_config if isinstance(request.codex_config, dict) else {}
    return live.of(CodexLiveKeys).codex_config | own


def prices(live: LiveSettings) -> dict[str, Price]:
    own = live.of(CodexLiveKeys).codex_prices
    return live.prices | own


def has_cost_cap(request: CodexRequest, live: LiveSettings) -> bool:
    return request.max_session_cost_usd is not None or live.max_session_cost_usd is not None


def needs_named_price(request: CodexRequest, live: LiveSettings) -> bool:
    """Whether some model would get round the session's cap by costing nothing."""
    return has_cost_cap(request, live) and bool(prices(live)) and "*" not in prices(live)


def unpriced(model: str) -> str:
    """The message that refuses a capped turn whose model has no price."""
    name = f"the model {quoted(model)}" if model else "Codex's default model, which it would not name"
    return (
        f"max_session_cost_usd cannot be kept: codex_prices has no price for {name}; "
        'send a model that has one, or add a price for it or for "*"'
    )


def decode_image(image: str) -> tuple[str, bytes] | None:
    """A data URL's file extension and bytes, or None for a path. Raises `ValueError` for a bad URL."""
    if not (decoded := from_data_url(image)):
        return None
    media_type, data = decoded
    if media_type not in IMAGE_TYPES:
        raise ValueError(f"a data URL must have one of the types {', '.join(IMAGE_TYPES)}")
    return IMAGE_TYPES[media_type], data


def _check_image_path(path: str) -> None:
    if re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", path):
        raise ValueError("URLs are not fetched; send a data URL, or a path on the handler")
    if not 0 < len(path) <= 4096 or "\0" in path:
        raise ValueError("must be a data URL, or a path of 1 to 4,096 characters with no NUL")


def _check_gated(request: CodexRequest, live: LiveSettings) -> None:
    _check_settings(merged_config(request, live), _REFUSED_UNDER_THE_GATE)
    if any(key.strip() == "web_search" and value != "disabled" for key, value in merged_config(request, live).items()):
        raise InvalidRequest("codex_config.web_search is refused: the provider searches without the approval gate")
    for key, value in as_object(request.codex_config).items():
        if (found := _first_harmful(key.strip(), value)) is not None:
            allowed = ", ".join(_HARMLESS)
            raise InvalidRequest(f"codex_config: {quoted(found)} is refused: the approval gate allows only {allowed}")
    for index, image in enumerate(request.images or []):
        if decode_image(image) is None:
            raise InvalidRequest(f"images.{index}: a path is read without the approval gate; send a data URL")


def _first_harmful(key: str, value: object) -> str | None:
    if any(key == name or key.startswith(f"{name}.") for name in _HARMLESS):
        return None
    if isinstance(value, dict) and any(name.startswith(f"{key}.") for name in _HARMLESS):
        return next(filter(None, (_first_harmful(f"{key}.{inner}", child) for inner, child in value.items())), None)
    return key


def _check_settings(config: JsonObject, refused: dict[str, str]) -> None:
    """Refuse the keys that cannot be honoured. As in `codex --config`, dots in a top-level key nest."""
    if len(config) > _MAX_ITEMS:
        raise InvalidRequest(f"codex_config: must have at most {_MAX_ITEMS:,} keys")
    for key, value in config.items():
        if key.count(".") >= _MAX_KEY_PARTS:
            raise InvalidRequest(f"codex_config: the key {quoted(key)} has more than {_MAX_KEY_PARTS} parts")
        path = key.strip().split(".")
        for pattern, reason in refused.items():
            if pattern.startswith(path[0]) and _sets(path, value, pattern.split(".")):
                raise InvalidRequest(f"codex_config.{pattern} is refused: {reason}")


def _sets(path: list[str], value: object, pattern: list[str]) -> bool:
    """Whether the value at this path is, holds or lies under what the pattern names."""
    if not all(wanted in ("*", key) for key, wanted in zip(path, pattern, strict=False)):
        return False
    if len(path) >= len(pattern):
        return True
    return isinstance(value, dict) and any(_sets([*path, key], child, pattern) for key, child in value.items())
