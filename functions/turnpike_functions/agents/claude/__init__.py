"""Claude Code, driven through claude-agent-sdk."""

from turnpike_functions.agents.claude.agent import ClaudeAgent

__all__ = ["ClaudeAgent"]
