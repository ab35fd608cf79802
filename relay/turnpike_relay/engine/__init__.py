"""The link to the iii engine. Nothing outside this package knows what a frame looks like."""

from turnpike_relay.engine.frames import FrameTooLarge
from turnpike_relay.engine.link import Binding, Call, Disconnected, EngineError, Function, Link, TriggerType
from turnpike_relay.engine.neighbour import Absent, Neighbour

__all__ = [
    "Absent",
    "Binding",
    "Call",
    "Disconnected",
    "EngineError",
    "FrameTooLarge",
    "Function",
    "Link",
    "Neighbour",
    "TriggerType",
]
