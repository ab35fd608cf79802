"""Claude Code's messages in frames."""

from collections.abc import Sequence

from turnpike_core.contract.frames import AgentEnd, AssistantMessage, Frame, FunctionCall, Text, TurnEnd, repeating
from turnpike_core.contract.turns import Closing, Usage

PROVIDER = "claude-code"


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
        provider=PROVIDER,
        agent=PROVIDER,
        timestamp=at_ms,
    )


def closing_frames(closing: Closing, frames: Sequence[Frame]) -> tuple[TurnEnd, AgentEnd]:
    result, record = Text(type="text", text=closing.outcome.result), closing.record
    return repeating(frames, closing, assistant_message([result], record.usage, record.model or "", closing.at_ms))
