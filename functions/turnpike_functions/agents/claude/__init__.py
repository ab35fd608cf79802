"""Claude Code, in its stream-json mode."""
