"""Codex, as one `codex exec --json` for each turn."""
