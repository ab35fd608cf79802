"""OpenCode's requests, configuration and closing frames."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from pydantic import PositiveInt, model_validator

from turnpike_core.agents import AGENTS
from turnpike_core.contract.agent import AgentConfig, Contract, sticky_values
from turnpike_core.contract.attachments import PDF
from turnpike_core.contract.base import Section
from turnpike_core.contract.frames import (
    AgentEnd,
    AssistantMessage,
    Frame,
    FunctionCall,
    Text,
    TurnEnd,
    as_last,
    repeating,
)
from turnpike_core.contract.live import LiveSettings
from turnpike_core.contract.replies import RunReply
from turnpike_core.contract.requests import Argument, RequestWithImages
from turnpike_core.contract.spending import Counting
from turnpike_core.contract.turns import Closing, Outcome, Record, TurnWarning, Usage
from turnpike_core.errors import InvalidRequest
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_objects, as_text
from turnpike_core.values.text import is_blank

NAME = "opencode"
TITLE = "OpenCode"

# These values of other agents' fields ask for what OpenCode does anyway.
_ALREADY_SO = {
    "permission_mode": "bypassPermissions",
    "sandbox_mode": "danger-full-access",
    "approval_policy": "never",
    "skip_git_repo_check": True,
}


@cache
def _fields_of_all_agents() -> frozenset[str]:
    return frozenset(name for entry in AGENTS.values() for name in entry.contract.request_model.model_fields)


class OpenCodeRequest(RequestWithImages):
    agent: Argument | None = None
    """The OpenCode agent to use, such as `build` or `plan`. By default as configured."""
    timeout_ms: PositiveInt | None = None
    """Accepted and ignored; `max_duration_ms` limits a turn."""
    system_prompt: str | None = None
    """Ignored, with a warning. It is accepted because acp sends it to every agent."""

    @model_validator(mode="before")
    @classmethod
    def _nothing_of_another_agents(cls, data: Any) -> Any:
        """A caller who asks for a limit must not get a turn without it. Keys that no agent knows are still dropped."""
        own = cls.model_fields
        refused = [
            name
            for name, value in (data.items() if isinstance(data, dict) else ())
            if name not in own
            and name in _fields_of_all_agents()
            and value not in (None, "", [], {}, _ALREADY_SO.get(name))
        ]
        if refused:
            raise ValueError(
                f"{', '.join(refused)}: OpenCode cannot honour another agent's field; leave it out, and set limits "
                "with `permission` in OpenCode's configuration"
            )
        return data


class OpenCodeDefaults(Section):
    model: Argument = ""
    """The model of a new session, as `provider/model`; empty for OpenCode's own default."""
    cwd: Argument = ""
    """The directory of a new session; empty for a workspace."""
    agent: Argument = ""
    """The OpenCode agent to use; empty for OpenCode's own default."""


class OpenCodeConfig(AgentConfig):
    defaults: OpenCodeDefaults = OpenCodeDefaults()
    """Values for the fields that a request leaves out."""
    raw_events_stream: str = "opencode::events"
    """The stream for OpenCode's own events."""
    opencode_executable: Argument = ""
    """The OpenCode CLI on the handlers; empty for `opencode` on `PATH`."""

    @property
    def executable(self) -> str:
        return self.opencode_executable


class OpenCodeContract(Contract[OpenCodeRequest, OpenCodeConfig]):
    name = NAME
    title = TITLE
    worker = NAME
    native_id_field = "opencode_session_id"
    permission_field = "agent"
    permission_caveat = "OpenCode's agent `plan` is not read-only: its commands can write files."
    history_message_types = ("next",)
    reports_cost = True
    counting = Counting(output_lacks_reasoning=True)
    closing_repeats_frames = True
    attachment_types = (*Contract.attachment_types, PDF)

    request_model = OpenCodeRequest
    config_model = OpenCodeConfig

    def prompt(self, request: OpenCodeRequest) -> str:
        prompt = super().prompt(request)
        if is_blank(prompt) and not self.attachments(request)[0]:
            raise InvalidRequest("invalid request: prompt: OpenCode cannot run a prompt that is blank")
        return prompt

    def warnings(self, request: OpenCodeRequest) -> list[TurnWarning]:
        ignored = TurnWarning(code="settings_ignored", message="system_prompt is not passed to OpenCode")
        return [ignored] if request.system_prompt else []

    def check(self, request: OpenCodeRequest, config: OpenCodeConfig, live: LiveSettings) -> None:
        if request.model and "/" not in request.model:
            raise InvalidRequest("invalid request: model: OpenCode needs it as provider/model")

    def sticky(self, request: OpenCodeRequest, record: Record, config: OpenCodeConfig) -> tuple[str, str]:
        return sticky_values(request, record, config.defaults.model, config.defaults.cwd)

    def reply(self, turn_id: str, outcome: Outcome, record: Record) -> RunReply:
        """`usage` is the turn's own. The record may still have that of the turn before."""
        reply = super().reply(turn_id, outcome, record)
        reply["usage"] = outcome.usage
        return reply

    def closing_frames(self, closing: Closing, frames: Sequence[Frame]) -> tuple[TurnEnd, AgentEnd]:
        """As with the stock worker, both frames have one message, which holds all of the turn's texts."""
        record, result = closing.record, Text(type="text", text=closing.outcome.result)
        message = assistant_message([result], closing.outcome.usage, record.model or "", closing.at_ms)
        turn_end, each = repeating(frames, closing, message)
        said = (earlier.get("content") for earlier in each["messages"] if earlier["role"] == "assistant")
        texts = [as_text(block.get("text")) for content in said for block in as_objects(content)]
        message["content"] = [Text(type="text", text=text) for text in texts]
        message["model"] = as_text(turn_end["message"].get("model"))
        turn_end["message"] = last = as_last(message, closing)
        return turn_end, AgentEnd(type="agent_end", messages=[last])

    def history_cwd(self, line: JsonObject) -> str:
        return as_text(line.get("directory"))


CONTRACT = OpenCodeContract()


def assistant_message(
    content: list[Text | FunctionCall], usage: Usage | None, model: str, at_ms: int
) -> AssistantMessage:
    return AssistantMessage(
        role="assistant",
        content=content,
        stop_reason="end",
        error_message=None,
        usage=usage,
        model=model,
        provider=NAME,
        timestamp=at_ms,
    )
