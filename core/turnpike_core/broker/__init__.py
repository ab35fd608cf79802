"""NATS moves work and news. A lost message only costs time, since Redis is the truth and timers read it."""

from turnpike_core.broker.broker import Broker
from turnpike_core.broker.news import News
from turnpike_core.broker.queue import Pulled

__all__ = ["Broker", "News", "Pulled"]
