"""Claude Code's part of the contract."""

from turnpike_core.contract.claude.contract import CLAUDE, ClaudeContract
from turnpike_core.contract.claude.models import ClaudeConfig, ClaudeRequest

__all__ = ["CLAUDE", "ClaudeConfig", "ClaudeContract", "ClaudeRequest"]
