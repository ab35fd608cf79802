"""Claude Code, as queueing, locking, delivery and recovery see it."""

from collections.abc import Sequence

from turnpike_core.agents.claude.frames import closing_frames
from turnpike_core.agents.claude.models import ClaudeConfig, ClaudeRequest
from turnpike_core.agents.claude.options import refusal
from turnpike_core.agents.claude.resolve import default_options, request_options
from turnpike_core.contract.agent import Contract
from turnpike_core.contract.frames import AgentEnd, Frame, TurnEnd
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.turns import Closing, Record
from turnpike_core.errors import InvalidRequest
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_text


class ClaudeContract(Contract[ClaudeRequest, ClaudeConfig]):
    name = "claude"
    title = "Claude Code"
    worker = "claude-code"
    native_id_field = "claude_session_id"
    permission_field = "permission_mode"
    history_message_types = ("user", "assistant")
    reports_cost = True
    has_tasks = True
    closing_repeats_frames = True
    run_alias = "run::start_and_wait"

    request_model = ClaudeRequest
    config_model = ClaudeConfig

    def prompt(self, request: ClaudeRequest) -> str:
        if request.prompt is not None:
            return request.prompt
        for index, message in reversed(list(enumerate(request.messages or []))):
            if message.role == "user":
                return _text_of(message.content, f"messages.{index}.content")
        raise InvalidRequest("claude::run requires `prompt` or a user message in `messages`")

    def check(self, request: ClaudeRequest, config: ClaudeConfig, live: LiveSettings) -> None:
        gate = config.approval_gate
        default_options(live, gate=gate)
        if request_options(request, gate=gate).cwd and request.workspace:
            raise InvalidRequest("invalid request: options.cwd and workspace exclude each other")
        setup = request.workspace.setup if request.workspace else None
        if gate and setup and all(route.workspace != request.workspace for route in live.routes):
            raise refusal("workspace.setup", "it runs a command without the approval gate; a route can set it")

    def sticky(self, request: ClaudeRequest, record: Record, config: ClaudeConfig) -> tuple[str, str]:
        model = _sticky_value(request.model, record.model, config.defaults.model)
        return model, "" if request.workspace else _sticky_value(request.cwd, record.cwd, config.defaults.cwd)

    def overrides(self, request: ClaudeRequest, live: LiveSettings) -> tuple[str | None, str | None]:
        # The default options' model would displace the session's own, so the driver uses it only as a fallback.
        options = request.options or {}
        return as_text(options.get("model")) or None, as_text(options.get("cwd")) or None

    def may_bring_login(self, request: ClaudeRequest) -> bool:
        return any(map((request.options or {}).get, ("env", "settings", "settingSources", "extraArgs")))

    def closing_frames(self, closing: Closing, frames: Sequence[Frame]) -> tuple[TurnEnd, AgentEnd]:
        return closing_frames(closing, frames)

    def with_drafts(self, request: JsonObject) -> JsonObject:
        if not isinstance(options := request.get("options", {}), dict):
            return request
        return request | {"options": {"includePartialMessages": True, **options}}

    def draft_text(self, line: JsonObject) -> str:
        match line:
            case {"event": {"delta": {"type": "text_delta", "text": str(text)}}}:
                return text
        return ""

    def ends_draft(self, line: JsonObject) -> bool:
        return line.get("type") in ("assistant", "result")


def _sticky_value(requested: str | None, recorded: str | None, configured: str) -> str:
    if requested:
        return requested
    if recorded is not None:
        return recorded
    return configured if requested is None else ""


def _text_of(content: object, path: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidRequest(f"invalid request: {path}: Input should be a string or a list of blocks")
    for index, block in enumerate(content):
        if not (isinstance(block, dict) and isinstance(block.get("type"), str)):
            raise InvalidRequest(f"invalid request: {path}.{index}: Input should be an object with a string `type`")
    return "\n".join(text for block in content if (text := as_text(block.get("text"))))


CONTRACT = ClaudeContract()
