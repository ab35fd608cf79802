"""pi's requests, configuration and closing frames."""

from collections.abc import Sequence
from typing import Annotated, Literal, cast

from pydantic import Field, PositiveInt

from turnpike_core.contract.agent import AgentConfig, Contract, sticky_values
from turnpike_core.contract.base import Ignored, Section
from turnpike_core.contract.frames import AgentEnd, AssistantMessage, Frame, FunctionCall, Text, TurnEnd, repeating
from turnpike_core.contract.replies import SessionRecord
from turnpike_core.contract.requests import Argument, RequestWithImages
from turnpike_core.contract.turns import Closing, Record, Usage
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object

NAME = "pi"

ThinkingLevel = Literal["off", "minimal", "low", "medium", "high", "xhigh"]
# pi takes the names as one argument, with commas between them.
Tools = Annotated[list[Annotated[str, Field(max_length=100, pattern=r"^[^,\s\x00]+$")]], Field(max_length=300)]


class PiRequest(RequestWithImages):
    thinking_level: ThinkingLevel | None = None
    """`off`, `minimal`, `low`, `medium`, `high` or `xhigh`. By default as configured."""
    tools: Tools | None = None
    """The only tools that pi may use; empty for its own default set. Replaces the configured list."""
    timeout_ms: PositiveInt | None = None
    """Accepted and ignored; `max_duration_ms` limits a turn."""


class PiDefaults(Section):
    model: Argument = ""
    """The model of a new session, as `provider/model`; empty for pi's own default."""
    thinking_level: ThinkingLevel = "medium"
    """How much the model reasons."""
    cwd: Argument = ""
    """The directory of a new session; empty for a workspace."""
    tools: Tools = []
    """The only tools that pi may use; empty for its own default set."""
    agent_dir: Argument = ""
    """The directory on the handlers with pi's login, models, settings and extensions; empty for pi's home."""


class PiConfig(AgentConfig):
    defaults: PiDefaults = PiDefaults()
    """Values for the fields that a request leaves out."""
    raw_events_stream: str = "pi::events"
    """The stream for pi's own events."""
    terminal: Ignored = None
    """Accepted and ignored: the stock worker's terminal is not offered."""


class PiContract(Contract[PiRequest, PiConfig]):
    name = NAME
    title = NAME
    worker = NAME
    native_id_field = "pi_session_id"
    permission_field = "tools"
    history_message_types = ("message", "custom_message", "compaction", "branch_summary")
    can_steer = True
    has_steer_functions = True
    reports_cost = True
    has_tasks = True
    closing_repeats_frames = True

    request_model = PiRequest
    config_model = PiConfig

    def sticky(self, request: PiRequest, record: Record, config: PiConfig) -> tuple[str, str]:
        return sticky_values(request, record, config.defaults.model, config.defaults.cwd)

    def closing_frames(self, closing: Closing, frames: Sequence[Frame]) -> tuple[TurnEnd, AgentEnd]:
        result, record = Text(type="text", text=closing.outcome.result), closing.record
        otherwise = assistant_message([result], record.usage, record.model or "", NAME, closing.at_ms)
        return repeating(frames, closing, otherwise)

    def draft_text(self, line: JsonObject) -> str:
        match line:
            case {"assistantMessageEvent": {"type": "text_delta", "delta": str(text)}}:
                return text
        return ""

    def ends_draft(self, line: JsonObject) -> bool:
        return line.get("type") == "message_end" and as_object(line.get("message")).get("role") == "assistant"

    def record(self, record: Record) -> SessionRecord:
        """A session's file lies on no one machine. An export names the file that it writes."""
        return cast("SessionRecord", {**super().record(record), "session_file": None})

    def read_record(self, value: object) -> Record:
        """The stock worker stores a model without its provider. With no model, pi takes both from the transcript."""
        record = super().read_record(value)
        return record if "/" in (record.model or "/") else record.model_copy(update={"model": ""})


CONTRACT = PiContract()


def assistant_message(
    content: list[Text | FunctionCall], usage: Usage | None, model: str, provider: str, at_ms: int
) -> AssistantMessage:
    return AssistantMessage(
        role="assistant",
        content=content,
        stop_reason="end",
        error_message=None,
        usage=usage,
        model=model,
        provider=provider,
        agent=NAME,
        timestamp=at_ms,
    )
