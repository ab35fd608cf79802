"""What a handler's turns share."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.store import Store
from turnpike_functions.agents.base import Agent
from turnpike_functions.cache import Cache
from turnpike_functions.guard import Guard
from turnpike_functions.health import Health
from turnpike_functions.warm import WarmPool
from turnpike_functions.workspaces import Workspaces


@dataclass(frozen=True)
class Parts:
    name: str
    settings: Settings
    store: Store
    broker: Broker
    guard: Guard
    agents: Mapping[str, Agent]
    workspaces: Workspaces
    warm: WarmPool
    cache: Cache
    health: Health
    scratch: Path
