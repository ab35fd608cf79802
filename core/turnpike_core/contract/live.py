"""Turnpike's own live settings, which the engine's configuration worker keeps under Turnpike's id."""

from pathlib import PurePosixPath
from typing import Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from turnpike_core.contract.base import Section
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.units import Count, Name, Seconds


class PoolLimits(Section):
    max_running: Count | None = None
    """Turns that run at once across the fleet; 0 pauses the pool."""
    max_queued: PositiveInt | None = None
    """Turns that may be queued; more are refused."""
    queue_seconds: Seconds | None = None
    """How long a turn waits for a handler."""


class Route(Section):
    cwd_prefix: str = Field(min_length=1)
    """Applies to a request whose `cwd` is this directory or lies under it."""
    pool: Name | None = None
    """The pool that has this directory."""
    workspace: WorkspaceSource | None = None
    """The workspace that stands in for this directory."""

    @model_validator(mode="after")
    def _leads_somewhere(self) -> Self:
        if self.pool is None and self.workspace is None:
            raise ValueError("a route needs a pool, a workspace or both")
        return self

    def below(self, cwd: str) -> str | None:
        """The part of `cwd` under the prefix, or None if it is elsewhere. Callers may be on Windows."""
        path, prefix = (PurePosixPath(text.replace("\\", "/")) for text in (cwd, self.cwd_prefix))
        if ".." in path.parts or not path.is_relative_to(prefix):
            return None
        return "/".join(path.relative_to(prefix).parts)


class Price(Section):
    """US dollars for a million tokens."""

    input: NonNegativeFloat
    cached_input: NonNegativeFloat | None = None
    output: NonNegativeFloat


class LiveSettings(Section):
    options: JsonObject = {}
    """Default `options` for Claude; a request's own keys win."""
    codex_config: JsonObject = {}
    """Default `codex_config`; a request's own keys win."""
    codex_prices: dict[str, Price] = {}
    """Prices by model, or `*` for any. Codex reports no cost, so `max_session_cost_usd` needs them."""
    pools: dict[Name, PoolLimits] = {}
    """The pools that requests may name, and their limits."""
    routes: list[Route] = []
    """Maps callers' directories to pools or workspaces. The longest prefix wins."""
    max_duration_ms: PositiveInt | None = Field(None, le=2**40)
    """The longest that a turn may run. A request can only lower it."""
    max_session_cost_usd: PositiveFloat | None = None
    """The most that a session may cost. A request can only lower it."""
