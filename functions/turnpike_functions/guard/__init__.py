"""The guard: a small process that outlives its handler just long enough to end the handler's children."""

from turnpike_functions.guard.client import Guard, ProcessTree

__all__ = ["Guard", "ProcessTree"]
