"""The agents that a handler can run."""
