"""What a turn asks of the CLI's process. Two turns with equal setups can share a process."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from turnpike_core.agents.claude.models import ClaudeConfig, ClaudeRequest
from turnpike_core.agents.claude.options import Options
from turnpike_core.agents.claude.resolve import resolve
from turnpike_functions.turn.resolve import ResolvedTurn


@dataclass(frozen=True)
class Setup:
    options: Options
    cwd: Path
    gate: bool
    waits: bool
    """Whether a call may wait for a person."""
    mode_after_plan: str
    """The permission mode that an approved plan leads to."""
    configured_executable: str
    bus: dict[str, str]
    """The variables that lead the `iii` command to the engine."""
    capped_by_session: bool
    """Whether `options.max_budget_usd` is the session's cap rather than the caller's own."""

    @classmethod
    def of(cls, turn: ResolvedTurn) -> Self:
        spec = turn.spec
        config = ClaudeConfig.parse(spec.config)
        gate, waits = turn.is_gated, turn.waits_for_input
        options = resolve(
            ClaudeRequest.parse(spec.request), config, spec.live, spec.iii_context, gate=gate, waits=waits
        )
        budgets = [usd for usd in (turn.budget_usd, options.max_budget_usd) if usd is not None]
        changes: dict[str, object] = {
            "model": turn.model or options.model,
            "max_turns": options.max_turns and max(1, options.max_turns - turn.turns_used),
            "max_budget_usd": min(budgets, default=None),
        }
        if turn.continuing or turn.native_id is None:  # These apply once, to the conversation before this turn.
            changes |= {"fork_session": False, "resume_session_at": None, "resume_drops_turn": None}
        return cls(
            options=options.model_copy(update=changes),
            cwd=turn.cwd,
            gate=gate,
            waits=waits,
            mode_after_plan="default" if options.permission_mode == "plan" else options.permission_mode,
            configured_executable=config.claude_executable,
            bus=turn.bus_variables,
            capped_by_session=turn.budget_usd is not None and turn.budget_usd == min(budgets),
        )

    def continued(self, *, planning: bool) -> Self:
        """The setup for a turn that may have entered or left plan mode since it began."""
        options = self.options
        changes = {
            "permission_mode": "plan" if planning else self.mode_after_plan,
            # The CLI switches to `bypassPermissions` only if it was started for that.
            "allow_dangerously_skip_permissions": options.allow_dangerously_skip_permissions
            or options.permission_mode == "bypassPermissions",
        }
        return replace(self, options=options.model_copy(update=changes))

    @property
    def asks(self) -> bool:
        """Whether the CLI brings its tool calls to the handler before they run."""
        return self.gate or self.waits

    @property
    def loads_extensions(self) -> bool:
        """Whether the CLI may have hooks, plugins or MCP servers, which are programs of their own."""
        options = self.options
        reads_files = options.setting_sources or options.plugins or isinstance(options.settings, str)
        has_hooks = isinstance(options.settings, dict) and "hooks" in options.settings
        return bool(reads_files or has_hooks or options.mcp_servers or options.extra_args)

    @property
    def outlives_a_turn(self) -> bool:
        """Whether a process with this setup would run a second turn as a new process would.

        The CLI reads files and starts servers once, counts its budget per process, and forks only as it starts.
        """
        options = self.options
        acts_once = options.fork_session or options.resume_session_at or options.max_budget_usd
        return not (self.loads_extensions or acts_once)
