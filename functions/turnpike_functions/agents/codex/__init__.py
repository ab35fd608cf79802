"""Codex, driven through `codex exec --json`: one process for each turn."""

from turnpike_functions.agents.codex.agent import CodexAgent

__all__ = ["CodexAgent"]
