"""What lasts for as long as the relay does, across its terms and its connections to the engine."""

from dataclasses import dataclass

from turnpike_core.blobs import Blobs
from turnpike_core.broker import Broker
from turnpike_core.config.settings import Settings
from turnpike_core.engine.budget import Budget
from turnpike_core.store import Store
from turnpike_relay.leadership import Leadership
from turnpike_relay.waiting import Waiting


@dataclass(frozen=True)
class Parts:
    settings: Settings
    store: Store
    broker: Broker
    blobs: Blobs
    leadership: Leadership
    waiting: Waiting
    budget: Budget
