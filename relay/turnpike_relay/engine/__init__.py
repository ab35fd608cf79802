"""The link to the iii engine. Nothing outside this package knows what a frame looks like."""

from turnpike_relay.engine.calls import Call, Function
from turnpike_relay.engine.frames import FrameTooLarge
from turnpike_relay.engine.link import Binding, EngineError, Link, TriggerType
from turnpike_relay.engine.neighbour import Absent, Missing, Neighbour
from turnpike_relay.engine.wire import Disconnected

__all__ = [
    "Absent",
    "Binding",
    "Call",
    "Disconnected",
    "EngineError",
    "FrameTooLarge",
    "Function",
    "Link",
    "Missing",
    "Neighbour",
    "TriggerType",
]
