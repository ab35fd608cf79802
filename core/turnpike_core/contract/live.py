"""Turnpike's own live settings, which the engine's configuration worker keeps under Turnpike's id."""

from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, create_model, model_validator

from turnpike_core.agents import AGENTS
from turnpike_core.contract.accounts import Accounts
from turnpike_core.contract.base import IfUnreadable, Section
from turnpike_core.contract.inputs import InputTimeout, OnInput
from turnpike_core.contract.spending import Price
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.values.text import quoted
from turnpike_core.values.units import Count, Name, Seconds

KeysT = TypeVar("KeysT", bound=Section)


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


# Pydantic lists the fields of the last base first.
_KEYS_OF_AGENTS = tuple(entry.live_keys for entry in reversed(AGENTS.values()) if entry.live_keys)
if TYPE_CHECKING:
    _AgentKeys = Section
else:
    _AgentKeys = create_model("_AgentKeys", __base__=(*_KEYS_OF_AGENTS, Section))


_GATEABLE = [name for name, entry in AGENTS.items() if entry.can_be_gated]


def _can_be_gated(agent: str) -> str:
    if agent not in _GATEABLE:
        raise ValueError(f"{quoted(agent)} cannot be gated; the agents that can are {', '.join(_GATEABLE)}")
    return agent


def _newer(default: object) -> Any:
    """A key that the first release would refuse. It is stored only once it is set, so a rollback can read the rest."""
    return Field(default, exclude_if=lambda value: value == default)


class LiveSettings(_AgentKeys):
    pools: dict[Name, PoolLimits] = {}
    """The pools that requests may name, and their limits."""
    routes: list[Route] = []
    """Maps callers' directories to pools or workspaces. The longest prefix wins."""
    max_duration_ms: PositiveInt | None = Field(None, le=2**40)
    """The longest that a turn may run. A request can only lower it."""
    max_session_cost_usd: PositiveFloat | None = None
    """The most that a session may cost. A request can only lower it."""
    prices: dict[str, Price] = _newer({})
    """Prices by model, or `*` for any, for the calls whose cost no CLI gives."""
    gate: Annotated[list[Annotated[str, AfterValidator(_can_be_gated)]], IfUnreadable(_GATEABLE)] = _newer([])
    """The agents whose tool calls go to the policy."""
    on_input: OnInput | None = _newer(None)
    """For a request that does not say: `deny` what needs a person, or `wait` for one. Unset denies."""
    input_timeout_ms: InputTimeout = _newer(86_400_000)
    """For a request that does not say: how long an input waits before it is denied."""
    accounts: Accounts = _newer({})
    """Limits by account. `""` is for the sessions that name none, and `*` for each account that is not listed."""

    def of(self, keys: type[KeysT]) -> KeysT:
        """These settings, typed as the `live_keys` of an agent's entry."""
        if not isinstance(self, keys):
            raise TypeError(f"{keys.__name__} is not the `live_keys` of any agent")
        return self
