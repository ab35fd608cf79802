"""The agents that a handler can run."""

from turnpike_core.config.settings import Settings
from turnpike_functions.agents.base import Agent


def make_agents(settings: Settings) -> dict[str, Agent]:
    from turnpike_functions.agents.claude import ClaudeAgent
    from turnpike_functions.agents.codex import CodexAgent

    return {"claude": ClaudeAgent(settings), "codex": CodexAgent(settings)}
