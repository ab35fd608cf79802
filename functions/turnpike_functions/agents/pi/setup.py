"""What a turn asks of pi's process. Two turns with equal setups can share a process."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from turnpike_core.agents.pi.contract import PiConfig, PiRequest
from turnpike_functions.turn.resolve import ResolvedTurn


@dataclass(frozen=True)
class Setup:
    cwd: Path
    model: str
    thinking_level: str
    tools: list[str]
    agent_dir: str
    iii_context: str | None
    bus: dict[str, str]
    """The variables that lead the `iii` command to the engine."""
    is_gated: bool

    @classmethod
    def of(cls, turn: ResolvedTurn) -> Self:
        request, defaults = PiRequest.parse(turn.spec.request), PiConfig.parse(turn.spec.config).defaults
        return cls(
            cwd=turn.cwd,
            model=turn.model,
            thinking_level=request.thinking_level or defaults.thinking_level,
            tools=defaults.tools if request.tools is None else request.tools,
            agent_dir=defaults.agent_dir,
            iii_context=turn.spec.iii_context,
            bus=turn.bus_variables,
            is_gated=turn.is_gated,
        )

    @property
    def arguments(self) -> list[str]:
        model = ["--model", self.model] if self.model else []
        tools = ["--tools", ",".join(self.tools)] if self.tools else []
        trust = ["--no-approve"] if self.is_gated else []  # A project's extensions and settings can run commands.
        return ["--thinking", self.thinking_level, *model, *tools, *trust]
