"""Claude Code, as queueing, locking, delivery and recovery see it."""

from collections.abc import Sequence

from turnpike_core.agents.claude.frames import closing_frames
from turnpike_core.agents.claude.models import ClaudeConfig, ClaudeRequest
from turnpike_core.agents.claude.resolve import default_options, request_options
from turnpike_core.contract.agent import Contract, sticky_values
from turnpike_core.contract.attachments import PDF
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
    can_steer = True
    reports_cost = True
    has_tasks = True
    closing_repeats_frames = True
    run_alias = "run::start_and_wait"
    attachment_types = (*Contract.attachment_types, PDF)

    request_model = ClaudeRequest
    config_model = ClaudeConfig

    def check(self, request: ClaudeRequest, config: ClaudeConfig, live: LiveSettings) -> None:
        gate, waits = self.is_gated(config, live), self.waits_for_input(request, live)
        default_options(live, gate=gate, waits=waits)
        if request_options(request, gate=gate, waits=waits).cwd and request.workspace:
            raise InvalidRequest("invalid request: options.cwd and workspace exclude each other")
        super().check(request, config, live)

    def is_gated(self, config: ClaudeConfig, live: LiveSettings) -> bool:
        return config.approval_gate or super().is_gated(config, live)

    def sticky(self, request: ClaudeRequest, record: Record, config: ClaudeConfig) -> tuple[str, str]:
        return sticky_values(request, record, config.defaults.model, config.defaults.cwd)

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


CONTRACT = ClaudeContract()
