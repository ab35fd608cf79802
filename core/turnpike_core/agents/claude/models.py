"""What a caller asks of Claude, and what an operator configures for it."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from turnpike_core.contract.agent import AgentConfig
from turnpike_core.contract.base import IfUnreadable, Ignored, Section
from turnpike_core.contract.requests import Argument, RequestWithImages
from turnpike_core.values.jsonio import JsonObject

PermissionMode = Literal["default", "acceptEdits", "plan", "bypassPermissions"]


class ClaudeRequest(RequestWithImages):
    system_prompt: str | None = None
    """Replaces Claude Code's system prompt, the iii context and `append_system_prompt`, for this turn."""
    append_system_prompt: str | None = None
    """Added to the end of Claude Code's system prompt, for this turn."""
    permission_mode: PermissionMode | None = None
    """What it may do unasked: `default`, `acceptEdits`, `plan` or `bypassPermissions`. The approval gate wins."""
    allowed_tools: list[str] | None = None
    """Tools and rules to allow, such as `Bash(git *)`. Replaces the configured list."""
    disallowed_tools: list[str] | None = None
    """Tools and rules to deny. Replaces the configured list."""
    max_turns: PositiveInt | None = None
    """The most model round trips that this turn may take."""
    timeout_ms: PositiveInt | None = None
    """Accepted and ignored; `max_duration_ms` limits a turn."""
    options: JsonObject | None = None
    """Agent SDK options in their camelCase spelling. They win over the other fields, for this turn."""


class Defaults(Section):
    model: Argument = ""
    """The model of a new session; empty for Claude Code's own default."""
    permission_mode: PermissionMode = "acceptEdits"
    """What the agent may do unasked."""
    max_turns: PositiveInt = 50
    """The most model round trips that a turn may take."""
    cwd: Argument = ""
    """The directory of a new session; empty for a workspace."""
    append_system_prompt: str = ""
    """Added to the end of Claude Code's system prompt."""
    allowed_tools: list[str] = Field(default=[])
    """Tools and rules to allow."""
    disallowed_tools: list[str] = Field(default=[])
    """Tools and rules to deny."""


class ClaudeConfig(AgentConfig):
    defaults: Defaults = Defaults()
    """Values for the fields that a request leaves out."""
    approval_gate: Annotated[bool, IfUnreadable(True)] = False
    """Ask `policy::check_permissions`, or else `approval::evaluate`, about every tool call."""
    claude_executable: Argument = ""
    """The Claude Code CLI on the handlers; empty for the pinned one."""
    raw_events_stream: str = "claude::events"
    """The stream for the agent's own lines."""
    terminal: Ignored = None
    """Accepted and ignored: the stock worker's terminal is not offered."""
    external_sessions: Ignored = None
    """Accepted and ignored, like `terminal`."""

    @property
    def executable(self) -> str:
        return self.claude_executable
